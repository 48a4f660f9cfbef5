"""Quantize a model with the formats' own tools. See README.md for the environment that this needs.

Beside each checkpoint it saves `logits.npy`: those of TOKENS, in float32, with the weights that the format's
own library decodes. With --decoded it also saves those weights, as a plain checkpoint in `decoded/`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from datasets import Dataset
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear import PackableQuantLinear
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

TOKENS = list(range(1, 17))
IGNORE = ["lm_head"]


def integers(bits, group, **options):
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group, **options}
    return {"group_0": {"targets": ["Linear"], "weights": weights}}


COMPRESSED = {
    "w4a16": lambda group: QuantizationModifier(
        config_groups=integers(4, group, symmetric=False), ignore=IGNORE
    ),
    "w8a16": lambda _: QuantizationModifier(
        scheme="W8A16", targets="Linear", ignore=[*IGNORE, "re:.*k_proj"]
    ),
    "w8a8": lambda _: QuantizationModifier(scheme="W8A8", targets="Linear", ignore=IGNORE),
    "fp8-tensor": lambda _: QuantizationModifier(scheme="FP8", targets="Linear", ignore=IGNORE),
    "fp8-channel": lambda _: QuantizationModifier(scheme="FP8_DYNAMIC", targets="Linear", ignore=IGNORE),
    "fp8-block": lambda _: QuantizationModifier(scheme="FP8_BLOCK", targets="Linear", ignore=IGNORE),
}
GPTQ = {
    "gptq-4": {"bits": 4, "desc_act": False, "sym": False},
    "gptq-4-ordered": {"bits": 4, "desc_act": True},
    "gptq-8": {"bits": 8, "desc_act": False},
    "gptq-8-ordered": {"bits": 8, "desc_act": True, "sym": False},
}
SAMPLES = [
    {"input_ids": ids, "attention_mask": [1] * len(ids)}
    for ids in torch.randint(3, 32, (4, 128), generator=torch.Generator().manual_seed(0)).tolist()
]


def load(path, dtype=torch.bfloat16, **options):
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options)


def write_compressed(source, out, name, group):
    model, recipe = load(source), COMPRESSED[name](group)
    calibration = (
        {"dataset": Dataset.from_list(SAMPLES), "num_calibration_samples": 4} if name == "fp8-tensor" else {}
    )
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(source), recipe=recipe, **calibration)
    model.save_pretrained(out, save_compressed=True)
    decoded = load(out, torch.float32, quantization_config=CompressedTensorsConfig(run_compressed=False))
    return {
        name: module.weight for name, module in decoded.named_modules() if hasattr(module, "weight_scale")
    }


def write_awq(source, out, name, group):
    tool = AutoRound(str(source), bits=4, group_size=group, sym=False, iters=0, disable_opt_rtn=True)
    with tempfile.TemporaryDirectory() as folder:
        tool.quantize_and_save(folder, format="auto_awq")
        shutil.copytree(next(Path(folder).rglob("config.json")).parent, out)
    tensors, weights = load_file(out / "model.safetensors"), {}
    for module in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        codes, zeros, scales = (tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales"))
        weights[module] = dequantize_gemm(codes, zeros, scales.float(), 4, group).T
    return weights


def write_gptq(source, out, name, group):
    model = GPTQModel.load(
        str(source),
        QuantizeConfig(group_size=group, act_group_aware=False, offload_to_disk=False, **GPTQ[name]),
    )
    model.quantize(SAMPLES, backend=BACKEND.TORCH)
    model.save(str(out))
    weights = {}
    for name, module in GPTQModel.load(str(out), backend=BACKEND.TORCH, device="cpu").model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = load_file(out / "model.safetensors")[f"{name}.scales"].float()
            weights[name] = PackableQuantLinear.dequantize_weight(module).T
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[*COMPRESSED, "awq", *GPTQ])
    parser.add_argument("--group", type=int, default=32)
    parser.add_argument("--decoded", action="store_true")
    options = parser.parse_args()
    for name in options.only:
        out = options.folder / name
        shutil.rmtree(out, ignore_errors=True)
        write = write_compressed if name in COMPRESSED else write_gptq if name in GPTQ else write_awq
        weights, plain = write(options.source, out, name, options.group), load(options.source).float()
        # A tool may keep the other tensors in a precision of its own.
        stored = load_file(out / "model.safetensors")
        floats = [name for name, _ in plain.named_parameters() if name in stored]
        plain.load_state_dict({name: stored[name].float() for name in floats}, strict=False)
        for module, weight in weights.items():
            plain.get_submodule(module).weight.data = weight.detach().float().contiguous()
        np.save(out / "logits.npy", plain(torch.tensor([TOKENS])).logits[0].detach().numpy())
        if options.decoded:
            plain.save_pretrained(out / "decoded")
            AutoTokenizer.from_pretrained(options.source).save_pretrained(out)
            continue
        for path in out.iterdir():
            if path.name not in ("config.json", "model.safetensors", "logits.npy"):
                path.unlink()


if __name__ == "__main__":
    main()
