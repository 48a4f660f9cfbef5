"""Matrix products, with bias, LoRA and the activation applied while the result is still in cache."""

from functools import cache
from typing import Any

from numba import types

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.activations import quantize_as
from slotwise_kernels.cpu.float_tile import multiply_floats, vector_bytes
from slotwise_kernels.cpu.formats import (
    ACTIVATION_GROUP_BYTES,
    GROUP,
    GROUP_BYTES,
    INT4,
    INT8,
    PANEL,
    PUBLISHED,
)
from slotwise_kernels.cpu.integer_tile import TILE_SUMS, WIDE_ROWS, emit_tile
from slotwise_kernels.cpu.jit import helper, inline, step_kernel
from slotwise_kernels.cpu.nonlinear import activate, clamped_swiglu
from slotwise_kernels.cpu.records import (
    ASSIGNMENTS,
    BLOCK_ROWS,
    CLAMPED_SWIGLU,
    FLOAT_TILE_ROWS,
    LORA_BYTES,
    LORA_DOWN,
    RUN_BYTES,
    count_rows,
    lora_at,
    op_at,
    rows_at,
    run_at,
    scratch_of,
    state_at,
    tiles_at,
)
from slotwise_kernels.cpu.rows import quantized_address, row_address
from slotwise_kernels.cpu.target import host
from slotwise_kernels.cpu.threads import call_kernel

_GROUP_PANELS = GROUP // PANEL
_UNIT_STRIDE = 2 * 4 * GROUP  # a row of gate and up values in scratch memory
_LORA_SCRATCH = BLOCK_ROWS * _UNIT_STRIDE
SCRATCH_BYTES = _LORA_SCRATCH + FLOAT_TILE_ROWS * 64
# A task's size is a compromise: large ones stream memory well, and small ones balance the threads' load.
_TASK_WORK = 1 << 22  # multiply-adds
_MEMORY_ROWS = 4  # loading a weight costs about as much as multiplying it by this many rows


def _integer_tile(bits: int, rows: int, panels: int, num_arguments: int = 6) -> Any:
    return simd.operation(types.void, *[types.int64] * num_arguments)(
        lambda builder, *values: emit_tile(builder, host(), bits, rows, panels, *values)
    )


_WIDE = host().is_wide
_TILE_PANELS = 2 if _WIDE else 1


def _integer_rows(bits: int) -> Any:
    one, two, three, four = (_integer_tile(bits, rows, _TILE_PANELS) for rows in range(1, TILE_SUMS + 1))
    tall = _integer_tile(bits, WIDE_ROWS, 2, num_arguments=7)

    @helper
    def multiply(
        panel: int, spacing: int, inputs: int, groups: int, num_rows: int, out: int, stride: int
    ) -> None:
        """One panel, or on AVX-512 two. With a `spacing` of 0, those are the same."""
        if _WIDE:
            panel_bytes = groups * GROUP_BYTES[INT8 if bits == 8 else INT4]
            for index in range(num_rows // WIDE_ROWS):  # the first two passes fetch the next two panels
                tall(panel, inputs, groups, out, stride, spacing, panel + (2 + min(index, 1)) * panel_bytes)
                inputs += WIDE_ROWS * groups * ACTIVATION_GROUP_BYTES
                out += WIDE_ROWS * stride
            num_rows %= WIDE_ROWS
        for _ in range(num_rows // TILE_SUMS):
            four(panel, inputs, groups, out, stride, spacing)
            inputs += TILE_SUMS * groups * ACTIVATION_GROUP_BYTES
            out += TILE_SUMS * stride
        if num_rows % TILE_SUMS == 3:
            three(panel, inputs, groups, out, stride, spacing)
        elif num_rows % TILE_SUMS == 2:
            two(panel, inputs, groups, out, stride, spacing)
        elif num_rows % TILE_SUMS == 1:
            one(panel, inputs, groups, out, stride, spacing)

    return multiply


_multiply_int8, _multiply_int4 = _integer_rows(8), _integer_rows(4)
_stream_int8, _stream_int4 = _integer_tile(8, 1, TILE_SUMS), _integer_tile(4, 1, TILE_SUMS)


@helper
def _multiply_published(
    op: Any, weights: int, count: int, first_row: int, num_rows: int, out: int, stride: int
) -> None:
    source, tiles = rows_at(op.source), tiles_at(op.kernel)
    groups, spacing = source.groups, count // TILE_SUMS if num_rows == 1 else 0
    for index in range(spacing):
        panel, inputs = weights + index * op.panel_bytes, quantized_address(source, first_row)
        call_kernel(tiles.stream, panel, inputs, groups, out + 64 * index, spacing)
    for index in range(spacing * TILE_SUMS, count):
        panel, row = weights + index * op.panel_bytes, 0
        while row < num_rows:
            height, kernel = tiles.most_rows, tiles.tallest
            if num_rows - row < height:
                height = min(num_rows - row, TILE_SUMS)
                kernel = simd.int64_at(op.kernel)[height - 1]
            inputs = quantized_address(source, first_row + row)
            call_kernel(kernel, panel, inputs, groups, out + 64 * index + row * stride, stride)
            row += height


@helper
def _multiply_panels(
    op: Any, weights: int, count: int, first_row: int, num_rows: int, out: int, stride: int
) -> None:
    source = rows_at(op.source)
    groups, quantized = source.groups, quantized_address(source, first_row)
    if op.format not in (INT8, INT4):
        inputs = row_address(source, first_row)
        multiply_floats(
            num_rows, op.format, inputs, source.stride_bytes, weights, count, groups * GROUP, out, stride
        )
        return
    panel_bytes, spacing = op.panel_bytes, count // TILE_SUMS if num_rows == 1 else 0
    for index in range(spacing):
        if op.format == INT8:
            _stream_int8(weights + index * panel_bytes, quantized, groups, out + 64 * index, stride, spacing)
        else:
            _stream_int4(weights + index * panel_bytes, quantized, groups, out + 64 * index, stride, spacing)
    for index in range(spacing * TILE_SUMS, count, _TILE_PANELS):
        panel, at, second = weights + index * panel_bytes, out + 64 * index, int(index + 1 < count)
        if op.format == INT8:
            _multiply_int8(panel, second, quantized, groups, num_rows, at, stride)
        else:
            _multiply_int4(panel, second, quantized, groups, num_rows, at, stride)


@helper
def lora_down(state: Any, op: Any, task: int) -> None:
    """The first half of LoRA, for one head of one run of rows with the same adapter."""
    run, head = run_at(state.adapter_runs + task // op.heads * RUN_BYTES), task % op.heads
    lora, source = lora_at(run.owner + (op.lora_target + head) * LORA_BYTES), rows_at(op.source)
    first_row = head * state.max_tokens + run.first_row
    out = state.lora_rows + first_row * state.lora_stride_bytes
    multiply_floats(
        run.num_rows, lora.format, row_address(source, first_row), source.stride_bytes,
        lora.down, lora.down_panels, source.groups * GROUP, out, state.lora_stride_bytes,
    )  # fmt: skip


@helper
def _add_lora(
    state: Any,
    op: Any,
    first: int,
    count: int,
    first_row: int,
    num_rows: int,
    out: int,
    stride: int,
    scratch: int,
) -> None:
    head = first_row // state.max_tokens
    for index in range(state.num_adapter_runs):
        run = run_at(state.adapter_runs + index * RUN_BYTES)
        lora = lora_at(run.owner + (op.lora_target + head) * LORA_BYTES)
        run_start = head * state.max_tokens + run.first_row
        start, end = max(run_start, first_row), min(run_start + run.num_rows, first_row + num_rows)
        if start >= end or not lora.rank:
            continue
        for panel in range(first, first + count):
            offset = simd.int64_at(lora.offsets)[panel]
            if offset < 0:
                continue
            inputs = state.lora_rows + start * state.lora_stride_bytes + 4 * offset
            up = lora.up + panel * lora.rank * vector_bytes(lora.format)
            multiply_floats(
                end - start, lora.format, inputs, state.lora_stride_bytes, up, 1, lora.rank, scratch, 64
            )
            for row in range(start, end):
                at = out + (row - first_row) * stride + 64 * (panel - first)
                simd.store(at, simd.load(at) + simd.load(scratch + 64 * (row - start)))


@helper
def _activate_group(op: Any, group: int, first_row: int, num_rows: int, scratch: int) -> None:
    target = rows_at(op.target)
    for row in range(num_rows):
        values, out = scratch + row * _UNIT_STRIDE, row_address(target, first_row + row) + 4 * GROUP * group
        for offset in range(0, 4 * GROUP, 64):
            value, up = simd.load(values + offset), simd.load(values + 4 * GROUP + offset)
            if op.activation == CLAMPED_SWIGLU:
                value = clamped_swiglu(value, up, op.alpha, op.cap)
            else:
                value = activate(op.activation, value)
                if op.gated:
                    value = value * up
            simd.store(out + offset, value)
    if target.quantized:
        # A separate loop keeps both loops short, so that the processor can work on several rows at once.
        for row in range(first_row, first_row + num_rows):
            levels = quantized_address(target, row) + group * target.group_bytes
            quantize_as(target.group_bytes, row_address(target, row) + 4 * GROUP * group, levels)


@inline
def _unit_panels(op: Any) -> int:
    """Panels that one thread computes together: those of a tile, or of one group of activated results."""
    if not op.activation:
        return _TILE_PANELS
    return 2 * _GROUP_PANELS if op.gated else _GROUP_PANELS


@inline
def _row_blocks(state: Any, op: Any, num_rows: int) -> int:
    if op.over == ASSIGNMENTS:
        return int(state.num_expert_runs)
    return int((num_rows + BLOCK_ROWS - 1) // BLOCK_ROWS * op.heads)


@helper
def count_product_tasks(state: Any, op: Any, num_rows: int) -> int:
    blocks = _row_blocks(state, op, num_rows)
    if not blocks:
        return 0
    block_rows = max(num_rows * op.heads // blocks, _MEMORY_ROWS)
    work = op.panels * PANEL * rows_at(op.source).groups * GROUP * block_rows
    columns = (work // (_TASK_WORK * state.threads) + 1) * state.threads
    return int(blocks * min(columns, -(-op.panels // _unit_panels(op))))


@helper
def multiply(state: Any, op: Any, task: int, num_tasks: int, all_rows: int, scratch: int) -> None:
    """One task of a product: a block of rows times a range of panels."""
    columns = num_tasks // _row_blocks(state, op, all_rows)
    block, column = task // columns, task % columns
    if op.over == ASSIGNMENTS:
        run = run_at(state.expert_runs + block * RUN_BYTES)
        matrix, first_row, num_rows = run.owner, run.first_row, run.num_rows
    else:
        matrix, first_token = block % op.heads, block // op.heads * BLOCK_ROWS
        first_row, num_rows = matrix * state.max_tokens + first_token, min(BLOCK_ROWS, all_rows - first_token)
    weights, bias = op.weights + matrix * op.panels * op.panel_bytes, op.bias + matrix * op.panels * 64

    target, unit_panels = rows_at(op.target), _unit_panels(op)
    units = -(-op.panels // unit_panels)
    start = units * column // columns * unit_panels
    end = min(units * (column + 1) // columns * unit_panels, op.panels)
    count = unit_panels if op.activation else end - start
    for first in range(start, end, count):
        out, stride = row_address(target, first_row) + 64 * first, target.stride_bytes
        if op.activation:
            out, stride = scratch, _UNIT_STRIDE
        panels = weights + first * op.panel_bytes
        if op.format == PUBLISHED:
            _multiply_published(op, panels, count, first_row, num_rows, out, stride)
        else:
            _multiply_panels(op, panels, count, first_row, num_rows, out, stride)
        if op.bias:
            for at in range(out, out + num_rows * stride, stride):
                for offset in range(0, 64 * count, 64):
                    simd.store(at + offset, simd.load(at + offset) + simd.load(bias + 64 * first + offset))
        if state.num_adapter_runs and op.lora_target >= 0:
            _add_lora(state, op, first, count, first_row, num_rows, out, stride, scratch + _LORA_SCRATCH)
        if op.activation:
            _activate_group(op, first // unit_panels, first_row, num_rows, scratch)


def _run_task(state_address: int, op_address: int, task: int, num_tasks: int, thread: int) -> None:
    state, op = state_at(state_address), op_at(op_address)
    if op.code == LORA_DOWN:
        lora_down(state, op, task)
    else:
        multiply(state, op, task, num_tasks, count_rows(state, op), scratch_of(state, thread))


@cache
def compiled_products() -> Any:
    return step_kernel(_run_task)
