"""Llama, and the families that differ from it in a few details each."""

from dataclasses import replace

from model_runtime.models.families.family import (
    ATTENTION,
    FUSED_MLP,
    LAYER,
    OUTER,
    QK_NORM,
    QKV_PROJECTIONS,
    ByHead,
    Config,
    Family,
    StackedExperts,
    mlp_at,
)
from slotwise_kernels.layers.spec import AttentionKind, Experts, Folded, LayerSpec


def _all_layers_mix(config: Config, number: int) -> Experts:
    total, active = config.num_local_experts, config.num_experts_per_tok
    return Experts(total, active, config.intermediate_size, renormalize=True)


def _growing_queries(config: Config, number: int, kind: AttentionKind) -> AttentionKind:
    given = config.rope_parameters
    growth, period = given["llama_4_scaling_beta"], given["original_max_position_embeddings"]
    return replace(kind, query_growth=growth, query_period=period)


def _some_unrotated(config: Config, number: int, kind: AttentionKind) -> AttentionKind:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does rotate."""
    return kind if config.no_rope_layers[number] else AttentionKind((0.0,), window=kind.window)


def _norms_span_heads(config: Config, number: int, layer: LayerSpec) -> LayerSpec:
    return layer.with_attention(norms_span_heads=True)


_OLMO = Family(
    features="norms after each part, query and key norms over all heads",
    layer={name: module for name, module in LAYER.items() if not name.endswith("norm")}
    | QK_NORM
    | {"post_attn_norm": "post_attention_layernorm", "post_mlp_norm": "post_feedforward_layernorm"},
    adjust_layer=_norms_span_heads,
)
_GRANITE = Family(
    features="multipliers for the embedding, scores, branches and logits",
    attention_scale=lambda config: config.attention_multiplier,
    embedding_scale=lambda config: config.embedding_multiplier,
    branch_scale=lambda config: config.residual_multiplier,
    folded=lambda config: Folded(logit_scale=1 / config.logits_scaling),
)
_GLM = Family(
    features="partial and interleaved rotary, fused matrices",
    layer=LAYER | FUSED_MLP,
    biases=lambda config: QKV_PROJECTIONS if config.attention_bias else (),
    folded=lambda config: Folded(interleaved_rotary=True),
    partial_rotary=True,
)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(features="sliding window", sliding=True),
    "ministral3": Family(
        features="sliding window, queries that grow with their position",
        adjust_kind=_growing_queries,
        sliding=True,
        accepted=("llama_4_scaling_beta", "max_position_embeddings"),
    ),
    "mixtral": Family(
        features="sliding window, experts",
        layer=LAYER | {"router": "block_sparse_moe.gate"},
        expert={
            name: "block_sparse_moe.experts.{}." + module
            for name, module in {"gate": "w1", "up": "w3", "down": "w2"}.items()
        },
        experts=_all_layers_mix,
        sliding=True,
    ),
    "gpt_neox": Family(
        features="partial rotary, LayerNorm, parallel residual, fused matrices",
        outer={"embed": "gpt_neox.embed_in", "final_norm": "gpt_neox.final_layer_norm", "head": "embed_out"},
        layers="gpt_neox.layers",
        layer=dict.fromkeys("qkv", ByHead("attention.query_key_value"))
        | {"attn_norm": "input_layernorm", "o": "attention.dense", "mlp_norm": "post_attention_layernorm"}
        | {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"},
        biases=lambda config: (
            ("dense_h_to_4h", "dense_4h_to_h")
            + (("query_key_value", "dense") if config.attention_bias else ())
        ),
        partial_rotary=True,
        layer_norm=True,
        parallel_residual=lambda config: config.use_parallel_residual,
    ),
    "phi": Family(
        features="partial rotary, LayerNorm, parallel residual, query and key norms",
        outer=OUTER | {"final_norm": "model.final_layernorm"},
        layer=ATTENTION
        | {"o": "self_attn.dense", "up": "mlp.fc1", "down": "mlp.fc2"}
        | {"q_norm": "self_attn.q_layernorm", "k_norm": "self_attn.k_layernorm"},
        biases=lambda config: (*QKV_PROJECTIONS, "dense", "fc1", "fc2", "lm_head"),
        layer_norm=True,
        parallel_residual=lambda config: True,
        absent=lambda config: () if config.qk_layernorm else QK_NORM,
        partial_rotary=True,
    ),
    "phi3": Family(
        features="sliding window, partial rotary, fused matrices",
        layer=LAYER | dict.fromkeys("qkv", "self_attn.qkv_proj") | FUSED_MLP,
        partial_rotary=True,
        sliding=True,
    ),
    "stablelm": Family(
        features="partial rotary, LayerNorm, parallel residual",
        biases=lambda config: QKV_PROJECTIONS if config.use_qkv_bias else (),
        layer_norm=True,
        parallel_residual=lambda config: config.use_parallel_residual,
        absent=lambda config: ("mlp_norm",) if config.use_parallel_residual else (),
        partial_rotary=True,
        refused=("qk_layernorm",),  # it has another weight for each head
    ),
    "smollm3": Family(
        features="sliding window, layers without rotation",
        adjust_kind=_some_unrotated,
        sliding=True,
        accepted=("no_rope_layers",),
    ),
    "olmo2": _OLMO,
    "olmo3": replace(_OLMO, features="as `olmo2`, sliding window", sliding=True),
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        features="as `granite`, experts",
        layer=LAYER | {"router": "block_sparse_moe.router.layer"},
        expert=mlp_at("block_sparse_moe.experts.{}"),
        stacked=StackedExperts(
            "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
        ),
        experts=_all_layers_mix,
    ),
    "glm": _GLM,
    "glm4": replace(
        _GLM,
        features="as `glm`, four norms a layer",
        layer={
            **_GLM.layer,
            "post_attn_norm": "post_self_attn_layernorm",
            "post_mlp_norm": "post_mlp_layernorm",
        },
    ),
}
