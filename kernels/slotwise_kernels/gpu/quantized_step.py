"""One step of a product with the matrices of `quantized.py`, for the loop in `matmul.py`.

`weight` points at each output's row, [outputs, 1]. `x` points at each row of inputs, [1, rows].
"""

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels.gpu import quantized
from slotwise_kernels.gpu.language import (
    await_inputs,
    ceil_div,
    dot,
    early_launch,
    fp8_as_bytes,
    from_fp8,
    kernel,
    to_fp8,
)

_STEP, _HALF = tl.constexpr(quantized.STEP), tl.constexpr(quantized.STEP // 2)
_ROUNDED_STEPS = 8  # of one row, for each program


@kernel()
def _levels(codes: tl.tensor, BITS: tl.constexpr, FLOATING: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """As float32. Moving bits into a float's places is several times faster than a conversion."""
    if not FLOATING:
        levels = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    elif BITS == 8:
        levels = from_fp8(codes)
    else:
        wide = codes.to(tl.uint16)
        levels = ((wide & 7) << 9 | (wide & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    return levels


@kernel()
def add_decoded(
    total: tl.tensor, weight: tl.tensor, x: tl.tensor, scales: tl.tensor, zeros: tl.tensor, mins: tl.tensor,
    order: tl.tensor, factors: tl.tensor, step: tl.tensor, num_outputs: tl.tensor, num_inputs: tl.tensor,
    in_matrix: tl.tensor, real: tl.tensor,
    BITS: tl.constexpr, FLOATING: tl.constexpr, ZERO: tl.constexpr, GROUP: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Decode the weights in registers, and multiply in x's type.

    Every level is exact in bfloat16. So where a step has one scale, it is applied to the float32 sum.
    """
    outputs: tl.constexpr = total.shape[0]
    scales_sum: tl.constexpr = GROUP == _STEP and mins is None
    size: tl.constexpr = GROUP if GROUP < _HALF else _HALF
    lanes, inside = tl.arange(0, _HALF), in_matrix[:, None]
    weight += step * (_STEP * BITS // 8)
    if BITS < 8:
        nibbles = tl.load(weight + lanes[None, :], inside, 0)
    if BITS > 4 and BITS < 8:
        run: tl.constexpr = _STEP * (BITS - 4) // 8
        high = tl.load(weight + _HALF + (lanes % run)[None, :], inside, 0)
    sums = tl.full(total.shape, 0.0, tl.float32) if scales_sum else total
    for half in tl.static_range(2):
        if BITS == 8:
            codes = tl.load(weight + half * _HALF + lanes[None, :], inside, 0)
        else:
            codes = nibbles >> 4 * half & 15
            if BITS > 4:
                shifts = ((lanes + half * _HALF) // run * (BITS - 4)).to(tl.uint8)
                codes |= (high >> shifts[None, :] & (1 << BITS - 4) - 1) << 4
        first = step * _STEP + half * _HALF
        at = factors + (first // GROUP + tl.arange(0, _HALF // size))[None, :] * num_outputs
        levels = tl.reshape(_levels(codes, BITS, FLOATING, ZERO), [outputs, _HALF // size, size])
        if zeros is not None:
            levels -= tl.load(zeros + at, inside, 0).to(tl.float32)[:, :, None]
        if not scales_sum:
            levels *= tl.load(scales + at, inside, 0.0).to(tl.float32)[:, :, None]
        if mins is not None:
            levels += tl.load(mins + at, inside, 0.0).to(tl.float32)[:, :, None]

        columns, x_mask = first + lanes, real[None, :]
        if RAGGED:
            x_mask &= (columns < num_inputs)[:, None]
        if order is not None:
            columns = tl.load(order + columns, columns < num_inputs, 0)
        sums = dot(tl.reshape(levels, [outputs, _HALF]), tl.load(x + columns[:, None], x_mask, 0.0), sums)
    if scales_sum:
        sums = total + sums * tl.load(scales + factors + step * num_outputs, inside, 0.0).to(tl.float32)
    return sums


@kernel()
def multiply_8_bits(
    weight: tl.tensor, x: tl.tensor, step: tl.tensor, in_matrix: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """In int8 or FP8. Each step has a sum of its own, since Hopper adds FP8 products with few bits."""
    inputs = step * _STEP + tl.arange(0, _STEP)
    a = tl.load(weight + inputs[None, :], in_matrix[:, None], 0.0)
    return tl.dot(a, tl.load(x + inputs[:, None], real[None, :], 0.0)).to(tl.float32)


@kernel()
def _round_inputs_kernel(
    levels: tl.tensor, scales: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    INPUTS: tl.constexpr, STEPS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, steps = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    columns = steps * _STEP + tl.arange(0, _STEP)[None, :]
    values = tl.load(x + row * x_stride + columns, columns < INPUTS, 0.0).to(tl.float32)
    peaks = tl.maximum(tl.max(tl.abs(values), 1), 1e-30)[:, None]
    if levels.dtype.element_ty == tl.uint8:
        scale = peaks / 448
        rounded = to_fp8(tl.div_rn(values, scale))
    else:
        scale = peaks / 127
        rounded = (tl.div_rn(values, scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)  # to nearest
    tl.store(levels + row * (STEPS * _STEP) + columns, rounded, steps < STEPS)
    # The sum is NaN if any input is, which the levels cannot show.
    tl.store(scales + row * STEPS + steps, scale + 0 * tl.sum(values, 1)[:, None], steps < STEPS)


def round_inputs(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`round_to_8_bits`, padded to whole steps. A row has its own scales, whatever the batch."""
    (rows, inputs), steps = x.shape, ceil_div(x.shape[1], quantized.STEP)
    levels, scales = (
        x.new_empty(rows, steps * quantized.STEP, dtype=dtype),
        x.new_empty(rows, steps, dtype=torch.float32),
    )
    _round_inputs_kernel[rows, ceil_div(steps, _ROUNDED_STEPS)](
        fp8_as_bytes(levels), scales, x, x.stride(0), inputs, steps, _ROUNDED_STEPS, launch_pdl=early_launch()
    )
    return levels, scales
