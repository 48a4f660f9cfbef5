"""Keys and values in int8, with a scale for each 32 dimensions of each token.

One head's keys in a block, or its values, are a run of groups. A group is 32 vectors of 16 levels, in the
order that `rotary` describes, and then a float16 scale for each token. Attention decodes a block to float16
before it reads it. Each token is rounded by itself and once, so neither a shift nor the batch changes it.
"""

from typing import Any

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.simd import LANES

_GROUP = 32
_SCALES = _GROUP * BLOCK_TOKENS
_GROUP_BYTES = _SCALES + 2 * BLOCK_TOKENS
_LARGEST = 65000.0  # so that any level times its scale fits a float16
_LEAST_SCALE = 2.0**-14  # the smallest that a float16 holds with full precision
_AHEAD_BYTES = 1024


def part_bytes(dimensions: int) -> int:
    return -(-dimensions // _GROUP) * _GROUP_BYTES


@inline
def _bounded(source: int, first: int, size: int) -> Any:
    """16 of `size` values, and zeros beyond those. NaN stays."""
    value = simd.load_part(source, first, size)
    return simd.minimum(simd.splat(_LARGEST), simd.maximum(simd.splat(-_LARGEST), value))


@helper
def _round_group(source: int, size: int, token: int, group: int) -> tuple[Any, Any]:
    """Store the scale of up to 32 values, and return their levels. The source is overwritten."""
    first, second = _bounded(source, 0, size), _bounded(source, LANES, size)
    unsigned = simd.splat_int(0x7FFFFFFF)
    largest = simd.maximum_ints(simd.as_ints(first) & unsigned, simd.as_ints(second) & unsigned)
    peak = simd.as_floats(simd.splat_int(simd.lane_max_ints(largest)))
    simd.store_f16(source, simd.maximum(simd.splat(_LEAST_SCALE), peak / simd.splat(127.0)))
    simd.uint16_at(group + _SCALES)[token] = simd.uint16_at(source)[0]
    inverse, rounder = simd.splat(1.0) / simd.load_f16(source), simd.splat(simd.ROUNDER)
    return simd.as_ints(simd.fma(first, inverse, rounder)), simd.as_ints(simd.fma(second, inverse, rounder))


@helper
def write_keys(source: int, size: int, token: int, keys: int) -> None:
    for first in range(0, size, _GROUP):
        at, group = source + 4 * first, keys + first // _GROUP * _GROUP_BYTES
        low, high = _round_group(at, size - first, token, group)
        simd.store_int8(at, low)
        simd.store_int8(at + LANES, high)
        for dimension in range(_GROUP):
            simd.uint8_at(group)[dimension * BLOCK_TOKENS + token] = simd.uint8_at(at)[dimension]


@helper
def write_values(source: int, size: int, token: int, values: int) -> None:
    for first in range(0, size, _GROUP):
        group = values + first // _GROUP * _GROUP_BYTES
        low, high = _round_group(source + 4 * first, size - first, token, group)
        simd.store_int8(group + token * LANES, low)
        simd.store_int8(group + (BLOCK_TOKENS + token) * LANES, high)


@helper
def read_keys(keys: int, size: int, out: int) -> None:
    for first in range(0, size, _GROUP):
        group = keys + first // _GROUP * _GROUP_BYTES
        scales = simd.load_f16(group + _SCALES)
        for index in range(min(_GROUP, size - first)):
            simd.prefetch(group + index * LANES + _AHEAD_BYTES)
            levels = simd.to_floats(simd.load_int8(group + index * LANES))
            simd.store_f16(out + 2 * LANES * (first + index), levels * scales)


@helper
def read_values(values: int, size: int, out: int) -> None:
    for first in range(0, size, LANES):
        group = values + first // _GROUP * _GROUP_BYTES
        scales, levels = simd.load_f16(group + _SCALES), group + first % _GROUP * BLOCK_TOKENS
        for token in range(BLOCK_TOKENS):
            value = simd.to_floats(simd.load_int8(levels + token * LANES)) * simd.spread_lane(scales, token)
            simd.store_f16(out + 2 * LANES * (first + token), value)
