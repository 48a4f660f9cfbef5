"""The PyTorch backends' pool: a tensor for each layer, by its `CacheSpec`.

KeysValues       [2 (keys, values), blocks, kv_heads, BLOCK_TOKENS, head_dim]
Latent           the same with a first axis of 1, since the values are part of the keys
SharedCache      the other layer's tensor
RecurrentState   float32 [entries, the history and then the memory]
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.layers.spec import (
    Attention,
    DecoderSpec,
    Latent,
    LayerSpec,
    RecurrentState,
    SharedCache,
)


class PoolSize(NamedTuple):
    blocks: int = 0
    sliding_blocks: int = 0
    states: int = 0

    @staticmethod
    def of(num_blocks: int, num_sliding_blocks: int | None, num_states: int) -> "PoolSize":
        """From the arguments of `Decoder.allocate`."""
        return PoolSize(
            num_blocks, num_blocks if num_sliding_blocks is None else num_sliding_blocks, num_states
        )


def cache_layout(
    spec: DecoderSpec, layer: LayerSpec, size: PoolSize, dtype: torch.dtype
) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and type of the tensor that a layer reads. `dtype` is that of keys and values."""
    cache = layer.cache
    if isinstance(cache, RecurrentState):
        return (size.states, cache.num_values), torch.float32
    assert isinstance(layer.mixer, Attention)
    blocks = size.sliding_blocks if spec.kinds[layer.mixer.kind].window else size.blocks
    return (
        1 if isinstance(cache, Latent) else 2,
        blocks,
        cache.num_kv_heads,
        BLOCK_TOKENS,
        cache.head_dim,
    ), dtype


def pool_bytes(spec: DecoderSpec, size: PoolSize, dtype: torch.dtype) -> int:
    owners = (layer for layer in spec.layers if not isinstance(layer.cache, SharedCache))
    layouts = (cache_layout(spec, layer, size, dtype) for layer in owners)
    return sum(math.prod(shape) * kind.itemsize for shape, kind in layouts)


def new_pool(spec: DecoderSpec, size: PoolSize, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Not initialized: a step reads only what an earlier one wrote."""
    pool: list[Tensor] = []
    for layer in spec.layers:
        if isinstance(layer.cache, SharedCache):
            pool.append(pool[layer.cache.layer])
        else:
            shape, kind = cache_layout(spec, layer, size, dtype)
            pool.append(torch.empty(shape, dtype=kind, device=device))
    return pool
