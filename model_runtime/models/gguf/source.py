"""Tensors from a GGUF file, decoded one at a time and put back in their checkpoint's order."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from model_runtime.models.families.family import Family
from model_runtime.models.files import as_start_error
from model_runtime.models.gguf.file import GgufFile, GgufTensor
from slotwise_kernels.layers.spec import DecoderSpec, WeightFormat

_MODULES = {
    "attn_norm": "attn_norm",
    **{name: f"attn_{name}" for name in ("q", "k", "v", "q_norm", "k_norm")},
    "o": "attn_output",
    "post_attn_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    **{name: f"ffn_{name}" for name in ("gate", "up", "down")},
    "router": "ffn_gate_inp",
    "post_mlp_norm": "post_ffw_norm",
}
_QUERY_OR_KEY = re.compile(r"blk\.\d+\.attn_[qk]\.(weight|bias)")
# Q4_K_M averages 4.9 bits and Q5_0 has 5.5. Going down to four bits from five would lose what the file kept.
_INT4_BELOW_BITS = 5.3


def gguf_family(file: GgufFile, family: Family) -> Family:
    """`family` under GGUF's names, which are the same for all architectures."""
    modules = dict(_MODULES)
    if "blk.0.attn_qkv.weight" in file.tensors:
        modules |= dict.fromkeys("qkv", "attn_qkv")
    if family.layer.get("gate") == family.layer["up"]:
        modules["gate"] = modules["up"]
    return replace(
        family,
        outer={"embed": "token_embd", "final_norm": "output_norm", "head": "output"},
        layers="blk",
        layer={name: module for name, module in modules.items() if name in family.layer},
        expert={name: modules[name] + ".{}" for name in family.expert},
        norm_offset=0.0,
        unused=lambda config: ("rope_freqs.", "rope_factors_"),
    )


def with_stored_frequencies(spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
    """Llama 3's scaling is stored as a tensor with a divisor for each frequency."""
    if "rope_freqs.weight" not in file.tensors:
        return spec
    divisors = file.tensors["rope_freqs.weight"].read().tolist()
    kinds = (
        replace(kind, frequencies=tuple(f / d for f, d in zip(kind.frequencies, divisors, strict=True)))
        for kind in spec.kinds
    )
    return replace(spec, kinds=tuple(kinds))


def nearest_format(file: GgufFile) -> WeightFormat | None:
    """By the bits that the layers' matrices average; None if they are not quantized."""
    matrices = [
        tensor for name, tensor in file.tensors.items() if name.startswith("blk.") and len(tensor.shape) > 1
    ]
    bits = 8 * sum(tensor.nbytes for tensor in matrices) / sum(tensor.size for tensor in matrices)
    return None if bits >= 16 else "int4" if bits < _INT4_BELOW_BITS else "int8"


class GgufSource:
    """Implements `weights.TensorSource`. Stacked experts appear one by one, as ffn_up.E.weight."""

    def __init__(self, file: GgufFile, head_dim: int) -> None:
        self._head_dim = head_dim
        self._pairs_neighbours = file.metadata["general.architecture"] == "llama"
        self._tensors: dict[str, GgufTensor] = {}
        for name, tensor in file.tensors.items():
            if name.endswith("_exps.weight") and len(tensor.shape) == 3:
                stem = name.removesuffix("_exps.weight")
                self._tensors |= {
                    f"{stem}.{expert}.weight": part for expert, part in enumerate(tensor.split())
                }
            else:
                self._tensors[name] = tensor
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def read(self, name: str) -> Tensor:
        stored = self._tensors[name]
        with as_start_error(f"cannot read {name} from {stored.path}"):
            if stored.type.name == "BF16":
                tensor = torch.from_numpy(stored.read_bytes()).view(torch.bfloat16).reshape(stored.shape)
            else:
                tensor = torch.from_numpy(stored.read())
        if self._pairs_neighbours and _QUERY_OR_KEY.fullmatch(name):
            # This architecture rotates dimension 2i with 2i + 1, and we rotate i with i + head_dim / 2.
            tensor = tensor.unflatten(0, (-1, self._head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor
