"""Attention's factors as 16-bit integers, which x86 multiplies in pairs, at up to twice the rate of floats.

One head's keys in a block are a float32 scale for each token, then levels [dimension / 2][16 tokens][2].
Its values are such scales, then levels [dimension / 16][8 pairs of tokens][16][2]. A query, and a row of
softmax weights, is a run of levels with one float32 scale before it. Addresses here are those of the levels.

The scales keep every sum of products within about 2**30, so that it fits 32 bits for any input. Keys and
queries are scaled by their Euclidean length. Values are scaled by their largest magnitude, and weights by
their sum. Each token is rounded by itself and once, so neither a shift nor the batch changes it.
"""

import math
from typing import Any

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.simd import LANES

SCALES_BYTES = 4 * BLOCK_TOKENS
_LIMIT = 32700.0  # below 2**15 by more than the error in computing a scale
_LEAST_SIZE = 1e-12  # stands in for a size of 0, and keeps products of scales clear of subnormal floats


def part_bytes(padded_dim: int) -> int:
    return SCALES_BYTES + 2 * BLOCK_TOKENS * padded_dim


@inline
def _store_levels(out: int, vector: Any, inverse: Any) -> None:
    simd.store_int16(out, simd.as_ints(simd.fma(vector, inverse, simd.splat(simd.ROUNDER))))


@helper
def _round_in_place(vector: int, size: int, extent: float) -> float:
    """Replace floats by levels, such that `extent` becomes the limit. Returns the scale; a NaN stays one."""
    scale = simd.maximum(simd.splat(_LEAST_SIZE), simd.splat(extent)) / simd.splat(_LIMIT)
    inverse = simd.splat(1.0) / scale
    for first in range(0, size, LANES):
        _store_levels(vector + 2 * first, simd.load_part(vector, first, size), inverse)
    return float(simd.first_lane(scale))


@helper
def _round_by_length(vector: int, size: int) -> float:
    squares = simd.splat(0.0)
    for first in range(0, size, LANES):
        value = simd.load_part(vector, first, size)
        squares = simd.fma(value, value, squares)
    return _round_in_place(vector, size, math.sqrt(simd.lane_sum(squares)))


@inline
def round_query(query: int, size: int) -> None:
    simd.float32_at(query)[-1] = _round_by_length(query, size)


@inline
def choose_weights_scale(weights: int, total: float) -> None:
    """The weights already hold their values' scales, and add up to `total`."""
    simd.float32_at(weights)[-1] = max(total, 1e-30) / _LIMIT


@inline
def round_weights(weights: int, count: int) -> None:
    """Round `count` vectors in place, by the scale that was chosen for them."""
    inverse = simd.splat(1.0) / simd.splat(simd.float32_at(weights)[-1])
    for index in range(count):
        _store_levels(weights + 2 * LANES * index, simd.load(weights + 4 * LANES * index), inverse)


@helper
def write_keys(source: int, size: int, token: int, keys: int) -> None:
    """The source is overwritten."""
    simd.float32_at(keys - SCALES_BYTES)[token] = _round_by_length(source, size)
    for pair in range((size + 1) // 2):
        simd.int32_at(keys)[pair * BLOCK_TOKENS + token] = simd.int32_at(source)[pair]


@helper
def write_values(source: int, size: int, token: int, values: int) -> None:
    """The source must be finite, and is overwritten."""
    peaks = simd.splat(0.0)
    for first in range(0, size, LANES):
        value = simd.load_part(source, first, size)
        peaks = simd.maximum(simd.maximum(value, simd.splat(0.0) - value), peaks)
    simd.float32_at(values - SCALES_BYTES)[token] = _round_in_place(source, size, simd.lane_max(peaks))
    # One level at a time, since another thread may be writing the other token of the pair.
    for first in range(0, size, LANES):
        out = simd.uint16_at(values + 2 * (first * BLOCK_TOKENS + token // 2 * 2 * LANES + token % 2))
        for lane in range(LANES):
            out[2 * lane] = simd.uint16_at(source)[first + lane]


@helper
def read_keys(keys: int, size: int, out: int) -> None:
    """Decode one block to float32 [dimension][16 tokens]."""
    scales, half = simd.load(keys - SCALES_BYTES), simd.splat_int(16)
    for dimension in range(size):
        pairs = simd.load_ints(keys + dimension // 2 * 4 * BLOCK_TOKENS)
        levels = (pairs if dimension % 2 else pairs << half) >> half
        simd.store(out + 4 * BLOCK_TOKENS * dimension, simd.to_floats(levels) * scales)
