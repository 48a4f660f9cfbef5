"""Operations on one row that only some families have. Each is compiled by itself, when a model needs it."""

from typing import Any

from slotwise_kernels.batch import EMBEDDING, PICTURE_FIELDS
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.nonlinear import activate, soft_cap, times_sigmoid
from slotwise_kernels.cpu.rows import quantize_row, row_address

ARGUMENT = r.record("source second target activation heads passed max_tokens order state level levels", "cap")
_argument_at = r.reader(ARGUMENT)


@helper
def _finish(target: Any, row: int) -> None:
    """Clear what the last vector has written into the padding, and quantize."""
    simd.store(row_address(target, row) + 4 * target.width, simd.splat(0.0))
    quantize_row(target, row)


@inline
def _copy(source: int, target: int, count: int) -> None:
    """It copies whole vectors, so what follows in the target must be written afterwards."""
    for offset in range(0, 4 * count, 64):
        simd.store(target + offset, simd.load(source + offset))


def gate(argument: int, row: int, thread: int) -> None:
    """target = activation(source) * second. A source of one column applies to the whole row."""
    op = _argument_at(argument)
    source, target = r.rows_at(op.source), r.rows_at(op.target)
    gates, values = row_address(source, row), row_address(r.rows_at(op.second), row)
    for offset in range(0, 4 * target.width, 64):
        x = simd.splat(simd.float32_at(gates)[0]) if source.width == 1 else simd.load(gates + offset)
        value = simd.load(values + offset)
        value = times_sigmoid(value, x) if op.activation == r.SIGMOID else activate(op.activation, x) * value
        simd.store(row_address(target, row) + offset, value)
    _finish(target, row)


def add(argument: int, row: int, thread: int) -> None:
    """target = source + second"""
    op = _argument_at(argument)
    first, second = row_address(r.rows_at(op.source), row), row_address(r.rows_at(op.second), row)
    target = r.rows_at(op.target)
    for offset in range(0, 4 * target.width, 64):
        simd.store(row_address(target, row) + offset, simd.load(first + offset) + simd.load(second + offset))
    _finish(target, row)


def inject(argument: int, row: int, thread: int) -> None:
    """See `forward.Inject`."""
    op = _argument_at(argument)
    state, target = r.state_at(op.state), r.rows_at(op.target)
    if not state.picture_embeddings:
        return
    chosen = simd.int32_at(state.picture_table)[row * PICTURE_FIELDS + EMBEDDING]
    if chosen >= 0:
        source = simd.float32_at(
            state.picture_embeddings + 4 * target.width * (chosen * op.levels + op.level)
        )
        out = simd.float32_at(row_address(target, row))
        for column in range(target.width):
            out[column] = source[column] + out[column] if op.level else source[column]
        quantize_row(target, row)


def cap(argument: int, row: int, thread: int) -> None:
    """Soft-cap the target in place."""
    op = _argument_at(argument)
    target = r.rows_at(op.target)
    for at in range(row_address(target, row), row_address(target, row) + 4 * target.width, 64):
        simd.store(at, soft_cap(simd.load(at), op.cap))


def split_heads(argument: int, row: int, thread: int) -> None:
    """Give each head of the source, less its first `passed` columns, its own row; see `records.OP`."""
    op = _argument_at(argument)
    source, target = row_address(r.rows_at(op.source), row), r.rows_at(op.target)
    for head in range(op.heads):
        own, first = head * op.max_tokens + row, head * (op.passed + target.width) + op.passed
        _copy(source + 4 * first, row_address(target, own), target.width)
        _finish(target, own)


def join_heads(argument: int, row: int, thread: int) -> None:
    """Lay the heads side by side again: each one's `passed` columns of source, then its own row of second."""
    op = _argument_at(argument)
    source, results, target = r.rows_at(op.source), r.rows_at(op.second), r.rows_at(op.target)
    for head in range(op.heads):
        out = row_address(target, row) + 4 * head * (op.passed + results.width)
        _copy(row_address(source, row) + 4 * head * (source.width // op.heads), out, op.passed)
        _copy(row_address(results, head * op.max_tokens + row), out + 4 * op.passed, results.width)
    _finish(target, row)


def reorder(argument: int, row: int, thread: int) -> None:
    """target[j] = source[order[j]]. With a `state`, each expert has an order for the rows that it takes."""
    op = _argument_at(argument)
    source, target, order = row_address(r.rows_at(op.source), row), r.rows_at(op.target), op.order
    if op.state:
        run = r.state_at(op.state).expert_runs
        while r.run_at(run).first_row + r.run_at(run).num_rows <= row:
            run += r.RUN_BYTES
        order += 4 * target.width * r.run_at(run).owner
    out = simd.float32_at(row_address(target, row))
    for column in range(target.width):
        out[column] = simd.float32_at(source)[simd.int32_at(order)[column]]
    quantize_row(target, row)
