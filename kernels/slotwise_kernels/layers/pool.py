"""The PyTorch backends' pool: a tensor for each layer, by its `CacheSpec`.

KeysValues       [2 (keys, values), blocks, kv_heads, BLOCK_TOKENS, head_dim]
Latent           the same with a first axis of 1, since the values are part of the keys
SharedCache      the other layer's tensor
RecurrentState   float32 [entries, the history and then the memory]
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.batch import BLOCK_TOKENS, PoolPart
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


def read_entry(
    spec: DecoderSpec, pool: list[Tensor], parts: Sequence[PoolPart], entry: int
) -> NDArray[np.uint8]:
    pieces = _pieces(spec, pool, parts, entry)
    return torch.cat([piece.flatten() for piece in pieces]).cpu().numpy() if pieces else np.empty(0, np.uint8)


def write_entry(
    spec: DecoderSpec, pool: list[Tensor], parts: Sequence[PoolPart], entry: int, content: NDArray[np.uint8]
) -> None:
    pieces = _pieces(spec, pool, parts, entry)
    sources = torch.from_numpy(content).to(pool[0].device).split([piece.numel() for piece in pieces] or [0])
    for piece, source in zip(pieces, sources, strict=False):
        piece.copy_(source.view(piece.shape))


def _pieces(spec: DecoderSpec, pool: list[Tensor], parts: Sequence[PoolPart], entry: int) -> list[Tensor]:
    """Each layer's bytes of one block or state, as views."""
    pieces = []
    for layer, tensor in zip(spec.layers, pool, strict=True):
        if isinstance(layer.cache, RecurrentState):
            pieces += [tensor[entry].view(torch.uint8)] if "states" in parts else []
        elif isinstance(layer.mixer, Attention) and not isinstance(layer.cache, SharedCache):
            part = "sliding" if spec.kinds[layer.mixer.kind].window else "full"
            pieces += [tensor[:, entry].view(torch.uint8)] if part in parts else []
    return pieces
