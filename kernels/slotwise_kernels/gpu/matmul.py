"""Weights on the device, and the products that cuBLAS does not offer or does more slowly.

Those are: quantized weights, a float32 result with a bias, a row's result that does not depend on the number
of rows, a product for each expert in one launch, and on some GPUs a product with few rows.
"""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.gpu import quantized, quantized_step
from slotwise_kernels.gpu.language import (
    absent,
    await_inputs,
    ceil_div,
    dot,
    early_launch,
    kernel,
    next_power_of_2,
    prefetch,
)
from slotwise_kernels.gpu.tiles import ROW_CLASSES, Tiles
from slotwise_kernels.layers.ops import Matrix
from slotwise_kernels.layers.quantized import Quantized, Stored
from slotwise_kernels.layers.spec import WeightFormat

INT8_GROUP = 128  # inputs that share a scale: one step of the kernel's loop
_PACK_VALUES = 2**24  # at a time, so that the float32 copies stay small
_MOST_PROGRAMS, _LEAST_SPLIT_INPUTS, _MOST_SPLITS = 4096, 512, tl.constexpr(8)
_PREFETCHED_LINES = tl.constexpr(8)  # of 128 bytes, from each row of a tile's weights


class Assignment(NamedTuple):
    """Which (token, rank) pairs each expert takes; a pair is token * active + rank."""

    pairs: Tensor  # int32 [experts, tokens]
    counts: Tensor  # int32 [experts]
    total_pairs: int


def activation_type(weight_format: WeightFormat) -> torch.dtype:
    return torch.float32 if weight_format == "fp32" else torch.bfloat16


def pack(weight: Stored, bias: Tensor | None, weight_format: WeightFormat, device: torch.device) -> Matrix:
    """An int8 matrix has float32 scales [groups of inputs, outputs]."""
    dtype = activation_type(weight_format)
    bias = None if bias is None else bias.to(device, dtype, copy=True)
    if isinstance(weight, Quantized):
        return quantized.pack(weight, bias, device)
    if weight_format in ("int4", "fp8"):
        return quantized.pack(quantized.quantize(weight, weight_format, device), bias, device)
    if weight_format != "int8":
        return Matrix(weight.to(device, dtype, copy=True).contiguous(), bias)
    outputs, inputs = weight.shape
    levels = torch.empty(outputs, inputs, dtype=torch.int8, device=device)
    scales = torch.empty(ceil_div(inputs, INT8_GROUP), outputs, dtype=torch.float32, device=device)
    stride = ceil_div(_PACK_VALUES, inputs)
    for first in range(0, outputs, stride):
        rows = slice(first, first + stride)
        groups = functional.pad(weight[rows].to(device).float(), (0, -inputs % INT8_GROUP))
        groups = groups.unflatten(1, (-1, INT8_GROUP))
        scale = groups.abs().amax(-1).clamp_(min=1e-30) / 127
        levels[rows] = (groups / scale[..., None]).round_().flatten(1)[:, :inputs]
        scales[:, rows] = scale.T
    return Matrix(levels, bias, scales)


def embed(token_ids: Tensor, matrix: Matrix) -> Tensor:
    if matrix.coding:
        return quantized.values(matrix.rows(token_ids)).bfloat16().contiguous()
    rows = functional.embedding(token_ids, matrix.weight)
    if matrix.scales is None:
        return rows
    scales = matrix.scales.T[token_ids, :, None].expand(-1, -1, INT8_GROUP).flatten(1)
    return (rows * scales[:, : rows.shape[1]]).bfloat16().contiguous()


def widen(matrix: Matrix) -> Matrix:
    """The float32 values that a packed matrix, or a stack of them, stands for."""
    weight = quantized.values(matrix) if matrix.coding else matrix.weight.float()
    if matrix.scales is not None and not matrix.coding:
        weight *= matrix.scales.mT.repeat_interleave(INT8_GROUP, -1)[..., : weight.shape[-1]]
    return Matrix(weight, None if matrix.bias is None else matrix.bias.float(), input_type=matrix.input_type)


@kernel()
def _join_splits(
    total: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, real: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Hand in one split's sum. The last to arrive is told so, and gets the sum of all in a fixed order."""
    outputs: tl.constexpr = total.shape[0]
    rows: tl.constexpr = total.shape[1]
    partials += tl.program_id(0) * splits * (outputs * rows)
    partials += tl.arange(0, rows)[None, :] * outputs + tl.arange(0, outputs)[:, None]
    tl.store(partials + tl.program_id(1) * (outputs * rows), total, real[None, :])
    tl.debug_barrier()
    last = tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == splits - 1
    if last:
        tl.store(arrivals + tl.program_id(0), 0)  # for the next product
        total = tl.full([outputs, rows], 0.0, tl.float32)
        for split in tl.static_range(_MOST_SPLITS):
            stored = tl.where(real, split, splits)[None, :] < splits
            total += tl.load(partials + split * (outputs * rows), stored, 0.0, cache_modifier=".cg")
    return total, last


@kernel()
def _add_steps(
    total: tl.tensor, weight: tl.tensor, x: tl.tensor, scales: tl.tensor, first_step: tl.tensor,
    end_step: tl.tensor, num_outputs: tl.tensor, num_inputs: tl.tensor, in_matrix: tl.tensor, real: tl.tensor,
    RAGGED: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For floats, and for `--weights int8`."""
    inputs: tl.constexpr = weight.shape[1]
    for step in tl.range(first_step, end_step, num_stages=STAGES):  # these stages also cover the scales
        weight_mask, x_mask = in_matrix[:, None], real[None, :]
        if RAGGED:
            inside = tl.arange(0, inputs) < num_inputs - step * inputs
            weight_mask, x_mask = weight_mask & inside[None, :], x_mask & inside[:, None]
        a = tl.load(weight + step * inputs, weight_mask, 0.0)
        b = tl.load(x + step * inputs, x_mask, 0.0)
        if a.dtype == tl.int8:
            # Every level is exact in bfloat16, so the scale is applied to the float32 sum.
            scale = tl.load(scales + step * num_outputs, in_matrix, 0.0)
            total += dot(a, b, tl.full(total.shape, 0.0, tl.float32)) * scale[:, None]
        else:
            total = dot(a, b, total)
    return total


@kernel("num_rows", "row_tiles", "splits", "biased", "pairs_per_row")
def _product_kernel(
    result: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    zeros: tl.tensor,
    mins: tl.tensor,
    order: tl.tensor,
    x_scales: tl.tensor,
    num_rows: tl.tensor,
    row_tiles: tl.tensor,
    splits: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    x_stride: tl.tensor,
    biased: tl.tensor,
    pairs_per_row: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    MAY_SPLIT: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """One tile of the result, computed transposed: weights @ x.T.

    Hopper's matrix instruction needs 64 rows in its first operand, and takes only that one from registers.
    The weights have those rows even for one token, and quantized weights are converted in registers.
    BITS and the three after it are a `Coding`'s, or 0.
    """
    output_tiles = tl.cdiv(num_outputs, OUTPUTS)
    if EXPERTS:
        await_inputs()
        # The experts' tiles are numbered end to end, so that the grid has few idle programs. Outputs vary
        # fastest: an expert's few tiles then run together, and find its weights in L2.
        row_tile, output_tile = tl.program_id(0) // output_tiles, tl.program_id(0) % output_tiles
        experts = tl.arange(0, EXPERT_LANES)
        sizes = tl.load(counts + experts, experts < EXPERTS, 0)
        tiles = (sizes + ROWS - 1) // ROWS
        passed = tl.cumsum(tiles, 0) <= row_tile
        expert = tl.sum(passed.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        places = (row_tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        real = places < tl.load(counts + expert)
        rows = tl.load(pairs + expert * num_rows + places, real, 0)
        first_output = expert.to(tl.int64) * num_outputs
    else:
        # Rows vary fastest, so that programs which share weights run together and find them in L2.
        row_tile, output_tile = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        real = rows < num_rows
        first_output = tl.full([], 0, tl.int64)
    outputs = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    in_matrix = outputs < num_outputs
    inputs, steps = tl.arange(0, INPUTS), tl.cdiv(num_inputs, INPUTS)
    first_step, end_step = tl.program_id(1) * steps // splits, (tl.program_id(1) + 1) * steps // splits
    row_length = steps * (INPUTS * BITS // 8) if BITS else num_inputs
    if not EXPERTS:
        if MAY_SPLIT:
            # The memory would idle during the small kernel before this one.
            line: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
            step_length: tl.constexpr = INPUTS * BITS // 8 if BITS else INPUTS
            ahead = tl.minimum(
                first_step * step_length + tl.arange(0, _PREFETCHED_LINES) * line, row_length - 1
            )
            starts = tl.minimum(outputs, num_outputs - 1).to(tl.int64) * row_length
            prefetch(weight + starts[:, None] + ahead[None, :])
        await_inputs()
    x_rows = (rows // pairs_per_row).to(tl.int64)[None, :]
    x += x_rows * x_stride
    weight += (first_output + outputs)[:, None] * row_length

    total = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
    if BITS:
        factors = (first_output * steps * (INPUTS // GROUP) + outputs)[:, None]
        if order is not None:
            order += first_output // num_outputs * num_inputs
        for step in tl.range(first_step, end_step, num_stages=STAGES):
            if x_scales is not None:
                scale = tl.load(scales + factors + step * num_outputs, in_matrix[:, None], 0.0).to(tl.float32)
                scale *= tl.load(x_scales + x_rows * steps + step, real[None, :], 0.0)
                total += quantized_step.multiply_8_bits(weight, x, step, in_matrix, real) * scale
            else:
                total = quantized_step.add_decoded(
                    total, weight, x, scales, zeros, mins, order, factors, step, num_outputs, num_inputs,
                    in_matrix, real, BITS, FLOATING, ZERO, GROUP, RAGGED,
                )  # fmt: skip
    else:
        scales += first_output * steps + outputs
        total = _add_steps(
            total, weight + inputs[None, :], x + inputs[:, None], scales, first_step, end_step, num_outputs,
            num_inputs, in_matrix, real, RAGGED, STAGES,
        )  # fmt: skip
    if MAY_SPLIT:  # noqa: SIM102 (resolved while compiling)
        if splits > 1:
            total, last = _join_splits(total, partials, arrivals, real, splits)
            real = rows < tl.where(last, num_rows, 0)
    offset = tl.load(bias + first_output + outputs, outputs < biased * num_outputs, 0.0)
    at = rows.to(tl.int64)[None, :] * num_outputs + outputs[:, None]
    tl.store(result + at, total + offset.to(tl.float32)[:, None], real[None, :] & in_matrix[:, None])


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """For each tile, how many of its splits have ended; 0 between products, which must share one stream."""
    return torch.zeros(_MOST_PROGRAMS, dtype=torch.int32, device=device)


def product(
    x: Tensor, matrix: Matrix, dtype: torch.dtype, tiles: Tiles, assignment: Assignment | None = None
) -> Tensor:
    """x [rows, inputs] times the matrix, plus its bias, as `dtype`.

    With an assignment the matrix is a stack of experts, the result has a row for each pair, and x has
    one for each pair or for each token.
    """
    assert matrix.weight.is_contiguous() and x.stride(1) == 1
    outputs, inputs, coding = matrix.weight.shape[-2], x.shape[1], matrix.coding
    bias, order, x_scales = (
        absent(x.dtype, x.device) if matrix.bias is None else matrix.bias,
        matrix.order,
        None,
    )
    if order is not None and not assignment:  # only experts, which each have an order, gather in the kernel
        x, order = x.index_select(1, order), None
    if matrix.input_type:
        x, x_scales = quantized_step.round_inputs(x, matrix.input_type)
    nothing = absent(torch.int32, x.device)
    pairs, counts, result_rows = assignment or (nothing, nothing, len(x))
    experts, most_rows = pairs.shape if assignment else (0, len(x))
    tile = tiles.product(matrix.weight.dtype, result_rows, experts)
    assert matrix.scales is None or tile.inputs == INT8_GROUP
    if coding and not matrix.input_type and tile.rows > ROW_CLASSES["few"]:
        tile = tile._replace(stages=max(tile.stages - 1, 2))  # its factors need shared memory too
    # Each expert in use may end with a tile that holds a single row.
    used = min(max(experts, 1), result_rows)
    row_tiles = used + (result_rows - used) // tile.rows
    programs = row_tiles * ceil_div(outputs, tile.outputs)
    # A matrix with few outputs is also cut along its inputs, or it would leave multiprocessors idle.
    wanted = 0 if assignment else min(tile.programs, _MOST_PROGRAMS)
    splits = max(min(wanted // programs, inputs // _LEAST_SPLIT_INPUTS, _MOST_SPLITS.value), 1)
    partials = absent(torch.float32, x.device)
    if splits > 1:
        partials = partials.new_empty(programs, splits, tile.rows, tile.outputs)
    result = x.new_empty(result_rows, outputs, dtype=dtype)
    _product_kernel[programs, splits](
        result,
        x,
        matrix.weight,
        absent(torch.float32, x.device) if matrix.scales is None else matrix.scales,
        bias,
        pairs,
        counts,
        partials,
        _arrivals(x.device),
        matrix.zeros,
        matrix.mins,
        order,
        x_scales,
        most_rows,
        row_tiles,
        splits,
        outputs,
        inputs,
        x.stride(0),
        biased=int(matrix.bias is not None),
        pairs_per_row=result_rows // len(x),
        EXPERTS=experts,
        EXPERT_LANES=next_power_of_2(experts),
        MAY_SPLIT=wanted > 0,
        RAGGED=inputs % tile.inputs != 0,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        STAGES=tile.stages,
        BITS=coding.bits if coding else 0,
        FLOATING=coding.floating if coding else False,
        ZERO=coding.zero if coding else 0,
        GROUP=coding.group if coding else 0,
        num_warps=tile.warps,
        launch_pdl=early_launch(),
    )
    return result


def product_by_head(x: Tensor, stack: Matrix, tiles: Tiles) -> Tensor:
    """x [tokens, heads, inputs] times each head's own matrix, as a mixture in which a head is an expert."""
    tokens, heads, _ = x.shape
    assignment = _heads_assignment(tokens, heads, x.device)
    return product(x.flatten(0, 1), stack, x.dtype, tiles, assignment).view(tokens, heads, -1)


@functools.cache
def _heads_assignment(tokens: int, heads: int, device: torch.device) -> Assignment:
    """Kept for good, since graphs hold its address. Steps come in few sizes."""
    pairs = torch.arange(tokens * heads, dtype=torch.int32, device=device).view(tokens, heads)
    return Assignment(pairs.T.contiguous(), pairs.new_full((heads,), tokens), tokens * heads)
