"""From a GGUF file's metadata to the config.json that its checkpoint had."""

import math
from typing import Any

from model_runtime.errors import StartError
from model_runtime.models.gguf.architectures import architecture_of
from model_runtime.models.gguf.file import GgufFile
from model_runtime.models.gguf.keys import Keys

_REQUIRED_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_OPTIONAL_KEYS = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "use_parallel_residual": "use_parallel_residual",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SCALING_KEYS = {
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_ext_factor": "extrapolation_factor",
    "rope.scaling.yarn_truncate": "truncate",
}


def gguf_settings(file: GgufFile) -> dict[str, Any]:
    """Every key of the architecture is either used or refused."""
    architecture = architecture_of(file)
    if file.metadata.get("general.type", "model") != "model":
        raise StartError(
            f"this GGUF file holds no model, but has general.type {file.metadata['general.type']!r}"
        )
    keys = Keys(file)
    common = {key: name for key, name in _OPTIONAL_KEYS.items() if key not in architecture.varying}
    settings = {name: keys[key] for key, name in _REQUIRED_KEYS.items()} | keys.named(common)
    heads = settings["num_attention_heads"]
    head_dim = keys.get("attention.key_length", settings["hidden_size"] // heads)
    settings |= {
        "model_type": architecture.model_type,
        "num_hidden_layers": keys.num_layers,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "num_key_value_heads": settings.get("num_key_value_heads", heads),
        "head_dim": head_dim,
        "sliding_window": settings.get("sliding_window") or None,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    settings |= _rotary_settings(keys, head_dim)
    settings |= architecture.settings(keys, settings)
    if not keys.get("attention.causal", True):
        raise keys.unsupported("attention.causal = false")
    keys.refuse_unread()
    return settings


def _rotary_settings(keys: Keys, head_dim: int) -> dict[str, Any]:
    # Rounded up, so that multiplying by head_dim and truncating gives the count back.
    share = min(1.0, math.nextafter(keys.get("rope.dimension_count", head_dim) / head_dim, 2))
    settings: dict[str, Any] = {"partial_rotary_factor": share, "rotary_pct": share}
    settings["rope_theta"] = base = keys.get("rope.freq_base", 1e4)
    scaling = keys.named(_SCALING_KEYS) | {"rope_type": keys.get("rope.scaling.type", "linear")}
    if "original_max_position_embeddings" in scaling:
        settings["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    gain = keys.get("rope.scaling.attn_factor", 1.0)
    if "rope_factors_long.weight" in keys.tensors:
        scaling |= {"rope_type": "longrope"} | keys.named({"rope.scaling.attn_factor": "attention_factor"})
        for length in ("long", "short"):
            scaling[f"{length}_factor"] = keys.tensors[f"rope_factors_{length}.weight"].read().tolist()
    elif scaling["rope_type"] == "yarn" and scaling.get("factor"):
        # Converters write two options under this one key: an amplitude, which is always over 1, and a
        # correction that multiplies the default amplitude.
        given = keys.get("rope.scaling.yarn_attn_factor", 1.0)
        if given * gain != 1:
            scaling["attention_factor" if given > 1 else "attn_factor"] = given * gain
    elif gain != 1:
        raise keys.unsupported("rope.scaling.attn_factor without YaRN or LongRoPE")
    elif scaling["rope_type"] == "none" or not scaling.get("factor"):
        scaling = {"rope_type": "default"}
    return settings | {"rope_parameters": scaling | {"rope_theta": base}}
