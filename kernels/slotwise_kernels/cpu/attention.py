"""Paged attention over regions.

Keys are divided into segments by region and absolute position. A query's segments are always summed
separately and then merged in order, however they are split among tasks, and masked keys add exact zeros.
So a result does not depend on chunking, on the rest of the batch or on the number of threads.

A partial result is [padded_value_dim] weighted values, then the largest score and the sum of weights.
"""

import math
from functools import cache
from typing import Any

from slotwise_kernels.batch import (
    BLOCK_TOKENS,
    MAX_REGIONS,
    REGION_END,
    REGION_NEAR,
    REGION_QUERY_POSITION,
    REGION_START,
)
from slotwise_kernels.cpu import attention_tile, int8_cache, int16_cache, simd
from slotwise_kernels.cpu.float_tile import vector_bytes
from slotwise_kernels.cpu.formats import FP32, INT16
from slotwise_kernels.cpu.jit import helper, inline, step_kernel
from slotwise_kernels.cpu.nonlinear import bounded_exp, soft_cap
from slotwise_kernels.cpu.records import (
    ATTEND,
    FLOAT_TILE_ROWS,
    QUERY_ROWS,
    SEGMENT_TOKENS,
    TILE_BYTES,
    op_at,
    rows_at,
    rows_of_task,
    scratch_of,
    state_at,
    tile_at,
)
from slotwise_kernels.cpu.rotary import (
    keys_address,
    kind_of,
    latent_as_values,
    region_of,
    rotate_head,
    ungroup_keys,
)
from slotwise_kernels.cpu.rows import quantize_row, row_address
from slotwise_kernels.cpu.simd import LANES

PARTIAL_EXTRA = LANES  # floats after a partial result's values
_SEGMENT_BLOCKS = SEGMENT_TOKENS // BLOCK_TOKENS
_SCORES_STRIDE = 4 * SEGMENT_TOKENS + 64  # not a power of two, which would map all rows to one cache set
# Scratch memory: two lists of block addresses, scores, then what depends on the head's size: results,
# a segment's ungrouped keys, its latents as values, its keys and values decoded from int8, and the queries.
# Each row of scores and each query has a spare float before it, for the scale of its 16-bit form.
_KEYS, _VALUES, _SCORES = 0, 16 * _SEGMENT_BLOCKS, 32 * _SEGMENT_BLOCKS
_RESULTS = _SCORES + FLOAT_TILE_ROWS * _SCORES_STRIDE


def scratch_bytes(padded_head_dim: int, queries_per_kv_head: int) -> int:
    vectors = FLOAT_TILE_ROWS + 3 * SEGMENT_TOKENS + QUERY_ROWS * queries_per_kv_head
    return _RESULTS + vectors * 4 * (padded_head_dim + PARTIAL_EXTRA)


@inline
def _vector_stride(kind: Any) -> int:
    """Between the queries or the results in scratch memory."""
    return int(4 * (kind.padded_head_dim + PARTIAL_EXTRA))


@inline
def _partial(state: Any, kind: Any, part: int, head: int) -> int:
    return int(state.partials + (part * kind.num_heads + head) * 4 * (kind.padded_value_dim + PARTIAL_EXTRA))


@helper
def _score(
    rows: int, dtype: int, queries: int, stride: int, head_dim: int, keys: int, count: int, out: int
) -> None:
    values = keys - _KEYS + _VALUES
    attention_tile.score(rows, dtype, queries, stride, head_dim, keys, values, count, out, _SCORES_STRIDE)


@helper
def _sum_values(
    rows: int, dtype: int, weights: int, head_dim: int, values: int, count: int, out: int, stride: int
) -> None:
    attention_tile.sum_values(rows, dtype, weights, _SCORES_STRIDE, head_dim, values, count, out, stride)


@inline
def _mask(scores: int, count: int, start: int, end: int) -> None:
    """Of `count` vectors of scores, hide those outside [start, end)."""
    for first in range(0, count * LANES, LANES):
        if first < start or first + LANES > end:
            lanes = simd.lane_numbers() + simd.splat_int(first)
            after_start = simd.greater_ints(lanes, simd.splat_int(start - 1))
            seen = simd.both(after_start, simd.greater_ints(simd.splat_int(end), lanes))
            simd.store(
                scores + 4 * first, simd.select(seen, simd.load(scores + 4 * first), simd.splat(-math.inf))
            )


@inline
def _softmax(
    rows: int, scores: int, count: int, dtype: int, values: int, statistics: int, stride: int
) -> None:
    """Turn rows of `count` vectors of scores into unnormalized weights for `values`, whose format is `dtype`.

    Each stage ends in a slow reduction. So it runs for all rows before the next, and their waits overlap.
    """
    for row in range(rows):
        own, peaks = scores + row * _SCORES_STRIDE, simd.splat(-3e38)
        for index in range(count):
            peaks = simd.maximum(simd.load(own + 64 * index), peaks)
        simd.float32_at(statistics + row * stride)[0] = simd.lane_max(peaks)
    for row in range(rows):
        own, results = scores + row * _SCORES_STRIDE, simd.float32_at(statistics + row * stride)
        peak, total = simd.splat(results[0]), simd.splat(0.0)
        if dtype == INT16:
            scaled_total = simd.splat(0.0)
            for index in range(count):
                weights = simd.rough_exp(simd.load(own + 64 * index) - peak)
                scaled = weights * simd.load(simd.int64_at(values)[index] - int16_cache.SCALES_BYTES)
                simd.store(own + 64 * index, scaled)
                total, scaled_total = total + weights, scaled_total + scaled
            int16_cache.choose_weights_scale(own, simd.lane_sum(scaled_total))
        else:
            for index in range(count):
                weights = simd.exp(simd.load(own + 64 * index) - peak)
                simd.store(own + 64 * index, weights)
                total = total + weights
        results[1] = simd.lane_sum(total)
    if dtype == INT16:
        for row in range(rows):
            int16_cache.round_weights(scores + row * _SCORES_STRIDE, count)


@helper
def _merge(kind: Any, into: int, partial: int) -> None:
    size = 4 * kind.padded_value_dim
    ours, theirs = simd.float32_at(into + size), simd.float32_at(partial + size)
    if theirs[1] == 0:
        return
    if ours[1] == 0:
        for offset in range(0, size + 64, 64):
            simd.store(into + offset, simd.load(partial + offset))
        return
    one, smaller = simd.splat(1.0), simd.exp(simd.splat(-abs(ours[0] - theirs[0])))
    larger = simd.at_least(simd.splat(ours[0]), simd.splat(theirs[0]))  # a branch is often mispredicted
    keep, add = simd.select(larger, one, smaller), simd.select(larger, smaller, one)
    for offset in range(0, size, 64):
        simd.store(into + offset, simd.fma(simd.load(into + offset), keep, simd.load(partial + offset) * add))
    ours[1] = ours[1] * simd.first_lane(keep) + theirs[1] * simd.first_lane(add)
    ours[0] = max(ours[0], theirs[0])


@helper
def _visible_range(
    kind: Any, region: int, first_row: int, end_row: int, low: int, high: int
) -> tuple[int, int]:
    """The positions within [low, high) that any of these rows sees in `region`."""
    start, end = high, low
    for row in range(first_row, end_row):
        bounds = region_of(kind, row, region)
        if max(bounds[REGION_START], low) < min(bounds[REGION_END], high):
            start, end = min(start, bounds[REGION_START]), max(end, bounds[REGION_END])
    return max(start, low), min(end, high)


@helper
def _list_blocks(
    state: Any, op: Any, tile: Any, kv_head: int, start: int, end: int, near: int, scratch: int
) -> None:
    """List the block addresses of positions [start, end). Near keys, latents and int8 are first copied."""
    keys, values = simd.int64_at(scratch + _KEYS), simd.int64_at(scratch + _VALUES)
    kind = kind_of(state, op)
    ungrouped = scratch + _RESULTS + FLOAT_TILE_ROWS * _vector_stride(kind)
    latents = ungrouped + SEGMENT_TOKENS * _vector_stride(kind)
    for number in range(start // BLOCK_TOKENS, (end - 1) // BLOCK_TOKENS + 1):
        entry, index = (
            number if number < tile.kept_blocks else number - tile.gap_blocks,
            number % _SEGMENT_BLOCKS,
        )
        keys[index] = keys_address(state, kind, op, simd.int64_at(tile.blocks)[entry], kv_head)
        values[index] = keys[index] + kind.head_bytes // 2
        if state.int8_cache:
            part_bytes = 2 * BLOCK_TOKENS * (kind.padded_head_dim + 2)
            out = latents + SEGMENT_TOKENS * _vector_stride(kind) + 2 * index * part_bytes
            int8_cache.read_keys(keys[index], kind.head_dim, out)
            if not kind.latent:
                int8_cache.read_values(values[index], kind.value_dim, out + part_bytes)
            keys[index], values[index] = out, out + part_bytes
        if kind.latent:
            values[index] = latents + index * (kind.padded_value_dim + 2) * vector_bytes(state.cache_format)
            latent_as_values(state, kind, keys[index], values[index])
        if near:
            out = ungrouped + 64 * kind.head_dim * index
            ungroup_keys(state, kind, keys[index], simd.int64_at(tile.near_tables)[entry], out)
            keys[index] = out


@helper
def _attend_segment(
    state: Any,
    op: Any,
    tile: Any,
    kv_head: int,
    region: int,
    low: int,
    key_dtype: int,
    queries: int,
    scratch: int,
) -> None:
    kind = kind_of(state, op)
    group_size, size = kind.num_heads // kind.num_kv_heads, _vector_stride(kind)
    scores, results = scratch + _SCORES, scratch + _RESULTS
    for first in range(0, tile.num_rows * group_size, FLOAT_TILE_ROWS):
        count = min(FLOAT_TILE_ROWS, tile.num_rows * group_size - first)
        first_row, last_row = (
            tile.first_row + first // group_size,
            tile.first_row + (first + count - 1) // group_size,
        )
        start, end = _visible_range(kind, region, first_row, last_row + 1, low, low + SEGMENT_TOKENS)
        if start >= end:
            continue
        skipped = (start - low) // BLOCK_TOKENS
        blocks, origin = (end - 1 - low) // BLOCK_TOKENS + 1 - skipped, low + skipped * BLOCK_TOKENS
        keys, values = scratch + _KEYS + 8 * skipped, scratch + _VALUES + 8 * skipped
        _score(count, key_dtype, queries + first * size, size, kind.head_dim, keys, blocks, scores)
        for index in range(count):
            bounds = region_of(kind, tile.first_row + (first + index) // group_size, region)
            seen_start = min(max(bounds[REGION_START] - origin, 0), SEGMENT_TOKENS)
            seen_end = min(max(bounds[REGION_END] - origin, 0), SEGMENT_TOKENS)
            own = scores + index * _SCORES_STRIDE
            if op.cap:
                for at in range(own, own + 64 * blocks, 64):
                    simd.store(at, soft_cap(simd.load(at), op.cap))
            if seen_start > 0 or seen_end < blocks * BLOCK_TOKENS:
                _mask(own, blocks, seen_start, seen_end)
        _softmax(count, scores, blocks, state.cache_format, values, results + 4 * kind.padded_value_dim, size)
        _sum_values(count, state.cache_format, scores, kind.value_dim, values, blocks, results, size)
        for index in range(count):
            row, head = (
                tile.first_row + (first + index) // group_size,
                kv_head * group_size + (first + index) % group_size,
            )
            _merge(
                kind,
                _partial(state, kind, simd.int64_at(kind.first_part)[row] + tile.part, head),
                results + index * size,
            )


@inline
def _query_scale(kind: Any, op: Any, row: int) -> float:
    """The scores' scale, times the growth that `spec.AttentionKind` describes."""
    if not kind.query_growth:
        return float(op.scale)
    place = region_of(kind, row, 1)[REGION_QUERY_POSITION]  # region 1 is never grouped
    return float(op.scale * (1 + kind.query_growth * math.log1p(place // kind.query_period)))


@helper
def attend(state: Any, op: Any, task: int, scratch: int) -> None:
    """One tile of queries against one KV head."""
    kind = kind_of(state, op)
    tile, kv_head = tile_at(kind.tiles + task // kind.num_kv_heads * TILE_BYTES), task % kind.num_kv_heads
    group_size, size = kind.num_heads // kind.num_kv_heads, _vector_stride(kind)
    first_row, end_row = tile.first_row, tile.first_row + tile.num_rows
    if first_row >= state.num_tokens:  # TRIM has dropped these rows
        return
    queries = scratch + _RESULTS + (FLOAT_TILE_ROWS + 3 * SEGMENT_TOKENS) * size
    for row in range(first_row, end_row):
        for head in range(kv_head * group_size, (kv_head + 1) * group_size):
            partial = _partial(state, kind, simd.int64_at(kind.first_part)[row] + tile.part, head)
            simd.float32_at(partial)[kind.padded_value_dim + 1] = 0.0

    for region in range(MAX_REGIONS):
        low, high = 0, 1 << 62
        if tile.region >= 0:
            if region != tile.region:
                continue
            low, high = tile.segment * SEGMENT_TOKENS, (tile.segment + 1) * SEGMENT_TOKENS
        start, end = _visible_range(kind, region, first_row, end_row, low, high)
        if start >= end:
            continue
        near = region_of(kind, first_row, region)[REGION_NEAR]
        key_dtype = FP32 if near else state.cache_format
        for query in range(tile.num_rows * group_size):
            row, head = first_row + query // group_size, kv_head * group_size + query % group_size
            scale = _query_scale(kind, op, row)
            rotate_head(state, op, row, head, kind.head_dim, region, scale, queries + query * size)
            if key_dtype == INT16:
                int16_cache.round_query(queries + query * size, kind.head_dim)
        for low in range(start - start % SEGMENT_TOKENS, end, SEGMENT_TOKENS):
            first, last = max(start, low), min(end, low + SEGMENT_TOKENS)
            _list_blocks(state, op, tile, kv_head, first, last, near, scratch)
            _attend_segment(state, op, tile, kv_head, region, low, key_dtype, queries, scratch)


@helper
def merge_heads(state: Any, op: Any, row: int) -> None:
    """Finish one token's softmax, and lay its heads side by side for the output projection."""
    kind, target = kind_of(state, op), rows_at(op.target)
    first_part = simd.int64_at(kind.first_part)
    for head in range(kind.num_heads):
        total = _partial(state, kind, first_part[row], head)
        for part in range(first_part[row] + 1, first_part[row + 1]):
            _merge(kind, total, _partial(state, kind, part, head))
        statistics = simd.float32_at(total + 4 * kind.padded_value_dim)
        weight = simd.splat(statistics[1])
        if op.scales:  # the sinks
            weight = weight + bounded_exp(simd.splat(simd.float32_at(op.scales)[head] - statistics[0]))
        inverse = simd.splat(1.0) / weight
        out = row_address(target, row) + 4 * head * kind.value_dim
        for offset in range(0, 4 * kind.value_dim, 64):
            simd.store(out + offset, simd.load(total + offset) * inverse)
    # If value_dim is not a multiple of LANES, the last head has written into the padding, which must be zero.
    simd.store(row_address(target, row) + 4 * target.width, simd.splat(0.0))
    quantize_row(target, row)


def _run_task(state_address: int, op_address: int, task: int, num_tasks: int, thread: int) -> None:
    state, op = state_at(state_address), op_at(op_address)
    if op.code == ATTEND:
        attend(state, op, task, scratch_of(state, thread))
    else:
        for row in rows_of_task(state, op, task, num_tasks):
            merge_heads(state, op, row)


@cache
def compiled_attention() -> Any:
    return step_kernel(_run_task)
