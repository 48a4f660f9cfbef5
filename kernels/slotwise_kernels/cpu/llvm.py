"""Small helpers for writing LLVM vector IR."""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, LANES)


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


def prefetch(builder: Any, address: Any, offset_bytes: int = 0, locality: int = 3) -> None:
    target = pointer(builder, address, I8, offset_bytes)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(locality), I32(1))
