"""From a config.json to the `DecoderSpec` that backends execute."""

import copy
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from model_runtime.errors import StartError
from model_runtime.models.families.family import Config, Family
from model_runtime.models.rotary import rotary_table
from slotwise_kernels.layers.spec import (
    Activation,
    Attention,
    AttentionKind,
    DecoderSpec,
    DeltaNet,
    Experts,
    KeysValues,
    LayerSpec,
    Mlp,
)

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Options that change a model's arithmetic, and that checkpoints add to families which lack them.
_REFUSED = (
    "alibi",
    "attention_chunk_size",
    "clip_qkv",
    "no_rope_layers",
    "per_layer_config",
    "rope_interleaved",
)
# The norms that a layer has if its family's table lists them.
_NORMS = ("attn_norm", "mlp_norm", "q_norm", "k_norm", "post_attn_norm", "post_mlp_norm")
_VARYING_BY_LAYER = {"head_dim", "num_key_value_heads"}


class Description(NamedTuple):
    """All that a loader needs of a config."""

    spec: DecoderSpec
    biased: tuple[str, ...]  # the modules with a bias, as in `Family.biases`
    unused: tuple[str, ...]  # prefixes of tensors that are not the model's own


def describe_settings(settings: Mapping[str, Any], family: Family, window: int | None = None) -> Description:
    """`settings` is the content of a config.json."""
    config = parse_config(settings, family)
    return Description(describe(config, family, window), tuple(family.biases(config)), family.unused(config))


def parse_config(settings: Mapping[str, Any], family: Family) -> Config:
    """transformers' config of the decoder, which fills in defaults and translates older spellings."""
    from transformers import CONFIG_MAPPING, __version__

    model_type = settings["model_type"]
    if model_type not in CONFIG_MAPPING:
        raise StartError(f"a {model_type} model needs a newer release of transformers than {__version__}")
    whole = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(settings)))
    config, given = whole.get_text_config(), settings.get("text_config") or settings
    config.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, whole))
    for option in (*_REFUSED, *family.refused):
        if given.get(option) and option not in family.accepted:
            raise StartError(f"the option {option} of this {model_type} model is not supported")
    for option, values in {"is_causal": (True,), **family.only}.items():
        if given.get(option) not in (None, *values):
            raise StartError(f"the option {option}: {json.dumps(given[option])} is not supported")
    if varying := (config.per_layer_attributes or set()) - _VARYING_BY_LAYER:
        raise StartError(f"the option {min(varying)} in per_layer_config is not supported")
    return config


def describe(config: Config, family: Family, window: int | None = None) -> DecoderSpec:
    """`config` is from `parse_config`, and `window` is the server's, if one is set."""
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise StartError(
            f"the activation {activation!r} is not supported; these are: {', '.join(_ACTIVATIONS)}"
        )

    layers, trained_tokens = [], 0
    kinds: dict[tuple[AttentionKind, KeysValues], int] = {}  # layers of one kind have heads of one shape
    for number, layer_type in enumerate(_layer_types(config, family)):
        own, index = config.per_layer_config[number], 0
        heads = _heads(own)
        if layer_type != "linear_attention":
            kind, trained = _kind(own, family, layer_type, heads.head_dim, window)
            index = kinds.setdefault((family.adjust_kind(own, number, kind), heads), len(kinds))
            trained_tokens = max(trained_tokens, trained)
        layers.append(_layer(own, family, number, heads, index))

    # Rather than scale every branch, we keep the residual stream divided by that factor. Only norms read
    # the stream, and they give the same result if their epsilon is divided by the factor's square.
    branch_scale = family.branch_scale(config)
    if not branch_scale > 0:
        raise StartError("residual_multiplier must be positive")
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        kinds=tuple(kind for kind, _ in kinds),
        trained_tokens=trained_tokens,
        tied_head=config.tie_word_embeddings,
        norm="layer" if family.layer_norm else "rms",
        norm_eps=(config.layer_norm_eps if family.layer_norm else config.rms_norm_eps) / branch_scale**2,
        activation=_ACTIVATIONS[activation],
        embedding_scale=family.embedding_scale(config) / branch_scale,
        logit_softcap=family.logit_softcap(config) or 0.0,
        family=config.model_type,
        folded=family.folded(config),
    )


def _heads(config: Config) -> KeysValues:
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    if kv_heads < 1 or heads % kv_heads:
        raise StartError(f"num_key_value_heads {kv_heads} does not divide {heads} heads")
    rotated = getattr(config, "qk_rope_head_dim", None)  # all that latent attention takes from here
    return KeysValues(kv_heads, rotated or getattr(config, "head_dim", None) or config.hidden_size // heads)


def _kind(
    config: Config, family: Family, layer_type: str, head_dim: int, window: int | None
) -> tuple[AttentionKind, int]:
    """And the longest context that its rotary table supports."""
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    parameters = {name: value for name, value in parameters.items() if name not in family.accepted}
    table = rotary_table(parameters, head_dim, config.max_position_embeddings, window)
    if 2 * len(table.frequencies) < head_dim and not family.partial_rotary:
        raise StartError(
            f"the option partial_rotary_factor of this {config.model_type} model is not supported"
        )
    width = config.sliding_window if layer_type == "sliding_attention" else 0
    return AttentionKind(tuple(table.frequencies.tolist()), table.amplitude, width), table.trained_tokens


def _layer(config: Config, family: Family, number: int, heads: KeysValues, kind: int) -> LayerSpec:
    names = [name for name in family.layer if name not in family.absent(config)]
    plain = LayerSpec(
        Attention(config.num_attention_heads, family.attention_scale(config) or heads.head_dim**-0.5, kind),
        heads,
        family.experts(config, number) or Mlp(config.intermediate_size, gated="gate" in names),
        tuple(name for name in names if name in _NORMS),
        family.parallel_residual(config),
    )
    layer = family.adjust_layer(config, number, plain)
    if isinstance(layer.feed_forward, Experts):
        _check_experts(layer.feed_forward)
    if isinstance(net := layer.mixer, DeltaNet) and (
        net.num_key_heads < 1 or net.num_value_heads % net.num_key_heads
    ):
        raise StartError(f"linear_num_key_heads must divide the {net.num_value_heads} value heads")
    return layer


def _check_experts(experts: Experts) -> None:
    allowed = experts.total
    if groups := experts.groups:
        if not 0 < groups.active <= groups.total:
            raise StartError(f"topk_group must be between 1 and n_group, which is {groups.total}")
        size, rest = divmod(experts.total, groups.total)
        if rest or size < groups.ranked_by:
            raise StartError(
                f"n_group must divide the {allowed} experts in groups of {groups.ranked_by} or more"
            )
        allowed = groups.active * size
    if not 0 < (experts.active or 0) <= allowed:
        raise StartError(f"num_experts_per_tok must be between 1 and {allowed}")


def _layer_types(config: Config, family: Family) -> list[str]:
    if config.num_hidden_layers < 1:
        raise StartError("num_hidden_layers must be at least 1")
    width = getattr(config, "sliding_window", None) or 0
    if width < 0:
        raise StartError("sliding_window must be positive")
    # A window as long as the trained length counts as full attention, so that Self-Extend can apply.
    slides = width > 0 and (
        width < config.max_position_embeddings or "sliding_attention" in config.rope_parameters
    )
    if slides and not family.sliding:
        raise StartError(f"the option sliding_window of this {config.model_type} model is not supported")
    listed = getattr(config, "layer_types", None)
    if not listed:
        return ["sliding_attention" if slides else "full_attention"] * config.num_hidden_layers
    known = {"full_attention": True, "sliding_attention": width, "linear_attention": family.recurrent}
    if unknown := {layer_type for layer_type in listed if not known.get(layer_type)}:
        raise StartError(f"{min(unknown)!r} in layer_types is not supported for this model")
    if set(listed) == {"linear_attention"}:
        raise StartError("layer_types must have at least one layer with attention")
    return [each if slides or each != "sliding_attention" else "full_attention" for each in listed]
