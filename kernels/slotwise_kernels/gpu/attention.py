"""Paged attention over regions: one launch for the decoding chunks, and one with taller tiles for prompts.

A program takes a work item (`layout.py`) and one kv head. Its rows are (token, query head) pairs, so
the heads that share a key fill a tensor-core tile together. An item may cover only one split of a
long context; `_merge_kernel` then joins the splits.

In a latent cache HEAD_DIM is only the rotated part of a key. RANK more values follow it, which are the rest
of the key and also the value. Elsewhere RANK is 0. DIMS and RANKS are those two sizes, padded.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels.gpu.language import (
    await_inputs,
    dot,
    early_launch,
    fp8_as_bytes,
    from_fp8,
    kernel,
    padded_head_dim,
)
from slotwise_kernels.gpu.layout import (
    BLOCK_TOKENS,
    ITEM_END_ROW,
    ITEM_FIRST_REGION,
    ITEM_FIRST_ROW,
    ITEM_GAP_BLOCKS,
    ITEM_GROUP,
    ITEM_KEPT_BLOCKS,
    ITEM_PARTIAL,
    ITEM_SPLIT,
    ITEM_SPLITS,
    ITEM_TABLE,
    ITEM_WORDS,
    LIST_HEADER,
    MAX_REGIONS,
    MAX_SPLITS,
    MERGE_PARTIAL,
    MERGE_SPLITS,
    MERGE_TOKEN,
    MERGE_WORDS,
    REGION_END,
    REGION_FIELDS,
    REGION_START,
    GpuStep,
)
from slotwise_kernels.gpu.rotary import cos_sin, turns_per_position
from slotwise_kernels.layers.ops import Rotary, Scoring

_BLOCK_BITS = tl.constexpr(BLOCK_TOKENS.value.bit_length() - 1)
_NO_POSITION = tl.constexpr(2**31 - 1)
# Finite, so that a row which has seen no key yet never computes inf - inf.
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGE_GRID_TOKENS = 32  # with more tokens to merge, programs take several


@kernel()
def _load_cached(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if pointers.dtype.element_ty == tl.uint8:
        values = from_fp8(tl.load(pointers, mask, 0)).to(dtype)
    else:
        values = tl.load(pointers, mask, 0.0)
    return values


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
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NEAR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one region of each row into a running softmax: (largest score, mass, weighted values).

    Tiles start at multiples of KEYS, and a tile outside a row's range leaves its state as it is. So
    without splits, a row's result does not depend on the rows beside it.
    """
    start, end = tl.load(region + REGION_START, real, 0), tl.load(region + REGION_END, real, 0)
    table = tables + tl.load(item + ITEM_TABLE)
    kept_blocks, gap_blocks = tl.load(item + ITEM_KEPT_BLOCKS), tl.load(item + ITEM_GAP_BLOCKS)
    split, splits = tl.load(item + ITEM_SPLIT), tl.load(item + ITEM_SPLITS)
    used = end > start
    high = tl.max(tl.where(used, end, 0), 0)
    if high > 0:
        low = tl.min(tl.where(used, start, _NO_POSITION), 0)
        # Every row sees the keys between these two, so tiles there need no mask.
        common_start = tl.max(start, 0)
        common_end = tl.min(tl.where(real, end, _NO_POSITION), 0)
        end_tile = (high - 1) // KEYS + 1
        split_tiles = (end_tile - low // KEYS + splits - 1) // splits
        first_tile = low // KEYS + split * split_tiles

        dims = tl.arange(0, DIMS)[None, :]
        in_head = dims < HEAD_DIM
        await_inputs()
        q = tl.load(query[:, None] + dims, used[:, None] & in_head, 0.0)
        if RANK:
            ranks = tl.arange(0, RANKS)[None, :]
            q_latent = tl.load(query[:, None] + HEAD_DIM + ranks, used[:, None] & (ranks < RANK), 0.0)
        if NEAR:
            group = tl.load(item + ITEM_GROUP)
            partners = dims + tl.where(dims < PAIRS, PAIRS, tl.where(dims < 2 * PAIRS, -PAIRS, 0))
            radians = tl.load(frequencies + tl.minimum(dims, partners), dims < 2 * PAIRS, 0.0)
            rates = turns_per_position(tl.where(dims < PAIRS, -radians, radians))
        for tile in tl.range(first_tile, tl.minimum(first_tile + split_tiles, end_tile), num_stages=STAGES):
            positions = tile * KEYS + tl.arange(0, KEYS)
            # Positions outside the range read its nearest key instead, which the mask then hides: the
            # rest of a block may hold another tenant's keys, or NaN.
            read = tl.minimum(tl.maximum(positions, low), high - 1)
            numbers = read >> _BLOCK_BITS
            indices = tl.where(numbers < kept_blocks, numbers, numbers - gap_blocks)
            blocks = tl.load(table + indices)
            slots = blocks * (KV_HEADS * BLOCK_TOKENS) + (read & (BLOCK_TOKENS - 1))
            at = (slots.to(tl.int64) * (HEAD_DIM + RANK))[:, None]
            k = _load_cached(keys + at + dims, in_head, q.dtype)
            if NEAR:
                partner = _load_cached(keys + at + partners, in_head, q.dtype).to(tl.float32)
                cos, sin = cos_sin((positions - positions // group)[:, None], rates)
                k = (k.to(tl.float32) * cos + partner * sin).to(q.dtype)
            # The mask enters as the product's first term: a branch between the two products would keep
            # the compiler from giving them the same layout.
            bias = tl.full([ROWS, KEYS], 0.0, tl.float32)
            if (tile * KEYS < common_start) | (tile * KEYS + KEYS > common_end):
                lanes = tl.arange(0, KEYS)[None, :]
                seen = (lanes >= start[:, None] - tile * KEYS) & (lanes < end[:, None] - tile * KEYS)
                bias = tl.where(seen, 0.0, float("-inf"))
            if SOFTCAP != 0:
                # tanh(x) is 1 - 2 / (exp(2x) + 1). It would undo the mask, which therefore comes after it.
                scores = dot(q, tl.trans(k), tl.full([ROWS, KEYS], 0.0, tl.float32))
                growth = tl.exp2(tl.minimum(scores * (2 * scale / SOFTCAP), 100.0))
                scores = (1 - 2 / (growth + 1)) * (SOFTCAP * _LOG2_E / scale) + bias
            else:
                scores = dot(q, tl.trans(k), bias)
            if RANK:
                v = _load_cached(keys + at + HEAD_DIM + ranks, ranks < RANK, q.dtype)
                scores = dot(q_latent, tl.trans(v), scores)
            raised = tl.maximum(largest, tl.max(scores, 1) * scale)
            fade, weights = tl.exp2(largest - raised), tl.exp2(scores * scale - raised[:, None])
            if not RANK:
                v = _load_cached(values + at + dims, in_head, q.dtype)
            total = dot(weights.to(v.dtype), v, total * fade[:, None])
            mass = mass * fade + tl.sum(weights, 1)
            largest = raised
    return largest, mass, total


@kernel()
def _attention_kernel(
    result: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    items: tl.tensor,
    regions: tl.tensor,
    tables: tl.tensor,
    frequencies: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    SELF_EXTEND: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """Items and regions are older than the rotation, so they are read before `await_inputs`."""
    sharing: tl.constexpr = HEADS // KV_HEADS
    value_dim: tl.constexpr = RANK if RANK else HEAD_DIM
    value_dims: tl.constexpr = RANKS if RANK else DIMS
    kv_head, index, count = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS, tl.load(items)
    keys += kv_head * (BLOCK_TOKENS * HEAD_DIM)
    values += kv_head * (BLOCK_TOKENS * HEAD_DIM)
    while index < count:
        item = items + LIST_HEADER + index * ITEM_WORDS
        rows = tl.load(item + ITEM_FIRST_ROW) + tl.arange(0, ROWS)
        real = rows < tl.load(item + ITEM_END_ROW)
        token, head = rows // sharing, kv_head * sharing + rows % sharing

        largest = tl.full([ROWS], _NO_SCORE, tl.float32)
        mass, total = tl.full([ROWS], 0.0, tl.float32), tl.full([ROWS, value_dims], 0.0, tl.float32)
        if sinks is not None:  # one more score, which the first split counts
            counted = tl.where(real, tl.load(item + ITEM_SPLIT), 1) == 0
            largest = tl.where(counted, tl.load(sinks + head) * _LOG2_E, largest)
            mass = tl.where(counted, 1.0, mass)
        for far in range(tl.load(item + ITEM_FIRST_REGION), MAX_REGIONS, 2):  # kept prefix, then window
            for near in tl.static_range(1 + SELF_EXTEND):
                number = token * MAX_REGIONS + far + near
                # Near keys come a block at a time, so that turning them claims few registers.
                largest, mass, total = _attend_region(
                    largest,
                    mass,
                    total,
                    regions + number * REGION_FIELDS,
                    queries + (number * HEADS + head).to(tl.int64) * (HEAD_DIM + RANK),
                    real,
                    item,
                    tables,
                    keys,
                    values,
                    frequencies,
                    scale,
                    KV_HEADS,
                    HEAD_DIM,
                    PAIRS,
                    ROWS,
                    BLOCK_TOKENS if near else KEYS,
                    DIMS,
                    1 if near else STAGES,
                    RANK,
                    RANKS,
                    SOFTCAP,
                    near,
                )

        await_inputs()
        mass = tl.maximum(mass, 1e-30)  # a row without keys yields zeros
        total *= (1 / mass)[:, None]
        dims, splits = tl.arange(0, value_dims)[None, :], tl.load(item + ITEM_SPLITS)
        inside = real[:, None] & (dims < value_dim)
        if splits == 1:
            tl.store(
                result + ((token * HEADS + head).to(tl.int64) * value_dim)[:, None] + dims, total, inside
            )
        else:
            partial = (tl.load(item + ITEM_PARTIAL) + token * splits) * HEADS + head
            tl.store(partials + (partial * value_dim)[:, None] + dims, total, inside)
            tl.store(log_masses + partial, largest + tl.log2(mass), real)
        index += tl.num_programs(0) // KV_HEADS
    await_inputs()


@kernel()
def _merge_kernel(
    result: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    head, split, dims = tl.program_id(1), tl.arange(0, MAX_SPLITS), tl.arange(0, DIMS)
    for index in range(tl.program_id(0), tl.load(merges), tl.num_programs(0)):
        merge = merges + LIST_HEADER + index * MERGE_WORDS
        token = tl.load(merge + MERGE_TOKEN).to(tl.int64)
        partial = (tl.load(merge + MERGE_PARTIAL) + split) * HEADS + head
        used, in_head = split < tl.load(merge + MERGE_SPLITS), dims < HEAD_DIM
        await_inputs()
        log_mass = tl.load(log_masses + partial, used, float("-inf"))
        at = partial[:, None] * HEAD_DIM + dims[None, :]
        parts = tl.load(partials + at, used[:, None] & in_head[None, :], 0.0)
        weights = tl.exp2(log_mass - tl.max(log_mass, 0))
        merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
        tl.store(result + (token * HEADS + head) * HEAD_DIM + dims, merged, in_head)
    await_inputs()


def attend(queries: Tensor, cache: Tensor, step: GpuStep, rotary: Rotary, scoring: Scoring) -> Tensor:
    assert queries.is_contiguous() and cache.is_contiguous()
    cache = fp8_as_bytes(cache)
    (tokens, _, heads, width), kv_heads, work = queries.shape, cache.shape[2], step.work[rotary.kind]
    rank = width - 2 * len(rotary.frequencies) if len(cache) == 1 else 0
    assert not (rank and scoring.softcap)
    head_dim, value_dim = width - rank, rank or width
    value_dims = padded_head_dim(value_dim)
    result = queries.new_empty(tokens, heads, value_dim)
    partials = queries.new_empty(max(work.partials, 1), heads, value_dim, dtype=torch.float32)
    log_masses = partials.new_empty(partials.shape[:2])
    for tile, items, grid_items in work.passes:
        _attention_kernel[(grid_items * kv_heads,)](
            result,
            partials,
            log_masses,
            queries,
            cache[0],
            cache[-1],
            items,
            step.regions[rotary.kind],
            step.tables[int(rotary.sliding)],
            rotary.frequencies,
            scoring.sinks,
            scoring.scale * math.log2(math.e),
            HEADS=heads,
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            PAIRS=len(rotary.frequencies),
            SELF_EXTEND=int(step.shape.self_extend),
            ROWS=tile.rows,
            KEYS=tile.keys,
            DIMS=padded_head_dim(head_dim),
            STAGES=tile.stages,
            RANK=rank,
            RANKS=value_dims if rank else 0,
            SOFTCAP=float(scoring.softcap),
            num_warps=tile.warps,
            launch_pdl=early_launch(),
        )
    if work.partials:
        _merge_kernel[min(tokens, _MERGE_GRID_TOKENS), heads](
            result, partials, log_masses, work.merges, heads, value_dim, value_dims, launch_pdl=early_launch()
        )
    return result
