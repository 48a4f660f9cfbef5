"""Weights on the device, and the products that cuBLAS does not offer.

Those are: int8 weights, a float32 result from bfloat16, a row's result that does not depend on the
number of rows, and a product for each expert in one launch.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.gpu.language import absent, ceil_div, dot, kernel
from slotwise_kernels.spec import WeightFormat
from slotwise_kernels.torch_ops import Matrix

INT8_GROUP = 128  # inputs that share a scale: one step of the kernel's loop
_PACK_VALUES = 2**24  # at a time, so that the float32 copies stay small


class _Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int


_FEW_ROWS = _Tile(16, 32, INT8_GROUP, 4)  # narrow, so that even one row occupies every multiprocessor
_MANY_ROWS = _Tile(64, 64, INT8_GROUP, 3)
_FLOAT32 = _Tile(16, 64, 32, 2)


class Assignment(NamedTuple):
    """Which (token, rank) pairs each expert takes; a pair is token * active + rank."""

    pairs: Tensor  # int32 [experts, tokens]
    counts: Tensor  # int32 [experts]
    total_pairs: int


def activation_type(weight_format: WeightFormat) -> torch.dtype:
    return torch.float32 if weight_format == "fp32" else torch.bfloat16


def pack(weight: Tensor, bias: Tensor | None, weight_format: WeightFormat, device: torch.device) -> Matrix:
    """An int8 matrix has float32 scales [groups of inputs, outputs]."""
    dtype = activation_type(weight_format)
    bias = None if bias is None else bias.to(device, dtype, copy=True)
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
    rows = functional.embedding(token_ids, matrix.weight)
    if matrix.scales is None:
        return rows
    scales = matrix.scales.T[token_ids, :, None].expand(-1, -1, INT8_GROUP).flatten(1)
    return (rows * scales[:, : rows.shape[1]]).bfloat16().contiguous()


@kernel("num_rows", "num_outputs", "biased", "assigned", "pairs_per_row")
def _product_kernel(
    result: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    x_stride: tl.tensor,
    biased: tl.tensor,
    assigned: tl.tensor,
    pairs_per_row: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    expert = tl.program_id(2).to(tl.int64)
    count = tl.load(counts + expert, assigned != 0, num_rows)
    if tl.program_id(0) * ROWS >= count:
        return
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = places < count
    rows = tl.load(pairs + expert * num_rows + places, places < assigned * count, places)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    in_matrix = outputs < num_outputs
    x += (rows // pairs_per_row).to(tl.int64) * x_stride
    weight += (expert * num_outputs + outputs) * num_inputs
    steps = (num_inputs + INPUTS - 1) // INPUTS

    total = tl.full([ROWS, OUTPUTS], 0.0, tl.float32)
    for step in tl.range(steps, num_stages=STAGES):  # stages given here also prefetch the scales
        inputs = step * INPUTS + tl.arange(0, INPUTS)
        a = tl.load(x[:, None] + inputs[None, :], real[:, None] & (inputs[None, :] < num_inputs), 0.0)
        b = tl.load(
            weight[None, :] + inputs[:, None], in_matrix[None, :] & (inputs[:, None] < num_inputs), 0.0
        )
        if b.dtype == tl.int8:
            # Every level is exact in bfloat16, so the scale is applied to the float32 sum.
            scale = tl.load(scales + (expert * steps + step) * num_outputs + outputs, in_matrix, 0.0)
            zeros = tl.full([ROWS, OUTPUTS], 0.0, tl.float32)
            total += dot(a, b.to(tl.float32).to(a.dtype), zeros) * scale[None, :]
        else:
            total = dot(a, b, total)
    offset = tl.load(bias + expert * num_outputs + outputs, outputs < biased * num_outputs, 0.0)
    at = rows.to(tl.int64)[:, None] * num_outputs + outputs[None, :]
    tl.store(result + at, total + offset.to(tl.float32)[None, :], real[:, None] & in_matrix[None, :])


def product(
    x: Tensor, matrix: Matrix, dtype: torch.dtype, deterministic: bool, assignment: Assignment | None = None
) -> Tensor:
    """x [rows, inputs] times the matrix, plus its bias, as `dtype`.

    With an assignment the matrix is a stack of experts, the result has a row for each pair, and x has
    one for each pair or for each token.
    """
    assert matrix.weight.is_contiguous() and x.stride(1) == 1
    outputs, inputs = matrix.weight.shape[-2:]
    nothing = absent(torch.int32, x.device)
    pairs, counts, result_rows = assignment or (nothing, nothing, len(x))
    experts, most_rows = pairs.shape if assignment else (1, len(x))
    tile = _FEW_ROWS if result_rows <= _FEW_ROWS.rows * experts and not deterministic else _MANY_ROWS
    if x.dtype == torch.float32:
        tile = _FLOAT32
    result = x.new_empty(result_rows, outputs, dtype=dtype)
    # Rows vary fastest, so that programs which share weights run together and find them in L2.
    _product_kernel[ceil_div(most_rows, tile.rows), ceil_div(outputs, tile.outputs), experts](
        result,
        x,
        matrix.weight,
        absent(torch.float32, x.device) if matrix.scales is None else matrix.scales,
        absent(x.dtype, x.device) if matrix.bias is None else matrix.bias,
        pairs,
        counts,
        most_rows,
        outputs,
        inputs,
        x.stride(0),
        biased=int(matrix.bias is not None),
        assigned=int(assignment is not None),
        pairs_per_row=result_rows // len(x),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        STAGES=tile.stages,
    )
    return result
