"""Operations on one row at a time: embedding, residual sums, norms and quantizing."""

import math
from typing import Any

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.activations import quantize_as
from slotwise_kernels.cpu.float_tile import load_as, vector_bytes
from slotwise_kernels.cpu.formats import FP32, GROUP, PANEL, PUBLISHED
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.records import OUTPUTS, rows_at, tiles_at
from slotwise_kernels.cpu.simd import LANES
from slotwise_kernels.cpu.threads import call_kernel


@inline
def row_address(rows: Any, row: int) -> int:
    return int(rows.values + row * rows.stride_bytes)


@inline
def quantized_address(rows: Any, row: int) -> int:
    return int(rows.quantized + row * rows.groups * rows.group_bytes)


@helper
def quantize_row(rows: Any, row: int) -> None:
    if rows.quantized:
        values, out = row_address(rows, row), quantized_address(rows, row)
        for group in range(rows.groups):
            quantize_as(rows.group_bytes, values + 4 * GROUP * group, out + rows.group_bytes * group)


@inline
def _centered_lanes(source: int, lane: int, width: int, mean: Any) -> Any:
    inside = simd.first_lanes(width - lane)
    return simd.select(inside, simd.load(source + 4 * lane) - mean, simd.splat(0.0))


@helper
def normalize(state: Any, source: int, target: int, width: int, weights: int, bias: int, eps: float) -> None:
    """RMSNorm or LayerNorm. Writes whole vectors, zero beyond `width`."""
    mean = simd.splat(0.0)
    if state.centered:
        total = simd.splat(0.0)
        for lane in range(0, width, LANES):
            total = total + _centered_lanes(source, lane, width, mean)
        mean = simd.splat(simd.lane_sum(total) / width)
    squares = simd.splat(0.0)
    for lane in range(0, width, LANES):
        value = _centered_lanes(source, lane, width, mean)
        squares = simd.fma(value, value, squares)
    scale = simd.splat(1.0 / math.sqrt(simd.lane_sum(squares) / width + eps))
    for lane in range(0, width, LANES):
        value = _centered_lanes(source, lane, width, mean) * scale * simd.load(weights + 4 * lane)
        if bias:
            value = value + simd.load(bias + 4 * lane)
        simd.store(target + 4 * lane, value)


@helper
def normalize_groups(state: Any, op: Any, row: int) -> None:
    """target = norm(source), for each `op.size` columns by themselves."""
    source, target = row_address(rows_at(op.source), row), rows_at(op.target)
    for offset in range(0, 4 * target.width, 4 * op.size):
        out = row_address(target, row) + offset
        normalize(state, source + offset, out, op.size, op.weights, op.bias, op.eps)
    quantize_row(target, row)


@helper
def embed(state: Any, op: Any, row: int) -> None:
    hidden = rows_at(op.target)
    vectors = hidden.groups * GROUP // LANES
    token, dtype = simd.int64_at(state.token_ids)[row], op.format
    source = op.weights + token * vectors * vector_bytes(dtype)
    if dtype == PUBLISHED:
        source, dtype, panel = row_address(hidden, row), FP32, op.weights + token // PANEL * op.panel_bytes
        call_kernel(tiles_at(op.kernel).row, panel, token % PANEL, hidden.groups, source, 0)
    for vector in range(vectors):
        value = load_as(dtype, source + vector * vector_bytes(dtype))
        simd.store(row_address(hidden, row) + 64 * vector, value * simd.splat(op.scale))
    quantize_row(hidden, row)


@helper
def add_and_normalize(state: Any, op: Any, row: int) -> None:
    """source = (source + post_norm(second)) * scale, then target = norm(source) if there is a norm."""
    hidden = rows_at(op.source)
    token = simd.int64_at(state.output_rows)[row] if op.over == OUTPUTS else row
    residual, branch = row_address(hidden, token), row_address(rows_at(op.second), token)
    if op.post_weights:
        normalize(state, branch, branch, hidden.width, op.post_weights, op.post_bias, op.eps)
    scale = simd.splat(simd.float32_at(op.scales)[0] if op.scales else 1.0)
    for offset in range(0, 4 * hidden.width, 4 * LANES):
        simd.store(residual + offset, (simd.load(residual + offset) + simd.load(branch + offset)) * scale)
    quantize_row(hidden, token)
    if op.weights:
        target = rows_at(op.target)
        normalize(state, residual, row_address(target, row), hidden.width, op.weights, op.bias, op.eps)
        quantize_row(target, row)
