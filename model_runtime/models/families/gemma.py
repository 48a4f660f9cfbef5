"""Gemma 2, 3 and 4."""

from dataclasses import replace

from model_runtime.errors import StartError
from model_runtime.models.families.family import (
    LAYER,
    OUTER,
    QK_NORM,
    Config,
    Family,
    Parameter,
    StackedExperts,
    mlp_at,
)
from slotwise_kernels.layers.spec import Experts, KeysValues, LayerSpec, Mlp, SharedCache

_LAYER = LAYER | {
    "post_attn_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}
_MIXTURE_NORMS = {
    "router_norm": Parameter("router.scale"),
    "experts_norm": "pre_feedforward_layernorm_2",
    "post_shared_norm": "post_feedforward_layernorm_1",
    "post_experts_norm": "post_feedforward_layernorm_2",
}


def _capped_scores(config: Config, number: int, layer: LayerSpec) -> LayerSpec:
    return layer.with_attention(softcap=config.attn_logit_softcapping or 0.0)


def _sharing_layers(config: Config) -> range:
    """The last layers, which have no keys and values of their own."""
    return range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers)


def _gemma4_layer(config: Config, number: int, layer: LayerSpec) -> LayerSpec:
    """Without the layer's own embedding and the mixture, which not every Gemma 4 has."""
    assert isinstance(layer.cache, KeysValues)
    sharing, types = _sharing_layers(config), config.layer_types
    layer = layer.with_attention(
        values_from_keys=config.attention_k_eq_v and types[number] == "full_attention"
    )
    if number not in sharing:
        return replace(layer, norms=(*layer.norms, "v_norm"), scaled=True)
    owners = [earlier for earlier in range(sharing.start) if types[earlier] == types[number]]
    if not owners:
        raise StartError(f"num_kv_shared_layers leaves no {types[number]} layer with keys of its own")
    return replace(
        layer,
        cache=SharedCache(owners[-1], config.num_key_value_heads, config.head_dim),
        feed_forward=Mlp(config.intermediate_size * (2 if config.use_double_wide_mlp else 1)),
        norms=tuple(norm for norm in layer.norms if norm != "k_norm"),
        scaled=True,
    )


def _whole_gemma4_layer(config: Config, number: int, layer: LayerSpec) -> LayerSpec:
    layer = replace(_gemma4_layer(config, number, layer), input_size=config.hidden_size_per_layer_input or 0)
    if not config.enable_moe_block:
        return layer
    assert isinstance(layer.feed_forward, Mlp)
    sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    experts = Experts(*sizes, renormalize=True, scaled=True, shared=layer.feed_forward)
    return replace(layer, feed_forward=experts, norms=(*layer.norms, *_MIXTURE_NORMS))


def _unused_keys_and_values(config: Config) -> tuple[str, ...]:
    """Published checkpoints have these tensors even in the layers that share another's cache."""
    return tuple(
        f"model.layers.{number}.self_attn.{of}_" for number in _sharing_layers(config) for of in "kv"
    )


_GEMMA2 = Family(
    features="sliding window, four norms a layer, soft-capped scores and logits",
    layer=_LAYER,
    norm_offset=1.0,
    attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    embedding_scale=lambda config: config.hidden_size**0.5,
    sliding=True,
    refused=("use_bidirectional_attention",),
)
_GEMMA4 = Family(
    features="as `gemma3_text`, head size by layer, shared keys and values, soft-capped logits",
    layer=_LAYER | QK_NORM | {"scale": Parameter("layer_scalar")},
    unused=_unused_keys_and_values,
    attention_scale=lambda config: 1.0,
    embedding_scale=lambda config: config.hidden_size**0.5,
    logit_softcap=lambda config: config.final_logit_softcapping,
    adjust_layer=_gemma4_layer,
    sliding=True,
    accepted=("per_layer_config",),
    only={"use_bidirectional_attention": ("vision", False)},  # text stays causal
)

FAMILIES = {
    "gemma2": replace(
        _GEMMA2, logit_softcap=lambda config: config.final_logit_softcapping, adjust_layer=_capped_scores
    ),
    "gemma3_text": replace(
        _GEMMA2,
        features="sliding window, four norms a layer, query and key norms",
        layer=_LAYER | QK_NORM,
        refused=(*_GEMMA2.refused, "attn_logit_softcapping", "final_logit_softcapping"),
    ),
    "gemma4_unified_text": _GEMMA4,
    "gemma4_text": replace(
        _GEMMA4,
        features="as `gemma4_unified_text`, an embedding for each layer, experts beside the MLP",
        outer=OUTER
        | {
            "input_embed": "model.embed_tokens_per_layer",
            "input_projection": "model.per_layer_model_projection",
            "input_norm": "model.per_layer_projection_norm",
        },
        layer={
            **_GEMMA4.layer,
            **_MIXTURE_NORMS,
            "router": "router.proj",
            "expert_scales": Parameter("router.per_expert_scale"),
            "input_gate": "per_layer_input_gate",
            "input_up": "per_layer_projection",
            "post_input_norm": "post_per_layer_input_norm",
        },
        expert=mlp_at("experts.{}"),
        stacked=StackedExperts("experts.gate_up_proj", "experts.down_proj"),
        adjust_layer=_whole_gemma4_layer,
    ),
}
