"""Paged attention over regions, for prompt chunks and single tokens in one launch.

A program takes one work item (`step.py`) and one kv head. Its rows are (token, query head) pairs, so
the heads that share a key fill a tensor-core tile together. An item may cover only one split of a
long context; `_merge_kernel` then joins the splits.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels.gpu import step as layout
from slotwise_kernels.gpu.language import dot, kernel, padded_head_dim
from slotwise_kernels.gpu.rotary import (
    BLOCK_TOKENS,
    MAX_REGIONS,
    REGION_END,
    REGION_FIELDS,
    REGION_START,
    pairing,
    turn,
)
from slotwise_kernels.gpu.step import GpuStep
from slotwise_kernels.torch_ops import Rotary

_ITEM_FIELDS = tl.constexpr(layout.ITEM_FIELDS)
_MAX_SPLITS = tl.constexpr(layout.MAX_SPLITS)
_NO_POSITION = tl.constexpr(2**31 - 1)
# Finite, so that a row which has seen no key yet never computes inf - inf.
_NO_SCORE = tl.constexpr(-1e30)


@kernel()
def _attend_region(
    largest: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    region: tl.tensor,
    query: tl.tensor,
    real: tl.tensor,
    item: tl.tensor,
    tables: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    frequencies: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    pairs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
    NEAR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one region of each row into a running softmax: (largest score, mass, weighted values).

    Tiles start at multiples of KEYS, and a tile outside a row's range leaves its state as it is. So
    without splits, a row's result does not depend on the rows beside it.
    """
    start = tl.load(region + REGION_START, real, 0).to(tl.int32)
    end = tl.load(region + REGION_END, real, 0).to(tl.int32)
    used = end > start
    high = tl.max(tl.where(used, end, 0), 0)
    if high > 0:
        low = tl.min(tl.where(used, start, _NO_POSITION), 0)
        table = tables + tl.load(item + 2)
        kept_blocks, gap_blocks = tl.load(item + 3).to(tl.int32), tl.load(item + 4).to(tl.int32)
        split, splits = tl.load(item + 6).to(tl.int32), tl.load(item + 7).to(tl.int32)
        end_tile = (high - 1) // KEYS + 1
        split_tiles = (end_tile - low // KEYS + splits - 1) // splits
        first_tile = low // KEYS + split * split_tiles

        dims = tl.arange(0, DIMS)[None, :]
        in_head = dims < head_dim
        q = tl.load(query[:, None] + dims, used[:, None] & in_head, 0.0)
        if NEAR:
            group = tl.load(item + 5).to(tl.int32)
            partners, rates = pairing(dims, frequencies, pairs)
        for tile in tl.range(first_tile, tl.minimum(first_tile + split_tiles, end_tile), num_stages=STAGES):
            positions = tile * KEYS + tl.arange(0, KEYS)
            # Nothing else is read: the rest of a block may hold another tenant's keys, or NaN.
            wanted = (positions >= low) & (positions < high)
            numbers = positions // BLOCK_TOKENS
            blocks = tl.load(
                table + tl.where(numbers < kept_blocks, numbers, numbers - gap_blocks), wanted, 0
            )
            at = ((blocks * kv_heads * BLOCK_TOKENS + positions % BLOCK_TOKENS) * head_dim)[:, None]  # int64
            inside = wanted[:, None] & in_head
            k = tl.load(keys + at + dims, inside, 0.0)
            if NEAR:
                partner = tl.load(keys + at + partners, inside, 0.0).to(tl.float32)
                k = turn(k.to(tl.float32), partner, (positions - positions // group)[:, None], rates).to(
                    q.dtype
                )
            scores = dot(q, tl.trans(k), tl.full([ROWS, KEYS], 0.0, tl.float32)) * scale
            seen = (positions[None, :] >= start[:, None]) & (positions[None, :] < end[:, None])
            scores = tl.where(seen, scores, float("-inf"))
            raised = tl.maximum(largest, tl.max(scores, 1))
            fade, weights = tl.exp2(largest - raised), tl.exp2(scores - raised[:, None])
            v = tl.load(values + at + dims, inside, 0.0)
            total = dot(weights.to(v.dtype), v, total * fade[:, None])
            mass = mass * fade + tl.sum(weights, 1)
            largest = raised
    return largest, mass, total


@kernel("heads", "kv_heads", "pairs")
def _attention_kernel(
    result: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    items: tl.tensor,
    token_splits: tl.tensor,
    regions: tl.tensor,
    tables: tl.tensor,
    frequencies: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    pairs: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    item = items + tl.program_id(0) // kv_heads * _ITEM_FIELDS
    kv_head = tl.program_id(0) % kv_heads
    first_row, end_row = tl.load(item).to(tl.int32), tl.load(item + 1).to(tl.int32)
    if first_row == end_row:
        return
    rows = first_row + tl.arange(0, ROWS)
    real = rows < end_row
    sharing = heads // kv_heads
    token, head = (rows // sharing).to(tl.int64), kv_head * sharing + rows % sharing
    keys += kv_head * BLOCK_TOKENS * head_dim
    values += kv_head * BLOCK_TOKENS * head_dim

    largest = tl.full([ROWS], _NO_SCORE, tl.float32)
    mass, total = tl.full([ROWS], 0.0, tl.float32), tl.full([ROWS, DIMS], 0.0, tl.float32)
    for far in range(0, MAX_REGIONS, 2):  # the kept prefix, then the window
        for near in tl.static_range(2):
            index = token * MAX_REGIONS + far + near
            # Near keys come a block at a time, so that turning them claims few registers.
            largest, mass, total = _attend_region(
                largest,
                mass,
                total,
                regions + index * REGION_FIELDS,
                queries + (index * heads + head) * head_dim,
                real,
                item,
                tables,
                keys,
                values,
                frequencies,
                kv_heads,
                head_dim,
                pairs,
                scale,
                ROWS,
                BLOCK_TOKENS if near else KEYS,
                DIMS,
                1 if near else STAGES,
                near,
            )

    mass = tl.maximum(mass, 1e-30)  # a row without keys yields zeros
    total /= mass[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    inside = real[:, None] & (dims < head_dim)
    if tl.load(item + 7) == 1:
        tl.store(result + ((token * heads + head) * head_dim)[:, None] + dims, total, inside)
    else:
        partial = (tl.load(token_splits + 2 * token, real, 0) + tl.load(item + 6)) * heads + head
        tl.store(partials + (partial * head_dim)[:, None] + dims, total, inside)
        tl.store(log_masses + partial, largest + tl.log2(mass), real)


@kernel("heads")
def _merge_kernel(
    result: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    token_splits: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    splits = tl.load(token_splits + 2 * token + 1)
    if splits == 1:
        return
    split, dims = tl.arange(0, _MAX_SPLITS), tl.arange(0, DIMS)
    partial = (tl.load(token_splits + 2 * token) + split) * heads + head
    used, in_head = split < splits, dims < head_dim
    log_mass = tl.load(log_masses + partial, used, float("-inf"))
    weights = tl.exp2(log_mass - tl.max(log_mass, 0))
    parts = tl.load(
        partials + partial[:, None] * head_dim + dims[None, :], used[:, None] & in_head[None, :], 0.0
    )
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(result + (token * heads + head) * head_dim + dims, merged, in_head)


def _key_tile(dtype: torch.dtype, rows: int, dims: int) -> tuple[int, int]:
    """The keys in a tile, and the pipeline's stages, within 99 KiB of shared memory.

    A tile's address is itself loaded, so each tile in flight takes two stages. Few rows wait on memory
    rather than on arithmetic, and have the room for a second.
    """
    keys = 32 if dims == 256 else 64
    if dtype == torch.float32:
        return keys // 2, 1
    return keys, 5 if rows == 16 else 3


def attend(queries: Tensor, cache: Tensor, step: GpuStep, rotary: Rotary, scale: float) -> Tensor:
    assert queries.is_contiguous() and cache.is_contiguous()
    tokens, _, heads, head_dim = queries.shape
    kv_heads, dims = cache.shape[2], padded_head_dim(head_dim)
    result = queries.new_empty(tokens, heads, head_dim)
    partials = queries.new_empty(max(step.shape.partials, 1), heads, head_dim, dtype=torch.float32)
    log_masses = partials.new_empty(partials.shape[:2])
    keys, stages = _key_tile(queries.dtype, step.shape.item_rows, dims)
    _attention_kernel[(step.shape.items * kv_heads,)](
        result,
        partials,
        log_masses,
        queries,
        *cache,
        step.items,
        step.token_splits,
        step.regions[rotary.kind],
        step.tables,
        rotary.frequencies,
        heads,
        kv_heads,
        head_dim,
        len(rotary.frequencies),
        scale * math.log2(math.e),
        ROWS=step.shape.item_rows,
        KEYS=keys,
        DIMS=dims,
        STAGES=stages,
        num_warps=8 if dims * queries.itemsize > 512 else 4,  # four would run out of registers
    )
    if step.shape.partials:
        _merge_kernel[tokens, heads](result, partials, log_masses, step.token_splits, heads, head_dim, dims)
    return result
