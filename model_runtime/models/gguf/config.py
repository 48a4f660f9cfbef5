"""From a GGUF file's metadata to the config.json that its checkpoint had."""

import math
from collections.abc import Mapping
from typing import Any

from model_runtime.errors import StartError
from model_runtime.models.gguf.file import GgufFile

_MODEL_TYPES = {
    "llama": "llama",  # and Mistral, and Mixtral
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gptneox": "gpt_neox",
    "phi2": "phi",
    "phi3": "phi3",
    "stablelm": "stablelm",
    "gemma3": "gemma3_text",
}
_REQUIRED_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_OPTIONAL_KEYS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "use_parallel_residual": "use_parallel_residual",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_SCALING_KEYS = {
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Keys that can be ignored: notes, and sizes that follow from the tensors' shapes.
_REDUNDANT_KEYS = ("vocab_size", "attention.value_length", "tensor_data_layout", "rope.scaling.finetuned")
_GEMMA3_27B_LAYERS = 62


def gguf_settings(file: GgufFile) -> dict[str, Any]:
    """Every key of the architecture is either used or refused."""
    architecture = file.metadata["general.architecture"]
    if architecture not in _MODEL_TYPES:
        raise StartError(
            f"the GGUF architecture {architecture!r} is not supported; these are: {', '.join(_MODEL_TYPES)}"
        )
    if file.metadata.get("general.type", "model") != "model":
        raise StartError(
            f"this GGUF file holds no model, but has general.type {file.metadata['general.type']!r}"
        )
    prefix = architecture + "."
    keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    if per_layer := [key for key, value in keys.items() if isinstance(value, list)]:
        raise StartError(
            f"the GGUF key {prefix}{per_layer[0]} has a value for each layer, which is not supported"
        )

    settings = {name: keys.pop(key) for key, name in _REQUIRED_KEYS.items()} | _take(keys, _OPTIONAL_KEYS)
    heads = settings["num_attention_heads"]
    head_dim = keys.pop("attention.key_length", settings["hidden_size"] // heads)
    settings |= {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "num_key_value_heads": keys.pop("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "sliding_window": settings.get("sliding_window") or None,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    settings |= _rotary_settings(file, keys, head_dim)
    settings |= _implied_settings(file, settings)

    if keys.pop("attention.causal", True) is False:
        raise StartError(f"the GGUF key {prefix}attention.causal = false is not supported")
    for key, value in keys.items():
        if value and key not in _REDUNDANT_KEYS:
            raise StartError(f"the GGUF key {prefix}{key} is not supported")
    return settings


def _take(keys: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: keys.pop(key) for key, name in names.items() if key in keys}


def _rotary_settings(file: GgufFile, keys: dict[str, Any], head_dim: int) -> dict[str, Any]:
    # Rounded up, so that multiplying by head_dim and truncating gives the count back.
    share = min(1.0, math.nextafter(keys.pop("rope.dimension_count", head_dim) / head_dim, 2))
    settings: dict[str, Any] = {"partial_rotary_factor": share, "rotary_pct": share}
    if "rope.freq_base" in keys:
        settings |= dict.fromkeys(("rope_theta", "rotary_emb_base"), keys.pop("rope.freq_base"))
    scaling = _take(keys, _SCALING_KEYS)
    scaling_type = keys.pop("rope.scaling.type", "linear")
    if "original_max_position_embeddings" in scaling:
        settings["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    if "rope_factors_long.weight" in file.tensors:
        scaling_type = "longrope"
        for length in ("long", "short"):
            scaling[f"{length}_factor"] = file.tensors[f"rope_factors_{length}.weight"].read().tolist()
    elif scaling_type == "none" or not scaling.get("factor"):
        return settings
    return settings | {"rope_scaling": scaling | {"rope_type": scaling_type}}


def _implied_settings(file: GgufFile, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What the format does not store, as llama.cpp infers it."""
    match settings["model_type"]:
        case "llama" if settings.get("num_experts"):
            return {"model_type": "mixtral"}
        case "llama" if settings["sliding_window"]:
            return {"model_type": "mistral"}
        case "qwen3_moe":
            layers = range(settings["num_hidden_layers"])
            dense = [number for number in layers if f"blk.{number}.ffn_down.weight" in file.tensors]
            return {"norm_topk_prob": True, "mlp_only_layers": dense}
        case "stablelm":
            return {"use_parallel_residual": "blk.0.ffn_norm.weight" not in file.tensors}
        case "gemma3_text":
            largest = settings["num_hidden_layers"] == _GEMMA3_27B_LAYERS
            width = (
                settings["hidden_size"] // settings["num_attention_heads"]
                if largest
                else settings["head_dim"]
            )
            return {"query_pre_attn_scalar": width}
    return {}
