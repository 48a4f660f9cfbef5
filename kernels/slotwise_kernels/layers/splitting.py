"""Tensor parallelism's division of a model: the spec of one rank, and the part of each tensor that it holds.

Heads, the inner dimension of MLPs and experts, and the vocabulary are divided. Where there are fewer KV
heads than ranks, neighbouring ranks hold copies of one. All else is the same on every rank.
"""

from dataclasses import replace
from typing import NamedTuple

from slotwise_kernels.layers.spec import (
    AttentionCache,
    DecoderSpec,
    DeltaNet,
    Experts,
    KeysValues,
    LayerSpec,
    Mlp,
    SharedCache,
)

MAX_RANKS = 16
_TABLES = ("embed", "head", "input_embed")


class Indivisible(ValueError):
    """Its message names what cannot be divided, such as "9 attention heads"."""


class Cut(NamedTuple):
    """A rank's part of a tensor: these spans of one axis, joined."""

    axis: int
    spans: tuple[slice, ...]


def split(spec: DecoderSpec, ranks: int) -> DecoderSpec:
    """What each of `ranks` ranks runs. Raises Indivisible."""
    if ranks == 1:
        return spec
    layers = tuple(_split_layer(layer, ranks) for layer in spec.layers)
    return replace(spec, layers=layers, ranks=spec.ranks * ranks)


def possible_splits(spec: DecoderSpec) -> dict[int, DecoderSpec]:
    """By the number of ranks, rising."""
    found = {}
    for ranks in range(1, MAX_RANKS // spec.ranks + 1):
        try:
            found[spec.ranks * ranks] = split(spec, ranks)
        except Indivisible:
            continue
    return found


def cuts(whole: DecoderSpec, part: DecoderSpec, rank: int) -> dict[str, Cut]:
    """By name, for each tensor that is not the same on every rank. `part` comes from `split`."""
    found, own_shapes = {}, part.shapes()
    for name, shape in whole.shapes().items():
        own = own_shapes[name]
        if own == shape:
            continue
        if name in _TABLES:
            first = part.first_token(rank)
            found[name] = Cut(0, (slice(first, first + own[0]),))
        elif name.endswith(".conv"):
            number = int(name.split(".")[1])
            net, own_net = whole.layers[number].mixer, part.layers[number].mixer
            assert isinstance(net, DeltaNet) and isinstance(own_net, DeltaNet)
            found[name] = Cut(0, _channel_spans(net, own_net, rank, part.ranks))
        else:
            axis = int(own[0] == shape[0])
            found[name] = Cut(axis, (_span(shape[axis], own[axis], rank, part.ranks),))
    return found


def _span(whole: int, own: int, rank: int, ranks: int, offset: int = 0) -> slice:
    """With fewer pieces than ranks, neighbouring ranks get the same one."""
    first = offset + rank * (whole // own) // ranks * own
    return slice(first, first + own)


def _channel_spans(net: DeltaNet, own: DeltaNet, rank: int, ranks: int) -> tuple[slice, ...]:
    keys, own_keys = (each.num_key_heads * each.key_dim for each in (net, own))
    return (
        _span(keys, own_keys, rank, ranks),
        _span(keys, own_keys, rank, ranks, offset=keys),
        _span(net.channels - 2 * keys, own.channels - 2 * own_keys, rank, ranks, offset=2 * keys),
    )


def _split_layer(layer: LayerSpec, ranks: int) -> LayerSpec:
    mixer, cache = layer.mixer, layer.cache
    if isinstance(mixer, DeltaNet):
        mixer = replace(
            mixer,
            num_value_heads=_divided(mixer.num_value_heads, ranks, "recurrent value heads"),
            num_key_heads=_divided_or_copied(mixer.num_key_heads, ranks, "recurrent key heads"),
        )
        cache = mixer.state
    else:
        mixer = replace(mixer, num_heads=_divided(mixer.num_heads, ranks, "attention heads"))
        if isinstance(cache, KeysValues | SharedCache):
            cache = _split_cache(cache, ranks)
    return replace(
        layer, mixer=mixer, cache=cache, feed_forward=_split_feed_forward(layer.feed_forward, ranks)
    )


def _split_cache(cache: KeysValues | SharedCache, ranks: int) -> AttentionCache:
    return replace(cache, num_kv_heads=_divided_or_copied(cache.num_kv_heads, ranks, "KV heads"))


def _split_feed_forward(part: Mlp | Experts, ranks: int) -> Mlp | Experts:
    if isinstance(part, Mlp):
        return _split_mlp(part, ranks)
    size = _divided(part.intermediate_size, ranks, "neurons in each expert")
    return replace(part, intermediate_size=size, shared=part.shared and _split_mlp(part.shared, ranks))


def _split_mlp(mlp: Mlp, ranks: int) -> Mlp:
    return replace(mlp, intermediate_size=_divided(mlp.intermediate_size, ranks, "neurons in each MLP"))


def _divided(count: int, ranks: int, what: str) -> int:
    if count % ranks:
        raise Indivisible(f"{count:,} {what}")
    return count // ranks


def _divided_or_copied(count: int, ranks: int, what: str) -> int:
    return 1 if ranks % count == 0 else _divided(count, ranks, what)
