"""Qwen's families. From Qwen3-Next on, most layers are recurrent."""

from collections.abc import Callable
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
from slotwise_kernels.layers.spec import DeltaNet, Experts, LayerSpec, Mlp

# These share the frequencies out among an image's axes, and a text token has one position on all of them.
_AXES = ("mrope_section", "mrope_interleaved")
_DELTA_NET = {
    "conv": "linear_attn.conv1d",
    "decay_rate": Parameter("linear_attn.A_log"),
    "decay_bias": Parameter("linear_attn.dt_bias"),
    "recall_norm": "linear_attn.norm",
    "o": "linear_attn.out_proj",
}


def _experts(config: Config, number: int) -> Experts | None:
    if (
        number in config.mlp_only_layers
        or not config.num_experts
        or (number + 1) % config.decoder_sparse_step
    ):
        return None
    total, active = config.num_experts, config.num_experts_per_tok
    return Experts(total, active, config.moe_intermediate_size, getattr(config, "norm_topk_prob", True))


def _with_shared_expert(config: Config, experts: Experts | None) -> Experts | None:
    return experts and replace(experts, shared=Mlp(config.shared_expert_intermediate_size), shared_gate=True)


def _qwen3_5_experts(config: Config, number: int) -> Experts | None:
    total, active = config.num_experts, config.num_experts_per_tok
    return _with_shared_expert(config, Experts(total, active, config.moe_intermediate_size, renormalize=True))


def _hybrid_layer(config: Config, number: int, layer: LayerSpec) -> LayerSpec:
    if config.layer_types[number] != "linear_attention":
        return layer.with_attention(gated=True)
    net = DeltaNet(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    return replace(layer, mixer=net, cache=net.state, norms=("attn_norm", "mlp_norm"))


def _hybrid_modules(projections: Modules) -> Callable[[LayerSpec], Modules]:
    """`projections` are a recurrent layer's matrices that read its input."""

    def renamed(layer: LayerSpec) -> Modules:
        mixer = {**projections, **_DELTA_NET} if isinstance(layer.mixer, DeltaNet) else {}
        return mixer | (mlp_at("mlp.shared_expert") if isinstance(layer.feed_forward, Experts) else {})

    return renamed


_QWEN3_5 = Family(
    features="Gated DeltaNet layers, gated attention, query and key norms, partial rotary",
    layer=LAYER
    | QK_NORM
    | dict.fromkeys(("q", "attn_gate"), ByHead("self_attn.q_proj"))
    | {"router": "mlp.gate", "shared_gate": "mlp.shared_expert_gate"},
    renamed=_hybrid_modules(
        dict.fromkeys("qkv", "linear_attn.in_proj_qkv")
        | {"recall_gate": "linear_attn.in_proj_z"}
        | {"beta": "linear_attn.in_proj_b", "decay": "linear_attn.in_proj_a"}
    ),
    unused=lambda config: ("mtp.",),
    draft_head=DraftModules(
        "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    ),
    norm_offset=1.0,
    adjust_layer=_hybrid_layer,
    partial_rotary=True,
    recurrent=True,
    accepted=_AXES,
    only={"attn_output_gate": (True,)} | dict.fromkeys(("hidden_act", "output_gate_type"), ("silu", "swish")),
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    features="as `qwen3_5_text`, experts with a shared one",
    expert=EXPERT,
    stacked=STACKED,
    experts=_qwen3_5_experts,
)

FAMILIES = {
    "qwen2": Family(features="sliding window", biases=lambda config: QKV_PROJECTIONS, sliding=True),
    "qwen3": Family(features="sliding window, query and key norms", layer=LAYER | QK_NORM, sliding=True),
    "qwen3_moe": Family(
        features="as `qwen3`, experts",
        layer=LAYER | QK_NORM | {"router": "mlp.gate"},
        expert=EXPERT,
        stacked=STACKED,
        experts=_experts,
        sliding=True,
    ),
    "qwen3_vl_text": Family(features="query and key norms", layer=LAYER | QK_NORM, accepted=_AXES),
    "qwen3_vl_moe_text": Family(
        features="as `qwen3_vl_text`, experts",
        layer=LAYER | QK_NORM | {"router": "mlp.gate"},
        expert=EXPERT,
        stacked=STACKED._replace(transposed=None),
        experts=_experts,
        accepted=_AXES,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_next": replace(
        _QWEN3_5_MOE,
        features="as `qwen3_5_moe_text`",
        renamed=_hybrid_modules(
            dict.fromkeys((*"qkv", "recall_gate"), ByHead("linear_attn.in_proj_qkvz"))
            | dict.fromkeys(("beta", "decay"), ByHead("linear_attn.in_proj_ba"))
        ),
        experts=lambda config, number: _with_shared_expert(config, _experts(config, number)),
    ),
}
