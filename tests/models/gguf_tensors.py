"""A checkpoint's tensors as llama.cpp's converter rearranges them, under the `gguf` library's names."""

import re

import gguf
import numpy as np
from safetensors.numpy import load_file

# Tensors that the converter names itself.
_RENAMED = {
    "dt_bias": "dt_proj.bias",
    "e_score_correction_bias": "e_score_correction.bias",
    "sinks": "sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "output_linear.weight": "experts.down_proj.weight",
}


def converted_tensors(folder, config, architecture):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for stored, whole in _with_stacked_experts(load_file(folder / "model.safetensors")).items():
        for name, data in _split(stored, _reordered(stored, whole, config, architecture), config):
            for old, new in _RENAMED.items():
                name = name.removesuffix(old) + new if name.endswith(f".{old}") else name
            name = re.sub(r"block_sparse_moe(?=\.experts\.[a-z]+_proj)", "mlp", name)
            name = re.sub(r"model\.(.+)\.block_sparse_moe(?=\.experts)", r"\1.feed_forward", name)
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))] = data.copy()
    assert None not in tensors
    return tensors


def _with_stacked_experts(tensors):
    stacked = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        stack = re.sub(r"experts\.\d+", "experts", name)
        if stack == name:
            stacked[name] = tensors[name]
        else:
            stacked[stack] = np.stack([*stacked.get(stack, ()), tensors[name]])
    return stacked


def _reordered(name, data, config, architecture):
    pairs_neighbours = architecture in ("llama", "baichuan", "mistral3", "smollm3", "granite", "granitemoe")
    if pairs_neighbours and re.search("[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
    if "query_key_value" in name:
        return data.reshape(config.num_attention_heads, 3, -1).swapaxes(0, 1).reshape(data.shape)
    adds_one = architecture in ("gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")
    if name.endswith("norm.weight"):
        return data + (adds_one and "linear_attn" not in name)
    if "linear_attn" not in name:
        return data
    data = -np.exp(data) if name.endswith("A_log") else data.squeeze()
    if architecture == "qwen3next":
        return data
    # Value heads that share a key head are dealt out in turn.
    heads = np.arange(config.linear_num_value_heads).reshape(config.linear_num_key_heads, -1).T.ravel()
    axis = 1 if "out_proj" in name else 0
    width = config.linear_value_head_dim if data.shape[axis] > len(heads) else 1
    first = data.shape[axis] - len(heads) * width
    order = [*range(first), *(first + head * width + row for head in heads for row in range(width))]
    return data.take(order, axis)


def _split(name, data, config):
    stem = name.removesuffix(".weight").rpartition(".")[0]
    if config.model_type == "gpt_oss" and ".experts." in name:
        kind, data = ("bias", data) if name.endswith("_bias") else ("weight", data.swapaxes(1, 2))
        parts = {"down": data} if "down" in name else {"gate": data[:, ::2], "up": data[:, 1::2]}
        return [(f"{stem}.{part}_proj.{kind}", values) for part, values in parts.items()]
    if "input_linear" in name:
        halves = zip(("gate", "up"), np.split(data, 2, 1), strict=True)
        return [(f"{stem}.experts.{part}_proj.weight", values) for part, values in halves]
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return [(f"{name}.weight", data)]
    if "kv_b_proj" in name:
        by_head = data.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = np.split(by_head, [config.qk_nope_head_dim], 1)
        return [(f"{stem}.k_b_proj.weight", keys.swapaxes(1, 2)), (f"{stem}.v_b_proj.weight", values)]
    if "in_proj_qkvz" in name:
        by_head = data.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        keys = config.linear_key_head_dim
        cuts = [keys, 2 * keys, by_head.shape[1] // 2 + keys]
        *qkv, gate = (part.reshape(-1, config.hidden_size) for part in np.split(by_head, cuts, 1))
        return [(f"{stem}.in_proj_qkv.weight", np.concatenate(qkv)), (f"{stem}.in_proj_z.weight", gate)]
    return [(name, data)]
