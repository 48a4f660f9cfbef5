"""Attention's two products for AVX-512, whose 32 registers hold the sums of six rows by four vectors.

Each sum is the same chain of multiply-adds as in `float_tile`, so the results have the same bits.
Where fewer than four vectors are left, the last is computed several times.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.cpu import llvm, simd
from slotwise_kernels.cpu.formats import FP16, FP32
from slotwise_kernels.cpu.llvm import F32, FLOATS, I64, LANES, SHORTS, advance, filled, fold, spaced
from slotwise_kernels.cpu.records import FLOAT_TILE_ROWS

WIDTH = 4


def _vector_bytes(dtype: int) -> int:
    return 64 if dtype == FP32 else 32


def _accumulate(
    builder: Any,
    dtype: int,
    sums: list[Any],
    rows: list[Any],
    columns: list[Any],
    count: Any,
    ahead: list[Any],
) -> list[Any]:
    """Add rows[:][count] @ columns[:][count][16], and prefetch as many bytes from each of `ahead`."""
    size = _vector_bytes(dtype)

    def step(index: Any, sums: list[Any]) -> list[Any]:
        vectors = []
        for column, later in zip(columns, ahead, strict=True):
            at = advance(builder, column, index, size)
            vectors.append(
                llvm.load(builder, at, FLOATS)
                if dtype == FP32
                else llvm.widen_f16(builder, llvm.load(builder, at, SHORTS), True)
            )
            llvm.prefetch(builder, advance(builder, later, index, size))
        before, after = iter(sums), []
        for row in rows:
            factor = llvm.broadcast(builder, llvm.load(builder, advance(builder, row, index, 4), F32))
            after += [llvm.multiply_add(builder, factor, vector, next(before)) for vector in vectors]
        return after

    return fold(builder, count, sums, step)


def _capped(builder: Any, index: Any, more: int, count: Any) -> Any:
    """`index + more`, or the last index below `count`."""
    wanted = builder.add(index, I64(more))
    return builder.select(builder.icmp_signed("<", wanted, count), wanted, builder.sub(count, I64(1)))


def _entry(builder: Any, table: Any, index: Any) -> Any:
    return llvm.load(builder, advance(builder, table, index, 8), I64)


def _ceiling(builder: Any, count: Any, unit: int) -> Any:
    return builder.udiv(builder.add(count, I64(unit - 1)), I64(unit))


def _store(builder: Any, sums: list[Any], rows: list[Any], vectors: list[Any]) -> None:
    places = (advance(builder, row, vector, 4 * LANES) for row in rows for vector in vectors)
    for at, total in zip(places, sums, strict=True):
        llvm.store(builder, at, total)


def _emit_score(
    builder: Any, num_rows: int, dtype: int,
    queries: Any, stride: Any, head_dim: Any, keys: Any, values: Any, count: Any, out: Any, out_stride: Any,
) -> None:  # fmt: skip
    def four_blocks(index: Any, _: list[Any]) -> list[Any]:
        first = builder.mul(index, I64(WIDTH))
        blocks = [_capped(builder, first, each, count) for each in range(WIDTH)]
        # The pool is scattered, so software must prefetch: the next keys, and after those the first values.
        following = builder.add(first, I64(WIDTH))
        has_more = builder.icmp_signed("<", following, count)
        table, start = builder.select(has_more, keys, values), builder.select(has_more, following, I64(0))
        ahead = [_entry(builder, table, _capped(builder, start, each, count)) for each in range(WIDTH)]
        zeros, rows = [filled(FLOATS, 0)] * (num_rows * WIDTH), spaced(builder, queries, stride, num_rows)
        columns = [_entry(builder, keys, block) for block in blocks]
        sums = _accumulate(builder, dtype, zeros, rows, columns, head_dim, ahead)
        _store(builder, sums, spaced(builder, out, out_stride, num_rows), blocks)
        return []

    fold(builder, _ceiling(builder, count, WIDTH), [], four_blocks)


def _emit_sum_values(
    builder: Any, num_rows: int, dtype: int,
    weights: Any, stride: Any, head_dim: Any, values: Any, count: Any, out: Any, out_stride: Any,
) -> None:  # fmt: skip
    num_slices = _ceiling(builder, head_dim, LANES)

    def four_slices(index: Any, _: list[Any]) -> list[Any]:
        slices = [_capped(builder, builder.mul(index, I64(WIDTH)), each, num_slices) for each in range(WIDTH)]

        def columns(block: Any) -> list[Any]:
            address = _entry(builder, values, block)
            return [advance(builder, address, each, BLOCK_TOKENS * _vector_bytes(dtype)) for each in slices]

        def add_block(block: Any, sums: list[Any]) -> list[Any]:
            rows = spaced(builder, advance(builder, weights, block, 4 * BLOCK_TOKENS), stride, num_rows)
            ahead = columns(_capped(builder, block, WIDTH, count))
            return _accumulate(builder, dtype, sums, rows, columns(block), I64(BLOCK_TOKENS), ahead)

        sums = fold(builder, count, [filled(FLOATS, 0)] * (num_rows * WIDTH), add_block)
        _store(builder, sums, spaced(builder, out, out_stride, num_rows), slices)
        return []

    fold(builder, _ceiling(builder, num_slices, WIDTH), [], four_slices)


def _specialized(emit: Callable[..., None], num_arguments: int) -> Any:
    """An operation `(rows, dtype, *rest)` that branches to the code for that height and format."""

    def choose(builder: Any, rows: Any, dtype: Any, *rest: Any) -> None:
        for height in range(1, FLOAT_TILE_ROWS + 1):
            for form in FP16, FP32:
                matches = (
                    builder.icmp_signed("==", rows, I64(height)),
                    builder.icmp_signed("==", dtype, I64(form)),
                )
                with builder.if_then(builder.and_(*matches)):
                    emit(builder, height, form, *rest)

    return simd.operation(types.void, *[types.int64] * num_arguments)(choose)


score, sum_values = _specialized(_emit_score, 10), _specialized(_emit_sum_values, 9)
