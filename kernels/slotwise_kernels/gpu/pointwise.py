"""Norms and activations: one pass over each row, in float32."""

from typing import get_args

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels.gpu.language import absent, await_inputs, ceil_div, early_launch, kernel, sigmoid
from slotwise_kernels.layers.ops import Norm
from slotwise_kernels.layers.spec import Activation, ClampedSwiglu

# A row stays in registers: widest row -> (rows in a program, warps).
_NORM_TILES = {256: (16, 4), 1024: (4, 4), 4096: (1, 8), 8192: (1, 16)}
MAX_HIDDEN_SIZE = max(_NORM_TILES)

_ACTIVATIONS = get_args(Activation)
_SIGMOID = tl.constexpr(_ACTIVATIONS.index("sigmoid"))
_GELU = tl.constexpr(_ACTIVATIONS.index("gelu"))
_GELU_TANH = tl.constexpr(_ACTIVATIONS.index("gelu_tanh"))


@kernel("num_rows", "adds", "centered", "biased")
def _norm_kernel(
    result: tl.tensor,
    total: tl.tensor,
    residual: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    adds: tl.tensor,
    centered: tl.tensor,
    biased: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    in_row = columns < width
    inside, at = (rows < num_rows) & in_row, rows * width + columns
    added = inside & (columns < adds * width)
    gain = tl.load(weight + columns, in_row, 0.0)
    offset = tl.load(bias + columns, columns < biased * width, 0.0)
    await_inputs()
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    x += tl.load(branch + at, added, 0.0).to(tl.float32)
    if scale is not None:
        x *= tl.load(scale)
    rounded = x.to(total.dtype.element_ty)
    tl.store(total + at, rounded, added)
    x = rounded.to(tl.float32)
    if centered != 0:
        x = tl.where(in_row, x - tl.sum(x, 1)[:, None] / width, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps)
    tl.store(result + at, x * gain + offset, inside)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    return _normalize(x, None, norm, None)[1]


def add_normalize(
    residual: Tensor, branch: Tensor, norm: Norm, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _normalize(residual, branch, norm, scale)


def _normalize(x: Tensor, branch: Tensor | None, norm: Norm, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    width = x.shape[-1]
    num_rows = x.numel() // width
    padded_width = next(size for size in _NORM_TILES if size >= width)
    rows, warps = _NORM_TILES[padded_width]
    result = torch.empty_like(x)
    total = x if branch is None else torch.empty_like(x)
    _norm_kernel[(ceil_div(num_rows, rows),)](
        result,
        total,
        x,
        x if branch is None else branch.contiguous(),
        norm.weight,
        absent(torch.float32, x.device) if norm.bias is None else norm.bias,
        scale,
        num_rows,
        width,
        norm.eps,
        adds=int(branch is not None),
        centered=int(norm.centered),
        biased=int(norm.bias is not None),
        ROWS=rows,
        WIDTH=padded_width,
        num_warps=warps,
        launch_pdl=early_launch(),
    )
    return total, result


@kernel()
def _passed_share(x: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """act(x) / x for GELU, and otherwise the sigmoid of x, which is that for SiLU."""
    if activation == _GELU:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        logit = tl.where(activation == _GELU_TANH, 1.5957691216057308 * (x + 0.044715 * x * x * x), x)
        share = sigmoid(logit)
    return share


@kernel("num_rows", "activation", "gated")
def _activation_kernel(
    result: tl.tensor,
    inputs: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    input_stride: tl.tensor,
    activation: tl.tensor,
    gated: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """ALPHA and LIMIT are those of a `ClampedSwiglu`, or 0."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < width)
    gates = inputs + rows * input_stride + columns
    await_inputs()
    x = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + width, inside & (columns < gated * width), 1.0).to(tl.float32)
    if LIMIT != 0:
        x, up = tl.minimum(x, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
        share = sigmoid(ALPHA * x)
    else:
        share = _passed_share(x, activation)
    tl.store(result + rows * width + columns, x * share * up, inside)


def activate(x: Tensor, activation: Activation | ClampedSwiglu, gated: bool) -> Tensor:
    assert activation != "sigmoid"
    swiglu = activation if isinstance(activation, ClampedSwiglu) else ClampedSwiglu(0.0, 0.0)
    num_rows, width = len(x), x.shape[1] // 2 if gated else x.shape[1]
    result = x.new_empty(num_rows, width)
    rows, columns = 4, 256
    _activation_kernel[ceil_div(num_rows, rows), ceil_div(width, columns)](
        result,
        x,
        num_rows,
        width,
        x.stride(0),
        0 if swiglu.limit else _ACTIVATIONS.index(activation),
        int(gated),
        rows,
        columns,
        float(swiglu.alpha),
        float(swiglu.limit),
        launch_pdl=early_launch(),
    )
    return result


@kernel("num_rows", "activation")
def _gate_kernel(
    result: tl.tensor,
    gates: tl.tensor,
    values: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    gate_stride: tl.tensor,
    value_stride: tl.tensor,
    activation: tl.tensor,
    GATE_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """GATE_STEP is 0 where one gate serves a whole row, and otherwise 1."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < width)
    await_inputs()
    x = tl.load(gates + rows * gate_stride + columns * GATE_STEP, inside, 0.0).to(tl.float32)
    gated = tl.load(values + rows * value_stride + columns, inside, 0.0).to(tl.float32)
    if activation != _SIGMOID:
        gated *= x
    tl.store(result + rows * width + columns, gated * _passed_share(x, activation), inside)


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    (num_rows, width), rows, columns = values.shape, 4, 256
    result = values.new_empty(num_rows, width)
    _gate_kernel[ceil_div(num_rows, rows), ceil_div(width, columns)](
        result,
        gates,
        values,
        num_rows,
        width,
        gates.stride(0),
        values.stride(0),
        _ACTIVATIONS.index(activation),
        int(gates.shape[1] > 1),
        rows,
        columns,
        launch_pdl=early_launch(),
    )
    return result
