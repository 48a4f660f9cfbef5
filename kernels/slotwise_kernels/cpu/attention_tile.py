"""Attention's two products, for up to six queries, as LLVM IR for each instruction set and cache format.

A float sum is one chain of multiply-adds in input order, and an integer sum is exact. So the tile's
height and width do not change a result's bits. With INT16, both factors are as `int16_cache` describes.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.cpu import llvm, simd
from slotwise_kernels.cpu.formats import FP16, FP32, INT16
from slotwise_kernels.cpu.int16_cache import SCALES_BYTES
from slotwise_kernels.cpu.integer_sums import X86Products
from slotwise_kernels.cpu.llvm import (
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    SHORTS,
    advance,
    filled,
    fold,
    spaced,
)
from slotwise_kernels.cpu.records import FLOAT_TILE_ROWS
from slotwise_kernels.cpu.target import Target, host


class Tile:
    """Emits the products of `num_rows` rows with columns in the format `dtype`.

    AVX-512 has registers for six rows by four vectors of columns, and other processors for one vector.
    Where fewer than four vectors are left, the last is computed several times.
    """

    def __init__(self, builder: Any, target: Target, num_rows: int, dtype: int) -> None:
        self._builder, self._target, self._num_rows, self._dtype = builder, target, num_rows, dtype
        self._width = 4 if target.is_wide else 1
        self._vector_bytes = 32 if dtype == FP16 else 64
        self._step_inputs = 2 if dtype == INT16 else 1
        self._slice_bytes = BLOCK_TOKENS * self._vector_bytes // self._step_inputs  # 16 dimensions of values
        self._zeros = [filled(INTS if dtype == INT16 else FLOATS, 0)] * (num_rows * self._width)

    def score(
        self, queries: Any, stride: Any, head_dim: Any,
        keys: Any, values: Any, count: Any, out: Any, out_stride: Any,
    ) -> None:  # fmt: skip
        """out = queries @ keys. `keys` and `values` are lists of `count` block addresses."""
        builder, width = self._builder, self._width
        rows = spaced(builder, queries, stride, self._num_rows)

        def some_blocks(index: Any, _: list[Any]) -> list[Any]:
            first = builder.mul(index, I64(width))
            blocks = self._indices(first, count)
            columns = [self._entry(keys, block) for block in blocks]
            # The pool is scattered, so software must prefetch: the next keys, and at last the first values.
            following = builder.add(first, I64(width))
            has_more = builder.icmp_signed("<", following, count)
            table, start = builder.select(has_more, keys, values), builder.select(has_more, following, I64(0))
            ahead = [self._entry(table, block) for block in self._indices(start, count)]
            own_values = [self._entry(values, block) for block in blocks]
            if width == 1:  # their first slice; `sum_values` prefetches each further one
                for offset in range(0, self._slice_bytes, 64):
                    llvm.prefetch(builder, own_values[0], offset)
            if self._dtype == INT16:
                for address in ahead + own_values:
                    llvm.prefetch(builder, address, -SCALES_BYTES)
            sums = self._accumulate(self._zeros, rows, columns, head_dim, ahead)
            self._store(sums, rows, columns, spaced(builder, out, out_stride, self._num_rows), blocks)
            return []

        fold(builder, self._ceiling(count, width), [], some_blocks)

    def sum_values(
        self, weights: Any, stride: Any, head_dim: Any, values: Any, count: Any, out: Any, out_stride: Any
    ) -> None:
        """out = weights @ values."""
        builder, width = self._builder, self._width
        rows, num_slices = spaced(builder, weights, stride, self._num_rows), self._ceiling(head_dim, LANES)

        def some_slices(index: Any, _: list[Any]) -> list[Any]:
            slices = self._indices(builder.mul(index, I64(width)), num_slices)

            def columns(block: Any, slices: list[Any]) -> list[Any]:
                address = self._entry(values, block)
                return [advance(builder, address, each, self._slice_bytes) for each in slices]

            def add_block(block: Any, sums: list[Any]) -> list[Any]:
                inputs = [advance(builder, row, block, 4 * BLOCK_TOKENS // self._step_inputs) for row in rows]
                if width == 1:
                    ahead = columns(block, self._indices(builder.add(index, I64(1)), num_slices))
                else:
                    ahead = columns(self._indices(builder.add(block, I64(width)), count)[0], slices)
                return self._accumulate(sums, inputs, columns(block, slices), I64(BLOCK_TOKENS), ahead)

            sums = fold(builder, count, self._zeros, add_block)
            self._store(sums, rows, [], spaced(builder, out, out_stride, self._num_rows), slices)
            return []

        fold(builder, self._ceiling(num_slices, width), [], some_slices)

    def _accumulate(
        self, sums: list[Any], rows: list[Any], columns: list[Any], count: Any, ahead: list[Any]
    ) -> list[Any]:
        """Add rows[:][count] @ columns[:][count][16], and prefetch as many bytes from each of `ahead`."""
        builder, size = self._builder, self._vector_bytes
        unrolled = LANES // 2 if self._dtype == INT16 else 1  # integers are padded to whole vectors

        def steps(index: Any, sums: list[Any]) -> list[Any]:
            for step in range(unrolled):
                vectors = []
                for column, later in zip(columns, ahead, strict=True):
                    vectors.append(self._load(advance(builder, column, index, unrolled * size), step * size))
                    llvm.prefetch(builder, advance(builder, later, index, unrolled * size), step * size)
                before, sums = iter(sums), []
                for row in rows:
                    at = advance(builder, row, index, unrolled * 4)
                    factor = llvm.load(builder, at, I32 if self._dtype == INT16 else F32, 4 * step)
                    factor = llvm.broadcast(builder, factor)
                    sums += [self._multiply_add(factor, vector, next(before)) for vector in vectors]
            return sums

        return fold(builder, self._ceiling(count, unrolled * self._step_inputs), sums, steps)

    def _load(self, address: Any, offset: int) -> Any:
        if self._dtype == FP16:
            halves = llvm.load(self._builder, address, SHORTS, offset)
            return llvm.widen_f16(self._builder, halves, self._target.converts_halves)
        return llvm.load(self._builder, address, INTS if self._dtype == INT16 else FLOATS, offset)

    def _multiply_add(self, factor: Any, vector: Any, total: Any) -> Any:
        if self._dtype == INT16:
            return X86Products(self._builder, self._target).add_words(total, factor, vector)
        return llvm.multiply_add(self._builder, factor, vector, total)

    def _store(
        self, sums: list[Any], rows: list[Any], scaled_columns: list[Any], outs: list[Any], places: list[Any]
    ) -> None:
        """Store each row's vectors. Integer sums are first multiplied by their factors' scales."""
        builder, totals = self._builder, iter(sums)
        for row, out in zip(rows, outs, strict=True):
            for index, place in enumerate(places):
                total = next(totals)
                if self._dtype == INT16:
                    scale = llvm.broadcast(builder, llvm.load(builder, row, F32, -4))
                    total = builder.fmul(builder.sitofp(total, FLOATS), scale)
                    if scaled_columns:
                        scales = llvm.load(builder, scaled_columns[index], FLOATS, -SCALES_BYTES)
                        total = builder.fmul(total, scales)
                llvm.store(builder, advance(builder, out, place, 4 * LANES), total)

    def _indices(self, first: Any, count: Any) -> list[Any]:
        """A tile's width of indices from `first` on. Those from `count` on become the last one."""
        builder = self._builder
        wanted, last = (
            (builder.add(first, I64(each)) for each in range(self._width)),
            builder.sub(count, I64(1)),
        )
        return [builder.select(builder.icmp_signed("<", each, count), each, last) for each in wanted]

    def _entry(self, table: Any, index: Any) -> Any:
        return llvm.load(self._builder, advance(self._builder, table, index, 8), I64)

    def _ceiling(self, count: Any, unit: int) -> Any:
        return self._builder.udiv(self._builder.add(count, I64(unit - 1)), I64(unit))


def _specialized(emit: Callable[..., None], num_arguments: int) -> Any:
    """An operation `(rows, dtype, *rest)` that branches to the code for that height and format."""

    def choose(builder: Any, rows: Any, dtype: Any, *rest: Any) -> None:
        target = host()
        for height in range(1, FLOAT_TILE_ROWS + 1):
            for form in (FP16, FP32, INT16) if target.multiplies_words else (FP16, FP32):
                matches = (
                    builder.icmp_signed("==", rows, I64(height)),
                    builder.icmp_signed("==", dtype, I64(form)),
                )
                with builder.if_then(builder.and_(*matches)):
                    emit(Tile(builder, target, height, form), *rest)

    return simd.operation(types.void, *[types.int64] * num_arguments)(choose)


score, sum_values = _specialized(Tile.score, 10), _specialized(Tile.sum_values, 9)
