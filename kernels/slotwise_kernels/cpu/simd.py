"""Vectors of 16 lanes for Numba. LLVM maps one to a 512-bit register, two of 256 bits or four of 128.

Addresses are plain integers, and nothing here checks them. Vectors have + - * and, for floats, /;
integer ones also & | << >>.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from slotwise_kernels.cpu import llvm
from slotwise_kernels.cpu.jit import inline
from slotwise_kernels.cpu.llvm import FLOATS, I32, INTS, LANES, SHORTS, filled
from slotwise_kernels.cpu.target import host

__all__ = ["LANES"]


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")


floats, ints, masks = VectorType("float32"), VectorType("int32"), VectorType("bool")
_LLVM_TYPES = {floats: FLOATS, ints: INTS, masks: ir.VectorType(ir.IntType(1), LANES)}
_BYTES = ir.VectorType(llvm.I8, LANES)
_ADDRESS, _VOID = types.int64, types.void


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, _LLVM_TYPES[numba_type])


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that compiled code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result == _VOID else value

        # Numba reads an intrinsic's arity from its Python signature.
        typed = (result(*parameters), generate)
        by_arity: list[Callable[..., Any]] = [
            lambda _: typed,
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
            lambda _, a, b, c, d: typed,
            lambda _, a, b, c, d, e: typed,
            lambda _, a, b, c, d, e, f: typed,
            lambda _, a, b, c, d, e, f, g: typed,
            lambda _, a, b, c, d, e, f, g, h: typed,
            lambda _, a, b, c, d, e, f, g, h, i: typed,
            lambda _, a, b, c, d, e, f, g, h, i, j: typed,
        ]
        return intrinsic(by_arity[len(parameters)])

    return define


def _define_operator(symbol: Any, for_floats: str | None, for_ints: str | None) -> None:
    methods = {floats: for_floats, ints: for_ints}

    def typer(context: Any) -> Any:
        return lambda first, second: first if first == second and methods.get(first) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, str(methods[signature.args[0]]))(*values)

    type_callable(symbol)(typer)
    lower_builtin(symbol, VectorType, VectorType)(lower)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.or_, None, "or_")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "ashr")


def _pointer_to(element: Any, llvm_type: Any) -> Any:
    return operation(types.CPointer(element), _ADDRESS)(lambda b, at: b.inttoptr(at, llvm_type.as_pointer()))


# `float32_at(address)[i]` reads or writes a scalar.
float32_at = _pointer_to(types.float32, llvm.F32)
float64_at = _pointer_to(types.float64, ir.DoubleType())
uint8_at = _pointer_to(types.uint8, llvm.I8)
uint16_at = _pointer_to(types.uint16, llvm.I16)
int32_at = _pointer_to(types.int32, I32)
int64_at = _pointer_to(types.int64, llvm.I64)

load = operation(floats, _ADDRESS)(lambda b, at: llvm.load(b, at, FLOATS))
load_ints = operation(ints, _ADDRESS)(lambda b, at: llvm.load(b, at, INTS))
load_bf16 = operation(floats, _ADDRESS)(lambda b, at: llvm.widen_bf16(b, llvm.load(b, at, SHORTS)))
store = operation(_VOID, _ADDRESS, floats)(llvm.store)
store_ints = operation(_VOID, _ADDRESS, ints)(llvm.store)
store_int8 = operation(_VOID, _ADDRESS, ints)(lambda b, at, value: llvm.store(b, at, b.trunc(value, _BYTES)))
store_int16 = operation(_VOID, _ADDRESS, ints)(lambda b, at, value: llvm.store(b, at, b.trunc(value, SHORTS)))
prefetch = operation(_VOID, _ADDRESS)(llvm.prefetch)

splat = operation(floats, types.float32)(llvm.broadcast)
splat_int = operation(ints, types.int32)(llvm.broadcast)
lane_numbers = operation(ints)(lambda b: ir.Constant(INTS, list(range(LANES))))
as_ints = operation(ints, floats)(lambda b, value: b.bitcast(value, INTS))
as_floats = operation(floats, ints)(lambda b, value: b.bitcast(value, FLOATS))
to_floats = operation(floats, ints)(lambda b, value: b.sitofp(value, FLOATS))
first_lane = operation(types.float32, floats)(lambda b, value: b.extract_element(value, I32(0)))
spread_lane = operation(floats, floats, types.int32)(
    lambda b, x, lane: llvm.broadcast(b, b.extract_element(x, lane))
)
fma = operation(floats, floats, floats, floats)(llvm.multiply_add)

# Comparisons are false for NaN.
greater = operation(masks, floats, floats)(lambda b, x, y: b.fcmp_ordered(">", x, y))
at_least = operation(masks, floats, floats)(lambda b, x, y: b.fcmp_ordered(">=", x, y))
equal = operation(masks, floats, floats)(lambda b, x, y: b.fcmp_ordered("==", x, y))
greater_ints = operation(masks, ints, ints)(lambda b, x, y: b.icmp_signed(">", x, y))
both = operation(masks, masks, masks)(lambda b, x, y: b.and_(x, y))
either = operation(masks, masks, masks)(lambda b, x, y: b.or_(x, y))
select = operation(floats, masks, floats, floats)(lambda b, mask, x, y: b.select(mask, x, y))
select_ints = operation(ints, masks, ints, ints)(lambda b, mask, x, y: b.select(mask, x, y))
mask_bits = operation(types.int64, masks)(lambda b, mask: b.zext(b.bitcast(mask, llvm.I16), llvm.I64))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _larger_int(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_signed(">", first, second), first, second)


# Where either is NaN, these give the second.
maximum = operation(floats, floats, floats)(_larger)
minimum = operation(floats, floats, floats)(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
maximum_ints = operation(ints, ints, ints)(_larger_int)


def _reduction(result: Any, vector: Any, combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        while value.type.count > 1:  # by halves, so the order is the same on every processor
            value = combine(builder, *llvm.split(builder, value, 2))
        return builder.extract_element(value, I32(0))

    return operation(result, vector)(emit)


lane_sum = _reduction(types.float32, floats, lambda b, x, y: b.fadd(x, y))
lane_max = _reduction(types.float32, floats, _larger)
lane_sum_ints = _reduction(types.int32, ints, lambda b, x, y: b.add(x, y))
lane_max_ints = _reduction(types.int32, ints, _larger_int)

load_f16 = operation(floats, _ADDRESS)(
    lambda b, at: llvm.widen_f16(b, llvm.load(b, at, SHORTS), host().converts_halves)
)
load_int8 = operation(ints, _ADDRESS)(lambda b, at: b.sext(llvm.load(b, at, _BYTES), INTS))


@operation(_VOID, _ADDRESS, floats)
def store_f16(builder: Any, address: Any, value: Any) -> None:
    """The values must lie within float16's range, or be NaN."""
    if host().converts_halves:
        llvm.store(builder, address, builder.fptrunc(value, llvm.HALVES))
        return
    bits = builder.bitcast(builder.fmul(value, filled(FLOATS, 1 / llvm.HALF_REBIAS)), INTS)
    rounded = builder.lshr(builder.add(bits, filled(INTS, 0x1000)), filled(INTS, 13))
    sign = builder.and_(builder.lshr(bits, filled(INTS, 16)), filled(INTS, 0x8000))
    llvm.store(builder, address, builder.trunc(builder.or_(rounded, sign), SHORTS))


@inline
def first_lanes(count: int) -> Any:
    """A mask of the lanes below `count`."""
    return greater_ints(splat_int(count), lane_numbers())


@inline
def load_part(source: int, first: int, size: int) -> Any:
    """Of `size` floats, the 16 from `first` on, with zeros beyond the last."""
    return select(first_lanes(size - first), load(source + 4 * first), splat(0.0))


# Adding this leaves a float's nearest integer in the low bits of its mantissa.
ROUNDER = np.float32(1.5 * 2**23)


@inline
def exp(x: Any) -> Any:
    """Within 3e-7 relative, for x up to 88. Below -87 it is exactly 0; NaN stays NaN."""
    shifted = fma(x, splat(1.4426950408889634), splat(ROUNDER))
    twos = shifted - splat(ROUNDER)
    # ln 2 in two parts, the first short enough for an exact product.
    rest = fma(twos, splat(2.12194440e-4), fma(twos, splat(-0.693359375), x))
    series = fma(splat(1 / 720), rest, splat(1 / 120))
    series = fma(fma(series, rest, splat(1 / 24)), rest, splat(1 / 6))
    series = fma(fma(fma(series, rest, splat(0.5)), rest, splat(1.0)), rest, splat(1.0))
    power = as_floats((as_ints(shifted) + splat_int(127)) << splat_int(23))
    return select(greater(splat(-87.0), x), splat(0.0), series * power)


# The coefficients of 2**x for x from -0.5 to 0.5, times 2**63.
_X4, _X3, _X2, _X1, _X0 = (2.0**63 * each for each in (0.00958285, 0.05590643, 0.24024099, 0.69312419, 1))


@inline
def rough_exp(x: Any) -> Any:
    """Within 4e-6 relative, for x from -44 to 0. Below -44.1 it is exactly 0; NaN stays NaN.

    It ends that early so that its results, even when scaled down, are never slow subnormal floats.
    """
    x, log2_e, rounder = maximum(splat(-44.3), x), splat(1.4426950408889634), splat(ROUNDER + 64)
    shifted = fma(x, log2_e, rounder)  # its low bits become a float's exponent field, in which 0 means zero
    rest = fma(x, log2_e, rounder - shifted)
    series = fma(
        fma(fma(fma(splat(_X4), rest, splat(_X3)), rest, splat(_X2)), rest, splat(_X1)), rest, splat(_X0)
    )
    return series * as_floats(as_ints(shifted) << splat_int(23))
