"""Quantizes one group of activations to int8, with or without the transform that `formats` describes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from slotwise_kernels.cpu import llvm, simd
from slotwise_kernels.cpu.formats import (
    ACTIVATION_LIMIT,
    ACTIVATION_SCALE,
    FLIPS,
    GROUP,
    INT4_STARTS,
    INT8_START,
    PLAIN_GROUP,
    PLAIN_GROUP_BYTES,
    PLAIN_SCALES,
    PLAIN_SUMS_16,
    PLAIN_SUMS_32,
)
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.llvm import FLOATS, LANES

_LEVEL = np.float32(GROUP**-0.5 / ACTIVATION_LIMIT)  # also makes the transform orthogonal


def _partners(builder: Any, vector: Any, distance: int) -> Any:
    return llvm.shuffle(builder, vector, [lane ^ distance for lane in range(LANES)])


def _transformed_quarter(quarter: int) -> Any:
    """Loads 16 of a group's values, flips them, and does the transform's stages that stay within them."""

    def emit(builder: Any, group: Any) -> Any:
        flips = ir.Constant(FLOATS, FLIPS[quarter * LANES : (quarter + 1) * LANES])
        vector = builder.fmul(llvm.load(builder, group, FLOATS, 4 * LANES * quarter), flips)
        for distance in (1, 2, 4, 8):
            signs = ir.Constant(FLOATS, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            vector = llvm.multiply_add(builder, vector, signs, _partners(builder, vector, distance))
        return vector

    return simd.operation(simd.floats, types.int64)(emit)


_first, _second, _third, _fourth = map(_transformed_quarter, range(GROUP // LANES))
_pair_sums = simd.operation(simd.floats, simd.floats)(lambda b, x: b.fadd(x, _partners(b, x, 1)))


@inline
def _magnitudes(vector: Any) -> Any:
    """The magnitudes that the scale must cover, as integer bits, so that a NaN is largest and propagates."""
    unsigned = simd.splat_int(0x7FFFFFFF)
    return simd.maximum_ints(simd.as_ints(vector) & unsigned, simd.as_ints(_pair_sums(vector)) & unsigned)


@inline
def _store_levels(out: int, vector: Any, inverse: Any) -> Any:
    rounder = simd.splat(simd.ROUNDER)
    levels = simd.as_ints(simd.fma(vector, inverse, rounder)) - simd.as_ints(rounder)
    simd.store_int8(out, levels)
    return levels


@helper
def quantize_group(values: int, out: int) -> None:
    a, b, c, d = _first(values), _second(values), _third(values), _fourth(values)
    a, b, c, d = a + b, a - b, c + d, c - d
    a, b, c, d = a + c, b + d, a - c, b - d
    largest = simd.maximum_ints(
        simd.maximum_ints(_magnitudes(a), _magnitudes(b)), simd.maximum_ints(_magnitudes(c), _magnitudes(d))
    )
    peak = simd.maximum(simd.splat(1e-30), simd.as_floats(simd.splat_int(simd.lane_max_ints(largest))))
    inverse = simd.splat(ACTIVATION_LIMIT) / peak
    low = simd.lane_sum_ints(_store_levels(out, a, inverse) + _store_levels(out + LANES, b, inverse))
    high = simd.lane_sum_ints(
        _store_levels(out + 2 * LANES, c, inverse) + _store_levels(out + 3 * LANES, d, inverse)
    )
    simd.float32_at(out + ACTIVATION_SCALE)[0] = simd.first_lane(peak) * _LEVEL
    simd.int32_at(out + INT8_START)[0] = -128 * (low + high)
    simd.int32_at(out + INT4_STARTS)[0] = -8 * low
    simd.int32_at(out + INT4_STARTS)[1] = -8 * high


@helper
def quantize_plain_group(values: int, out: int) -> None:
    unsigned = simd.splat_int(0x7FFFFFFF)
    for half in range(GROUP // PLAIN_GROUP):
        at, levels = values + 4 * PLAIN_GROUP * half, out + PLAIN_GROUP * half
        first, second = simd.load(at), simd.load(at + 4 * LANES)
        largest = simd.maximum_ints(simd.as_ints(first) & unsigned, simd.as_ints(second) & unsigned)
        peak = simd.maximum(simd.splat(1e-30), simd.as_floats(simd.splat_int(simd.lane_max_ints(largest))))
        inverse, scale = simd.splat(127.0) / peak, simd.first_lane(peak / simd.splat(127.0))
        low = simd.lane_sum_ints(_store_levels(levels, first, inverse))
        high = simd.lane_sum_ints(_store_levels(levels + LANES, second, inverse))
        simd.float32_at(out + PLAIN_SCALES)[half] = scale
        simd.float32_at(out + PLAIN_SUMS_32)[half] = scale * (low + high)
        simd.float32_at(out + PLAIN_SUMS_16)[2 * half] = scale * low
        simd.float32_at(out + PLAIN_SUMS_16)[2 * half + 1] = scale * high


@inline
def quantize_as(group_bytes: int, values: int, out: int) -> None:
    if group_bytes == PLAIN_GROUP_BYTES:
        quantize_plain_group(values, out)
    else:
        quantize_group(values, out)
