"""llama.cpp's architectures: which family each is, and what its files store in their own way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import ExpertGatingFuncType

from model_runtime.errors import StartError
from model_runtime.models.families.family import Modules
from model_runtime.models.gguf.file import GgufFile
from model_runtime.models.gguf.keys import Keys

Settings = dict[str, Any]  # as in config.json


@dataclass(frozen=True, slots=True)
class Architecture:
    model_type: str
    # Given the settings that all architectures share: its own, and what llama.cpp infers without a key.
    settings: Callable[[Keys, Settings], Settings] = lambda keys, common: {}
    modules: Modules = field(default_factory=dict)  # where its names differ from `source.py`'s
    varying: tuple[str, ...] = ()  # shared keys that may differ by layer, and that `settings` reads instead
    pairs_neighbours: bool = False  # its queries and keys are reordered, to rotate dimension 2i with 2i + 1
    tiles_value_heads: bool = False  # value head i of a recurrent layer has key head i % num_key_heads


def architecture_of(file: GgufFile) -> Architecture:
    name = file.metadata["general.architecture"]
    if name not in ARCHITECTURES:
        raise StartError(
            f"the GGUF architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]


def _layer_types(keys: Keys, key: str, period: int, layer_type: str) -> Settings:
    """`key` has a flag for each layer, or the period with which a layer has full attention."""
    flags = keys.by_layer(key) if key in keys else [period] * keys.num_layers
    if not isinstance(flags[0], bool):
        flags = [not flags[0] or (number + 1) % flags[0] for number in range(keys.num_layers)]
    return {"layer_types": [layer_type if flag else "full_attention" for flag in flags]}


def _sliding_layers(keys: Keys, period: int) -> Settings:
    return _layer_types(keys, "attention.sliding_window_pattern", period, "sliding_attention")


def _rotary_by_layer_type(keys: Keys, full: Settings, sliding_base: float) -> Settings:
    """Sliding layers are never scaled."""
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", sliding_base)}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": full}}


def _llama(keys: Keys, common: Settings) -> Settings:
    if common.get("num_experts"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if common["sliding_window"] else {}


def _baichuan(keys: Keys, common: Settings) -> Settings:
    if keys.num_layers == 40:  # no key says so
        raise StartError("Baichuan 13B has ALiBi in place of rotation, which is not supported")
    return {}


def _mistral3(keys: Keys, common: Settings) -> Settings:
    scaling = common["rope_parameters"]
    if weight := keys.get("rope.scaling.yarn_log_multiplier"):
        scaling = scaling | {"mscale": 1.0, "mscale_all_dim": weight}
    if growth := keys.get("attention.temperature_scale"):
        return {"model_type": "ministral3", "rope_parameters": scaling | {"llama_4_scaling_beta": growth}}
    return {"rope_parameters": scaling}


def _smollm3(keys: Keys, common: Settings) -> Settings:
    key = "attention.rope_pattern"
    return {"no_rope_layers": [*map(int, keys.by_layer(key))]} if key in keys else {}


def _olmo(keys: Keys, common: Settings) -> Settings:
    if not common["sliding_window"]:
        return {}
    rotary = _rotary_by_layer_type(keys, common["rope_parameters"], common["rope_theta"])
    return {"model_type": "olmo3"} | _sliding_layers(keys, 4) | rotary


def _granite(keys: Keys, common: Settings) -> Settings:
    if not keys.get("rope.scaling.finetuned", True):  # here it turns the rotation off
        raise keys.unsupported("rope.scaling.finetuned = false")
    experts = {"num_local_experts": common["num_experts"]} if common.get("num_experts") else {}
    return experts | {
        "model_type": "granitemoe" if experts else "granite",
        "attention_multiplier": keys.get("attention.scale") or common["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys["logit_scale"],
    }


def _qwen_experts(keys: Keys, common: Settings) -> Settings:
    dense = [number for number in range(keys.num_layers) if f"blk.{number}.ffn_down.weight" in keys.tensors]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen_hybrid(keys: Keys, common: Settings) -> Settings:
    keys.ignore("rope.dimension_sections")  # the axes of an image
    value_heads, period = keys["ssm.time_step_rank"], keys.get("full_attention_interval", 4)
    return {
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys["ssm.inner_size"] // value_heads,
        **_layer_types(keys, "attention.recurrent_layers", period, "linear_attention"),
    }


def _qwen_hybrid_mixture(keys: Keys, common: Settings) -> Settings:
    shared = {"shared_expert_intermediate_size": keys["expert_shared_feed_forward_length"]}
    return _qwen_hybrid(keys, common) | _qwen_experts(keys, common) | shared


def _gemma_scale(common: Settings, layers_of_27b: int) -> Settings:
    """Only the largest model scales its scores by another width than its heads'."""
    is_largest = common["num_hidden_layers"] == layers_of_27b
    width = common["hidden_size"] // common["num_attention_heads"] if is_largest else common["head_dim"]
    return {"query_pre_attn_scalar": width}


def _gemma2(keys: Keys, common: Settings) -> Settings:
    caps = keys.named({name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")})
    window = {"sliding_window": common["sliding_window"] or 4096}
    return caps | window | _sliding_layers(keys, 2) | _gemma_scale(common, 46)


def _gemma3(keys: Keys, common: Settings) -> Settings:
    layers = _sliding_layers(keys, 6 if common["sliding_window"] else 1)
    return layers | _rotary_by_layer_type(keys, common["rope_parameters"], 1e4) | _gemma_scale(common, 62)


def _gemma4(keys: Keys, common: Settings) -> Settings:
    keys.ignore("attention.value_length_swa")
    layers = _sliding_layers(keys, 6)
    sliding, full = map(layers["layer_types"].index, ("sliding_attention", "full_attention"))
    kv_heads, widths = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
    head_dim = keys["attention.key_length_swa"]
    if keys.get("rope.dimension_count_swa", head_dim) != head_dim:
        raise keys.unsupported("rope.dimension_count_swa of less than a head")
    # The file has a divisor for each frequency: 1, or a huge one for a pair that does not turn.
    turned = float((keys.tensors["rope_freqs.weight"].read() == 1).mean())
    rotary = {
        "rope_type": "proportional",
        "rope_theta": common["rope_theta"],
        "partial_rotary_factor": turned,
    }
    return {
        **layers,
        **_rotary_by_layer_type(keys, rotary, 1e4),
        "head_dim": head_dim,
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in keys.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        "enable_moe_block": bool(common.get("num_experts")),
        "top_k_experts": common.get("num_experts_per_tok"),
    }


def _gpt_oss(keys: Keys, common: Settings) -> Settings:
    scaling = common["rope_parameters"]
    return _sliding_layers(keys, 2) | {
        "num_local_experts": common["num_experts"],
        "intermediate_size": common["moe_intermediate_size"],
        # Most files are older than the key for this.
        "rope_parameters": {"truncate": False} | scaling if scaling["rope_type"] == "yarn" else scaling,
    }


def _grouped_experts(keys: Keys, common: Settings) -> Settings:
    has_bias = keys.has_tensor("exp_probs_b.bias")
    scoring = ExpertGatingFuncType.SIGMOID if has_bias else ExpertGatingFuncType.SOFTMAX
    if (stated := keys.get("expert_gating_func")) and stated != scoring:
        raise keys.unsupported(f"expert_gating_func = {stated} {'with' if has_bias else 'without'} a bias")
    return {
        "n_routed_experts": common.get("num_experts", 0),
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy",
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }


def _deepseek(keys: Keys, common: Settings) -> Settings:
    """Newer files give the heads' sizes as `_mla`, and the latent's as the heads'."""
    rotated, scaling = keys["rope.dimension_count"], common["rope_parameters"]
    if weight := keys.get("rope.scaling.yarn_log_multiplier"):
        scaling = scaling | dict.fromkeys(("mscale", "mscale_all_dim"), 10 * weight)
    return _grouped_experts(keys, common) | {
        "model_type": "deepseek_v3" if keys.has_tensor("exp_probs_b.bias") else "deepseek_v2",
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "head_dim": rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", common["head_dim"]) - rotated,
        "v_head_dim": keys.get("attention.value_length_mla") or keys["attention.value_length"],
        "partial_rotary_factor": 1.0,
        "rope_parameters": scaling,
    }


def _glm4_moe(keys: Keys, common: Settings) -> Settings:
    return _grouped_experts(keys, common) | {"use_qk_norm": keys.has_tensor("attn_q_norm.weight")}


def _stablelm(keys: Keys, common: Settings) -> Settings:
    return {"use_parallel_residual": not keys.has_tensor("ffn_norm.weight")}


_AS_IN_CHECKPOINT = {"mlp_norm": "post_attention_norm"}
ARCHITECTURES: Mapping[str, Architecture] = {
    "llama": Architecture("llama", _llama, pairs_neighbours=True),
    "baichuan": Architecture("llama", _baichuan, pairs_neighbours=True),
    "mistral3": Architecture("mistral", _mistral3, pairs_neighbours=True),
    "smollm3": Architecture("smollm3", _smollm3, pairs_neighbours=True),
    "granite": Architecture("granite", _granite, pairs_neighbours=True),
    "granitemoe": Architecture("granitemoe", _granite, pairs_neighbours=True),
    "olmo2": Architecture("olmo2", _olmo),
    "gptneox": Architecture("gpt_neox"),
    "phi2": Architecture("phi"),
    "phi3": Architecture("phi3"),
    "stablelm": Architecture("stablelm", _stablelm),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen_experts),
    "qwen3next": Architecture("qwen3_next", _qwen_hybrid_mixture, _AS_IN_CHECKPOINT),
    "qwen35": Architecture("qwen3_5_text", _qwen_hybrid, _AS_IN_CHECKPOINT, tiles_value_heads=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _qwen_hybrid_mixture, _AS_IN_CHECKPOINT, tiles_value_heads=True
    ),
    "gemma2": Architecture("gemma2", _gemma2),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "gemma4": Architecture(
        "gemma4_text", _gemma4, varying=("feed_forward_length", "attention.head_count_kv")
    ),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _AS_IN_CHECKPOINT),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
    "chatglm": Architecture("glm"),
    "glm4": Architecture("glm4"),
    "glm4moe": Architecture("glm4_moe", _glm4_moe, _AS_IN_CHECKPOINT),
}
