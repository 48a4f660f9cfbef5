"""The memory of the KV blocks and the recurrent states, and where each layer's part of one lies."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.backend import BackendError, DecoderOptions
from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.cpu import delta_net, int8_cache, int16_cache
from slotwise_kernels.cpu.formats import FP16, FP32, INT8, INT16, round_up
from slotwise_kernels.cpu.records import address_of
from slotwise_kernels.cpu.simd import LANES
from slotwise_kernels.cpu.target import host
from slotwise_kernels.cpu.weight_cache import prefer_huge_pages
from slotwise_kernels.layers.spec import (
    AttentionCache,
    DecoderSpec,
    DeltaNet,
    Latent,
    RecurrentState,
    SharedCache,
)


class HeadShape(NamedTuple):
    """Of one kind of attention. The fields are those of `records.KIND`, in its order."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    latent: bool
    head_bytes: int  # of one KV head in one block
    padded_head_dim: int
    padded_value_dim: int


def cache_format(spec: DecoderSpec, options: DecoderOptions) -> int:
    """How keys and values are stored."""
    if options.small_cache:
        return INT8
    if options.weights == "fp32":
        return FP32
    # A latent serves as both keys and values, which INT16 scales differently.
    has_latent = any(isinstance(layer.cache, Latent) for layer in spec.layers)
    return INT16 if host().multiplies_words and not has_latent else FP16


def _head_shape(num_heads: int, cache: AttentionCache, dtype: int) -> HeadShape:
    value_dim = cache.rank if isinstance(cache, Latent) else cache.head_dim
    padded_head, padded_value = round_up(cache.head_dim, LANES), round_up(value_dim, LANES)
    stored = padded_value + (cache.rotary_dim if isinstance(cache, Latent) else padded_head)
    head_bytes = BLOCK_TOKENS * stored * (4 if dtype == FP32 else 2)
    if dtype == INT16:
        head_bytes = 2 * int16_cache.part_bytes(padded_head)
    elif dtype == INT8:
        head_bytes = int8_cache.part_bytes(padded_head) * (1 if isinstance(cache, Latent) else 2)
    return HeadShape(
        num_heads, cache.num_kv_heads, cache.head_dim, value_dim, isinstance(cache, Latent),
        head_bytes, padded_head, padded_value,
    )  # fmt: skip


class Pool:
    """Entries of one size: blocks or states. Memory is only taken as it is touched."""

    def __init__(self) -> None:
        self.entry_bytes = self.num_entries = self.address = 0
        self._bytes = np.empty(0, np.uint8)

    def add_layer(self, size_bytes: int) -> int:
        """Widen each entry; returns the offset of the new part."""
        self.entry_bytes += size_bytes
        return self.entry_bytes - size_bytes

    def allocate(self, count: int) -> None:
        self.num_entries = count
        if not (size_bytes := count * self.entry_bytes):
            return
        try:
            memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            message = f"too little memory for a KV pool of {size_bytes >> 20} MB; lower --kv-tokens"
            raise BackendError(message) from error
        prefer_huge_pages(memory)
        self._bytes = np.frombuffer(memory, np.uint8)
        self.address = address_of(self._bytes)

    def entry(self, index: int) -> NDArray[np.uint8]:
        return self._bytes[index * self.entry_bytes : (index + 1) * self.entry_bytes]

    def holds(self, entries: Sequence[int]) -> bool:
        return min(entries) >= 0 and max(entries) < self.num_entries


class Pools:
    def __init__(self, spec: DecoderSpec, dtype: int) -> None:
        self.full, self.sliding, self.states = Pool(), Pool(), Pool()
        self.kinds: dict[int, tuple[HeadShape, Pool]] = {}  # by index in the spec: those that some layer has
        self.offsets: list[int] = []  # by layer, within an entry of its pool
        for layer in spec.layers:
            mixer, cache = layer.mixer, layer.cache
            if isinstance(mixer, DeltaNet):
                self.offsets.append(self.states.add_layer(delta_net.state_bytes(mixer)))
            elif isinstance(cache, SharedCache):
                self.offsets.append(self.offsets[cache.layer])
            elif spec.role == "encoder" and self.offsets:  # a layer's keys are of no use after it
                self.offsets.append(0)
            else:
                assert not isinstance(cache, RecurrentState)
                shape = _head_shape(mixer.num_heads, cache, dtype)
                pool = self.sliding if spec.kinds[mixer.kind].window else self.full
                self.kinds[mixer.kind] = shape, pool
                self.offsets.append(pool.add_layer(shape.num_kv_heads * shape.head_bytes))
