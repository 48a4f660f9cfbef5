"""Small helpers for writing LLVM vector IR."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
# A float16's bits, moved to a float32's places, read as the value times 2**-112.
HALF_REBIAS = 2.0**112
TO_L1, TO_L2 = 3, 2  # a prefetch's locality, which names the cache that it fills


def filled(vector_type: Any, value: float) -> Any:
    return ir.Constant(vector_type, [value] * vector_type.count)


def pointer(builder: Any, address: Any, pointee: Any, offset_bytes: int = 0) -> Any:
    base = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(builder.gep(base, [I64(offset_bytes)]), pointee.as_pointer())


def load(builder: Any, address: Any, value_type: Any, offset_bytes: int = 0) -> Any:
    return builder.load(pointer(builder, address, value_type, offset_bytes), align=1)


def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, value.type), align=1)


def shuffle(builder: Any, first: Any, lanes: Iterable[int], second: Any = None) -> Any:
    indices = list(lanes)
    mask = ir.Constant(ir.VectorType(I32, len(indices)), indices)
    return builder.shuffle_vector(first, first if second is None else second, mask)


def split(builder: Any, vector: Any, parts: int) -> list[Any]:
    size = vector.type.count // parts
    return [shuffle(builder, vector, range(part * size, (part + 1) * size)) for part in range(parts)]


def join(builder: Any, parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    first, second = join(builder, parts[: len(parts) // 2]), join(builder, parts[len(parts) // 2 :])
    return shuffle(builder, first, range(2 * first.type.count), second)


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return shuffle(builder, single, [0] * lanes)


def call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, first, second, addend)


def widen_bf16(builder: Any, shorts: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(shorts, INTS), filled(INTS, 16)), FLOATS)


def widen_f16(builder: Any, shorts: Any, has_instruction: bool) -> Any:
    if has_instruction:
        return builder.fpext(builder.bitcast(shorts, HALVES), FLOATS)
    bits = builder.shl(builder.sext(shorts, INTS), filled(INTS, 13))
    moved = builder.bitcast(builder.and_(bits, filled(INTS, ~0x70000000)), FLOATS)
    exponent = filled(INTS, 0x1F << 23)
    not_finite = builder.icmp_signed("==", builder.and_(bits, exponent), exponent)
    special = builder.bitcast(builder.or_(bits, filled(INTS, 0xFF << 23)), FLOATS)
    return builder.select(not_finite, special, builder.fmul(moved, filled(FLOATS, HALF_REBIAS)))


def prefetch(builder: Any, address: Any, offset_bytes: int = 0, locality: int = TO_L1) -> None:
    target = pointer(builder, address, I8, offset_bytes)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(locality), I32(1))


def advance(builder: Any, address: Any, index: Any, stride_bytes: int) -> Any:
    return builder.add(address, builder.mul(index, I64(stride_bytes)))


def divide_up(builder: Any, count: Any, unit: int) -> Any:
    return builder.udiv(builder.add(count, I64(unit - 1)), I64(unit))


def spaced(builder: Any, first: Any, stride: Any, count: int) -> list[Any]:
    return [advance(builder, first, stride, index) for index in range(count)]


def fold(
    builder: Any, count: Any, initial: list[Any], step: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """A loop that runs `count` times, at least once, and carries values in registers."""
    entry, body = builder.block, builder.append_basic_block("fold")
    builder.branch(body)
    builder.position_at_end(body)
    index, *carried = [builder.phi(value.type) for value in (I64(0), *initial)]
    results = step(index, list(carried))
    following = builder.add(index, I64(1))
    for phi, before, after in zip((index, *carried), (I64(0), *initial), (following, *results), strict=True):
        phi.add_incoming(before, entry)
        phi.add_incoming(after, builder.block)
    done = builder.append_basic_block("folded")
    builder.cbranch(builder.icmp_signed("<", following, count), body, done)
    builder.position_at_end(done)
    return results
