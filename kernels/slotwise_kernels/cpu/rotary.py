"""Rotating queries and keys, and writing the cache.

A block is [layer][kv head][keys, values]. Keys are [dimension][16 tokens], so that a vector holds one
score for each token; values are [dimension / 16][16 tokens][16].
"""

import math
from typing import Any

from slotwise_kernels.batch import BLOCK_TOKENS, MAX_REGIONS, REGION_END, REGION_QUERY_POSITION, REGION_START
from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.float_tile import load_as, vector_bytes
from slotwise_kernels.cpu.formats import FP32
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
def head_offset(state: Any, layer: int, kv_head: int) -> int:
    return int((layer * state.num_kv_heads + kv_head) * state.head_bytes)


@helper
def compute_rotations(state: Any, row: int) -> None:
    """Compute a token's cosines and sines for all layers. Angles are float64, as positions have no bound."""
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
                angle = position * simd.float64_at(kind.frequencies)[pair]
                out[pair] = math.cos(angle) * kind.amplitude
                out[kind.pairs + pair] = math.sin(angle) * kind.amplitude


@helper
def rotate_head(state: Any, op: Any, row: int, head: int, index: int, scale: float, out: int) -> None:
    """Copy one head of the projected row to `out`: normalized if `op` has a norm, scaled, and rotated."""
    kind = kind_at(state.kinds + op.kind * KIND_BYTES)
    source = row_address(rows_at(op.source), row) + 4 * head * state.head_dim
    if op.weights:
        normalize(state, source, out, state.head_dim, op.weights, op.bias)
        source = out
    for offset in range(0, 4 * state.head_dim, 64):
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
    slot = simd.int64_at(state.slots)[row]
    block, token = state.cache + slot // BLOCK_TOKENS * state.block_bytes, slot % BLOCK_TOKENS
    wide = state.cache_format == FP32
    high = simd.splat(_LARGEST_FP32 if wide else _LARGEST_FP16)
    low, size = simd.splat(0.0) - high, vector_bytes(state.cache_format)
    halves = scratch + 4 * state.padded_head_dim
    for kv_head in range(state.num_kv_heads):
        keys = block + head_offset(state, op.layer, kv_head)
        rotate_head(state, op, row, state.num_heads + kv_head, MAX_REGIONS, 1.0, scratch)
        if wide:
            for dimension in range(state.head_dim):
                simd.float32_at(keys)[dimension * BLOCK_TOKENS + token] = simd.float32_at(scratch)[dimension]
        else:
            for lane in range(0, state.head_dim, LANES):
                simd.store_f16(
                    halves + 2 * lane, simd.minimum(high, simd.maximum(low, simd.load(scratch + 4 * lane)))
                )
            for dimension in range(state.head_dim):
                simd.uint16_at(keys)[dimension * BLOCK_TOKENS + token] = simd.uint16_at(halves)[dimension]

        head = state.num_heads + state.num_kv_heads + kv_head
        source = row_address(rows_at(op.source), row) + 4 * head * state.head_dim
        for lane in range(0, state.head_dim, LANES):
            # Store a finite value even for NaN: the block's next owner masks stale values by a weight of 0.
            value = simd.minimum(simd.maximum(simd.load(source + 4 * lane), low), high)
            at = keys + state.head_bytes // 2 + (lane + token) * size
            if wide:
                simd.store(at, value)
            else:
                simd.store_f16(at, value)


@helper
def ungroup_keys(state: Any, pairs: int, keys: int, table: int, out: int) -> None:
    """Rotate one block of Self-Extend's grouped keys to their true positions, as float32.

    table: [cos, sin][pairs][16 tokens]
    """
    dtype, size = state.cache_format, vector_bytes(state.cache_format)
    for pair in range(pairs):
        cos, sin = simd.load(table + 64 * pair), simd.load(table + 64 * (pairs + pair))
        first, second = load_as(dtype, keys + size * pair), load_as(dtype, keys + size * (pairs + pair))
        simd.store(out + 64 * pair, first * cos - second * sin)
        simd.store(out + 64 * (pairs + pair), second * cos + first * sin)
    for dimension in range(2 * pairs, state.head_dim):
        simd.store(out + 64 * dimension, load_as(dtype, keys + size * dimension))
