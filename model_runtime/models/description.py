"""From a config.json to the `DecoderSpec` that backends execute."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from model_runtime.errors import StartError
from model_runtime.models.families import Family
from model_runtime.models.rotary import rotary_table
from slotwise_kernels.layers.spec import (
    Activation,
    Attention,
    AttentionKind,
    DecoderSpec,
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


def describe(
    settings: Mapping[str, Any], family: Family, stored: Collection[str], window: int | None
) -> DecoderSpec:
    """`stored` holds the checkpoint's tensor names, and `window` is the server's, if one is set."""
    config = _parse(settings, family)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise StartError(
            f"the activation {activation!r} is not supported; these are: {', '.join(_ACTIVATIONS)}"
        )

    layer_types = _layer_types(config, family)
    distinct = list(dict.fromkeys(layer_types))
    kinds, trained_tokens = [], []
    for layer_type in distinct:
        parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
        table = rotary_table(parameters, head_dim, config.max_position_embeddings, window)
        if 2 * len(table.frequencies) < head_dim and not family.partial_rotary:
            raise StartError(
                f"the option partial_rotary_factor of this {settings['model_type']} model is not supported"
            )
        width = config.sliding_window if layer_type == "sliding_attention" else 0
        kinds.append(AttentionKind(tuple(table.frequencies.tolist()), table.amplitude, width))
        trained_tokens.append(table.trained_tokens)

    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(_layers(config, family, stored, head_dim, map(distinct.index, layer_types))),
        kinds=tuple(kinds),
        trained_tokens=max(trained_tokens),
        tied_head=bool(config.tie_word_embeddings),
        norm="layer" if family.layer_norm else "rms",
        norm_eps=config.layer_norm_eps if family.layer_norm else config.rms_norm_eps,
        activation=_ACTIVATIONS[activation],
        embedding_scale=family.embedding_scale(config),
        family=settings["model_type"],
    )


def _parse(settings: Mapping[str, Any], family: Family) -> Any:
    """transformers' config of the decoder, which fills in defaults and translates older spellings."""
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(dict(settings))).get_text_config()
    given = settings.get("text_config") or settings
    for option in (*_REFUSED, *family.refused):
        if given.get(option):
            raise StartError(f"the option {option} of this {settings['model_type']} model is not supported")
    if given.get("is_causal") is False:
        raise StartError("the option is_causal: false is not supported")
    return config


def _layers(
    config: Any, family: Family, stored: Collection[str], head_dim: int, kinds: Iterable[int]
) -> Iterator[LayerSpec]:
    heads, experts = config.num_attention_heads, family.experts(config)
    cache = KeysValues(getattr(config, "num_key_value_heads", heads), head_dim)
    if cache.num_kv_heads < 1 or heads % cache.num_kv_heads:
        raise StartError(f"num_key_value_heads {cache.num_kv_heads} does not divide {heads} heads")
    if experts and not 0 < experts.active <= experts.total:
        raise StartError(f"num_experts_per_tok must be between 1 and {experts.total}")
    names = [name for name in family.layer if name not in family.absent(config)]
    norms = tuple(name for name in names if name.endswith("norm"))
    mlp = Mlp(config.intermediate_size, gated="gate" in names)
    scale = family.attention_scale(config) or head_dim**-0.5
    for number, kind in enumerate(kinds):
        # A mixture may have dense layers among the others. In a GGUF file only the tensors show which.
        dense = f"{family.layers}.{number}.{family.layer['down']}.weight" in stored
        part = mlp if dense or experts is None else experts
        yield LayerSpec(Attention(heads, scale, kind), cache, part, norms, family.parallel_residual(config))


def _layer_types(config: Any, family: Family) -> list[str]:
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
    if unknown := set(listed) - {"full_attention", *(["sliding_attention"] if width else [])}:
        raise StartError(f"{min(unknown)!r} in layer_types is not supported for this model")
    return [layer_type if slides else "full_attention" for layer_type in listed]
