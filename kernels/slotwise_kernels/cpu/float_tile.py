"""The inner loop of float products: up to six rows against 16 columns.

Each sum is one chain of multiply-adds in input order, whatever the number of rows.
"""

from typing import Any

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.formats import BF16, FP16, FP32
from slotwise_kernels.cpu.jit import helper, inline


@inline
def vector_bytes(dtype: int) -> int:
    return 64 if dtype == FP32 else 32


@inline
def load_as(dtype: int, address: int) -> Any:
    if dtype == FP16:
        return simd.load_f16(address)
    if dtype == BF16:
        return simd.load_bf16(address)
    return simd.load(address)


@inline
def zero_sums() -> Any:
    zero = simd.splat(0.0)
    return zero, zero, zero, zero, zero, zero


@inline
def accumulate(
    rows: int, dtype: int, sums: Any, inputs: int, stride: int, columns: int, count: int, ahead: int
) -> Any:
    """Add inputs[rows][count] @ columns[count][16], and prefetch as many bytes from `ahead` on."""
    s0, s1, s2, s3, s4, s5 = sums
    for index in range(count):
        column = load_as(dtype, columns + index * vector_bytes(dtype))
        simd.prefetch(ahead + index * vector_bytes(dtype))
        s0 = simd.fma(simd.splat(simd.float32_at(inputs)[index]), column, s0)
        if rows > 1:
            s1 = simd.fma(simd.splat(simd.float32_at(inputs + stride)[index]), column, s1)
        if rows > 2:
            s2 = simd.fma(simd.splat(simd.float32_at(inputs + 2 * stride)[index]), column, s2)
        if rows > 3:
            s3 = simd.fma(simd.splat(simd.float32_at(inputs + 3 * stride)[index]), column, s3)
        if rows > 4:
            s4 = simd.fma(simd.splat(simd.float32_at(inputs + 4 * stride)[index]), column, s4)
        if rows > 5:
            s5 = simd.fma(simd.splat(simd.float32_at(inputs + 5 * stride)[index]), column, s5)
    return s0, s1, s2, s3, s4, s5


@inline
def store_sums(rows: int, sums: Any, out: int, stride: int) -> None:
    simd.store(out, sums[0])
    if rows > 1:
        simd.store(out + stride, sums[1])
    if rows > 2:
        simd.store(out + 2 * stride, sums[2])
    if rows > 3:
        simd.store(out + 3 * stride, sums[3])
    if rows > 4:
        simd.store(out + 4 * stride, sums[4])
    if rows > 5:
        simd.store(out + 5 * stride, sums[5])


def specialized(body: Any, narrow_dtype: int) -> Any:
    """Compile `body(rows, form, *rest)` once for each tile height, in FP32 and in `narrow_dtype`."""

    @inline
    def by_rows(rows: int, dtype: int, rest: Any) -> None:
        if rows == 6:
            body(6, dtype, *rest)
        elif rows == 5:
            body(5, dtype, *rest)
        elif rows == 4:
            body(4, dtype, *rest)
        elif rows == 3:
            body(3, dtype, *rest)
        elif rows == 2:
            body(2, dtype, *rest)
        else:
            body(1, dtype, *rest)

    @helper
    def by_dtype(rows: int, dtype: int, *rest: int) -> None:
        if dtype == FP32:
            by_rows(rows, FP32, rest)
        else:
            by_rows(rows, narrow_dtype, rest)

    return by_dtype
