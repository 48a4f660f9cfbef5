"""DeepSeek V2 and V3, and GLM's mixtures, which have V3's experts."""

import math
from dataclasses import replace

from model_runtime.models.families.family import (
    EXPERT,
    LAYER,
    QK_NORM,
    QKV_PROJECTIONS,
    STACKED,
    ByHead,
    Config,
    DraftModules,
    Family,
    Modules,
    Parameter,
    mlp_at,
)
from slotwise_kernels.layers.spec import (
    Attention,
    ExpertGroups,
    Experts,
    Folded,
    Latent,
    LatentHeads,
    LayerSpec,
    Mlp,
)

_ROUTER = {"router": "mlp.gate", "choice_bias": Parameter("mlp.gate.e_score_correction_bias")}
_LATENT = (
    {name: module for name, module in LAYER.items() if name not in ("k", "v")}
    | {"q_down": "self_attn.q_a_proj", "q_down_norm": "self_attn.q_a_layernorm"}
    | dict.fromkeys(("latent", "k"), "self_attn.kv_a_proj_with_mqa")
    | {"latent_norm": "self_attn.kv_a_layernorm"}
    | dict.fromkeys(("key_up", "value_up"), ByHead("self_attn.kv_b_proj"))
)


def _renamed(layer: LayerSpec) -> Modules:
    modules = mlp_at("mlp.shared_experts") if isinstance(layer.feed_forward, Experts) else {}
    if isinstance(layer.mixer, Attention) and layer.mixer.latent and layer.mixer.latent.query_rank:
        modules["q"] = "self_attn.q_b_proj"
    return modules


def _softmax_experts(config: Config, groups: ExpertGroups | None) -> Experts:
    size, shared = config.moe_intermediate_size, config.n_shared_experts
    return Experts(
        config.n_routed_experts,
        config.num_experts_per_tok,
        size,
        renormalize=bool(config.norm_topk_prob),
        groups=groups if groups and groups.active != groups.total else None,
        scaled=config.routed_scaling_factor != 1,
        shared=Mlp(size * shared) if shared else None,
    )


def _sigmoid_experts(config: Config) -> Experts:
    experts = _softmax_experts(config, ExpertGroups(config.n_group, config.topk_group, ranked_by=2))
    return replace(experts, scores="sigmoid", choice_bias=True)


def _v2_experts(config: Config, number: int) -> Experts | None:
    if number < config.first_k_dense_replace:
        return None
    grouped = config.topk_method == "group_limited_greedy"
    return _softmax_experts(config, ExpertGroups(config.n_group, config.topk_group, 1) if grouped else None)


def _latent_layer(config: Config, number: int, layer: LayerSpec) -> LayerSpec:
    scale, rotary = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5, config.rope_parameters
    if weight := rotary.get("mscale_all_dim"):  # YaRN's gain, here also for the part that is not rotated
        scale *= (1 + 0.1 * weight * math.log(max(rotary["factor"], 1))) ** 2
    heads = LatentHeads(config.qk_nope_head_dim, config.v_head_dim, config.q_lora_rank or 0)
    cache = Latent(config.qk_rope_head_dim, config.kv_lora_rank)
    return replace(layer.with_attention(scale=scale, latent=heads), cache=cache)


def _drafting_layers(config: Config) -> tuple[str, ...]:
    """One more layer follows the model's own, and drafts further tokens."""
    count = getattr(config, "num_nextn_predict_layers", 1)
    return tuple(f"model.layers.{config.num_hidden_layers + extra}." for extra in range(count))


_GLM4_MOE = Family(
    features="experts in groups with a shared one, partial rotary, query and key norms",
    layer=LAYER | QK_NORM | _ROUTER,
    absent=lambda config: () if config.use_qk_norm else QK_NORM,
    renamed=_renamed,
    expert=EXPERT,
    stacked=STACKED,
    biases=lambda config: QKV_PROJECTIONS if config.attention_bias else (),
    unused=_drafting_layers,
    draft_head=DraftModules(
        *("model.layers.{}" + part for part in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm"))
    ),
    experts=lambda config, number: (
        _sigmoid_experts(config) if number >= config.first_k_dense_replace else None
    ),
    folded=lambda config: Folded(expert_scale=config.routed_scaling_factor),
    partial_rotary=True,
    only={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
)
_V3 = replace(
    _GLM4_MOE,
    features="latent attention, experts in groups with a shared one",
    layer=_LATENT | _ROUTER,
    absent=lambda config: (),
    biases=lambda config: ("q_a_proj", "kv_a_proj_with_mqa", "o_proj") if config.attention_bias else (),
    folded=lambda config: Folded(bool(config.rope_interleave), expert_scale=config.routed_scaling_factor),
    adjust_layer=_latent_layer,
    partial_rotary=False,
)

FAMILIES = {
    "deepseek_v2": replace(
        _V3,
        unused=lambda config: (),
        experts=_v2_experts,
        folded=lambda config: Folded(interleaved_rotary=True, expert_scale=config.routed_scaling_factor),
        refused=("mlp_bias", "norm_topk_prob"),
        only={**_V3.only, "scoring_func": ("softmax",), "topk_method": ("greedy", "group_limited_greedy")},
    ),
    "deepseek_v3": _V3,
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": replace(
        _V3,
        experts=lambda config, number: (
            _sigmoid_experts(config) if config.mlp_layer_types[number] == "sparse" else None
        ),
    ),
}
