"""Rotating queries and keys, and writing the cache.

A block is [layer][kv head][keys, values]. Keys are [dimension][16 tokens], so that a vector holds one
score for each token; values are [dimension / 16][16 tokens][16]. A latent cache has only the keys.
`int8_cache` and `int16_cache` describe how those formats differ.
"""

import math
from typing import Any

from numba import types

from slotwise_kernels.batch import (
    BLOCK_TOKENS,
    KEPT_TURN,
    MAX_REGIONS,
    PICTURE_FIELDS,
    REGION_END,
    REGION_QUERY_POSITION,
    REGION_START,
    WINDOW_REGION,
)
from slotwise_kernels.cpu import int8_cache, int16_cache, llvm, simd
from slotwise_kernels.cpu.float_tile import load_as, vector_bytes
from slotwise_kernels.cpu.formats import FP32, INT16
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.records import KIND_BYTES, kind_at, rows_at
from slotwise_kernels.cpu.rows import normalize, row_address
from slotwise_kernels.cpu.simd import LANES

ROTATIONS_PER_ROW = MAX_REGIONS + 1  # one for each region's query, and the last for the key
_LARGEST_FP16, _LARGEST_FP32 = 65504.0, 3e38


@inline
def region_of(kind: Any, row: int, region: int) -> Any:
    return simd.int64_at(kind.regions + 32 * (row * MAX_REGIONS + region))


@inline
def _rotation(kind: Any, row: int, index: int) -> int:
    """The address of one rotation's cosines, which its sines follow."""
    return int(kind.rotations + 8 * kind.pairs * (row * ROTATIONS_PER_ROW + index))


@inline
def kind_of(state: Any, op: Any) -> Any:
    return kind_at(state.kinds + op.kind * KIND_BYTES)


@inline
def keys_address(state: Any, kind: Any, op: Any, block: int, kv_head: int) -> int:
    """Of one head in one block. Its values follow at half of `head_bytes`."""
    head = kind.cache + block * kind.block_bytes + op.cache_offset + kv_head * kind.head_bytes
    return int(head + (int16_cache.SCALES_BYTES if state.cache_format == INT16 else 0))


@helper
def compute_rotations(state: Any, row: int) -> None:
    """Compute a token's cosines and sines for all layers. Angles are float64, as positions have no bound."""
    has_axes = state.picture_table != 0 and state.picture_axes != 0
    turns = simd.int32_at(state.picture_table + 4 * PICTURE_FIELDS * row)
    for number in range(state.num_kinds):
        kind = kind_at(state.kinds + number * KIND_BYTES)
        for index in range(ROTATIONS_PER_ROW):
            position = simd.int64_at(kind.key_positions)[row]
            if index < MAX_REGIONS:
                region = region_of(kind, row, index)
                if region[REGION_START] >= region[REGION_END]:
                    continue
                position = region[REGION_QUERY_POSITION]
            out = simd.float32_at(_rotation(kind, row, index))
            for pair in range(kind.pairs):
                turned = position
                if has_axes:
                    turned += turns[simd.int64_at(state.picture_axes)[pair]]
                    turned += turns[KEPT_TURN] if index < WINDOW_REGION else 0
                angle = turned * simd.float64_at(kind.frequencies)[pair]
                out[pair] = math.cos(angle) * kind.amplitude
                out[kind.pairs + pair] = math.sin(angle) * kind.amplitude


@helper
def rotate_head(
    state: Any, op: Any, row: int, head: int, size: int, index: int, scale: float, out: int
) -> None:
    """Copy one head of the source's row to `out`: normalized if `op` has a norm, scaled, and rotated."""
    kind = kind_of(state, op)
    source = row_address(rows_at(op.source), row) + 4 * head * size
    if op.weights:
        normalize(state, source, out, size, op.weights, op.bias, op.eps)
        source = out
    for offset in range(0, 4 * size, 64):
        simd.store(out + offset, simd.load(source + offset) * simd.splat(scale))
    cosines, half = _rotation(kind, row, index), 4 * kind.pairs
    whole = half // 64 * 64
    for offset in range(0, whole, 64):
        cos, sin = simd.load(cosines + offset), simd.load(cosines + half + offset)
        first, second = simd.load(out + offset), simd.load(out + half + offset)
        simd.store(out + offset, first * cos - second * sin)
        simd.store(out + half + offset, second * cos + first * sin)
    values, table = simd.float32_at(out), simd.float32_at(cosines)
    for pair in range(whole // 4, kind.pairs):
        x, y, c, s = values[pair], values[kind.pairs + pair], table[pair], table[kind.pairs + pair]
        values[pair], values[kind.pairs + pair] = x * c - y * s, y * c + x * s


@helper
def write_cache(state: Any, op: Any, row: int, scratch: int) -> None:
    """Store one token's keys, from `op.source`, and its values or its latent, from `op.second`."""
    kind = kind_of(state, op)
    block, token = divmod(simd.int64_at(kind.slots)[row], BLOCK_TOKENS)
    wide = state.cache_format == FP32
    high = simd.splat(_LARGEST_FP32 if wide else _LARGEST_FP16)
    low, size = simd.splat(0.0) - high, vector_bytes(state.cache_format)
    key_dim = kind.head_dim - kind.value_dim if kind.latent else kind.head_dim
    halves = scratch + 4 * (kind.padded_head_dim + LANES)
    for kv_head in range(kind.num_kv_heads):
        keys = keys_address(state, kind, op, block, kv_head)
        rotate_head(state, op, row, kv_head, key_dim, MAX_REGIONS, 1.0, scratch)
        source = row_address(rows_at(op.second), row) + 4 * kv_head * kind.value_dim
        for lane in range(0, kind.value_dim, LANES):
            # Store a finite value even for NaN: the block's next owner masks stale values by a weight of 0.
            value = simd.minimum(simd.maximum(simd.load(source + 4 * lane), low), high)
            at = keys + kind.head_bytes // 2 + (lane + token) * size
            if kind.latent:
                simd.store(scratch + 4 * (key_dim + lane), value)
            elif state.int8_cache or state.cache_format == INT16:
                simd.store(halves + 4 * lane, value)
            elif wide:
                simd.store(at, value)
            else:
                simd.store_f16(at, value)

        if state.int8_cache:
            int8_cache.write_keys(scratch, kind.head_dim, token, keys)
            if not kind.latent:
                int8_cache.write_values(halves, kind.value_dim, token, keys + kind.head_bytes // 2)
        elif state.cache_format == INT16:
            int16_cache.write_keys(scratch, kind.head_dim, token, keys)
            int16_cache.write_values(halves, kind.value_dim, token, keys + kind.head_bytes // 2)
        elif wide:
            for dimension in range(kind.head_dim):
                simd.float32_at(keys)[dimension * BLOCK_TOKENS + token] = simd.float32_at(scratch)[dimension]
        else:
            for lane in range(0, kind.head_dim, LANES):
                simd.store_f16(
                    halves + 2 * lane, simd.minimum(high, simd.maximum(low, simd.load(scratch + 4 * lane)))
                )
            for dimension in range(kind.head_dim):
                simd.uint16_at(keys)[dimension * BLOCK_TOKENS + token] = simd.uint16_at(halves)[dimension]


def _transposer(vector_type: Any, vector_bytes: int) -> Any:
    """`transpose(source, target)`, for 16 vectors of this type."""

    def emit(builder: Any, source: Any, target: Any) -> None:
        vectors = [llvm.load(builder, source, vector_type, index * vector_bytes) for index in range(LANES)]
        half = LANES // 2
        halves = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
        for _ in range(4):  # each round interleaves the first eight vectors with the last eight
            pairs = list(zip(vectors[:half], vectors[half:], strict=True))
            vectors = [llvm.shuffle(builder, one, lanes, other) for one, other in pairs for lanes in halves]
        for index, vector in enumerate(vectors):
            llvm.store(builder, builder.add(target, llvm.I64(index * vector_bytes)), vector)

    return simd.operation(types.void, types.int64, types.int64)(emit)


_transpose_floats, _transpose_halves = _transposer(llvm.FLOATS, 64), _transposer(llvm.SHORTS, 32)


@helper
def latent_as_values(state: Any, kind: Any, keys: int, out: int) -> None:
    """Copy the latent of one block's keys to `out`, in the layout of values."""
    size = vector_bytes(state.cache_format)
    latent = keys + (kind.head_dim - kind.value_dim) * size
    for offset in range(0, kind.value_dim * size, LANES * size):
        if state.cache_format == FP32:
            _transpose_floats(latent + offset, out + offset)
        else:
            _transpose_halves(latent + offset, out + offset)


@helper
def ungroup_keys(state: Any, kind: Any, keys: int, table: int, out: int) -> None:
    """Rotate one block of Self-Extend's grouped keys to their true positions, as float32.

    table: [cos, sin][pairs][16 tokens]
    """
    dtype = state.cache_format
    if dtype == INT16:
        int16_cache.read_keys(keys, kind.head_dim, out)
        dtype, keys = FP32, out
    size, pairs = vector_bytes(dtype), kind.pairs
    for pair in range(pairs):
        cos, sin = simd.load(table + 64 * pair), simd.load(table + 64 * (pairs + pair))
        first, second = load_as(dtype, keys + size * pair), load_as(dtype, keys + size * (pairs + pair))
        simd.store(out + 64 * pair, first * cos - second * sin)
        simd.store(out + 64 * (pairs + pair), second * cos + first * sin)
    for dimension in range(2 * pairs, kind.head_dim):
        simd.store(out + 64 * dimension, load_as(dtype, keys + size * dimension))
