"""The inner loop of attention and of float matrix products, as LLVM IR: a few rows times a few columns.

A column is a run of vectors, one for each input. A float sum is one chain of multiply-adds in input
order, and an integer sum is exact, so a tile's height and width do not change a result's bits.
With INT16 a vector holds two inputs, and both factors are as `int16_cache` describes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numba import types

from slotwise_kernels.cpu import llvm, simd
from slotwise_kernels.cpu.formats import BF16, FP16, INT16
from slotwise_kernels.cpu.integer_sums import X86Products
from slotwise_kernels.cpu.llvm import F32, FLOATS, I32, I64, INTS, SHORTS, advance, filled, fold
from slotwise_kernels.cpu.records import FLOAT_TILE_ROWS
from slotwise_kernels.cpu.target import Target, host

WIDE_COLUMNS = 4  # by six rows: the sums take 24 of AVX-512's 32 registers


@dataclass(frozen=True, slots=True)
class Tile:
    builder: Any
    target: Target
    num_rows: int
    dtype: int  # of the columns

    @property
    def vector_bytes(self) -> int:
        return 32 if self.dtype in (FP16, BF16) else 64

    @property
    def vector_inputs(self) -> int:
        return 2 if self.dtype == INT16 else 1

    def zeros(self, num_columns: int) -> list[Any]:
        """Sums, row by row."""
        return [filled(INTS if self.dtype == INT16 else FLOATS, 0)] * (self.num_rows * num_columns)

    def accumulate(
        self, sums: list[Any], rows: list[Any], columns: list[Any], count: Any,
        ahead: list[Any], ahead_stride: Any, round_inputs: int, locality: int,
    ) -> list[Any]:  # fmt: skip
        """Add rows[:][count] @ columns[:][count][16], with `count` rounded up to the loop's `round_inputs`.

        For each vector, each address of `ahead` is prefetched and moves on by `ahead_stride` bytes.
        """
        builder, unrolled = self.builder, round_inputs // self.vector_inputs

        def steps(index: Any, sums: list[Any]) -> list[Any]:
            first = builder.mul(index, I64(unrolled))
            for step in (builder.add(first, I64(each)) for each in range(unrolled)):
                vectors = [self._load(advance(builder, each, step, self.vector_bytes)) for each in columns]
                for address in ahead:
                    llvm.prefetch(builder, builder.add(address, builder.mul(step, ahead_stride)), 0, locality)
                before, sums = iter(sums), []
                for row in rows:
                    inputs = llvm.load(
                        builder, advance(builder, row, step, 4), I32 if self.dtype == INT16 else F32
                    )
                    factor = llvm.broadcast(builder, inputs)
                    sums += [self._multiply_add(factor, vector, next(before)) for vector in vectors]
            return sums

        return fold(builder, llvm.divide_up(builder, count, round_inputs), sums, steps)

    def store(self, sums: list[Any], rows: list[Any], vectors: list[Any]) -> None:
        """Write each row's sums to the vectors of these numbers."""
        places = (advance(self.builder, row, vector, 4 * llvm.LANES) for row in rows for vector in vectors)
        for at, total in zip(places, sums, strict=True):
            llvm.store(self.builder, at, total)

    def _load(self, address: Any) -> Any:
        builder = self.builder
        if self.dtype == FP16:
            return llvm.widen_f16(builder, llvm.load(builder, address, SHORTS), self.target.converts_halves)
        if self.dtype == BF16:
            return llvm.widen_bf16(builder, llvm.load(builder, address, SHORTS))
        return llvm.load(builder, address, INTS if self.dtype == INT16 else FLOATS)

    def _multiply_add(self, factor: Any, vector: Any, total: Any) -> Any:
        if self.dtype == INT16:
            return X86Products(self.builder, self.target).add_words(total, factor, vector)
        return llvm.multiply_add(self.builder, factor, vector, total)


def specialized(
    emit: Callable[..., None], dtypes: Sequence[int], num_arguments: int, most_rows: int = FLOAT_TILE_ROWS
) -> Any:
    """From `emit(tile, *rest)`, an operation `(rows, dtype, *rest)` with code for each height and format."""

    def choose(builder: Any, rows: Any, dtype: Any, *rest: Any) -> None:
        for height in range(1, most_rows + 1):
            for form in dtypes:
                matches = (
                    builder.icmp_signed("==", rows, I64(height)),
                    builder.icmp_signed("==", dtype, I64(form)),
                )
                with builder.if_then(builder.and_(*matches)):
                    emit(Tile(builder, host(), height, form), *rest)

    return simd.operation(types.void, *[types.int64] * (2 + num_arguments))(choose)
