"""Atomics and system calls for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types

from slotwise_kernels.cpu import llvm
from slotwise_kernels.cpu.llvm import I32, I64
from slotwise_kernels.cpu.simd import operation
from slotwise_kernels.cpu.target import host

_INT = types.int64


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


load_acquire = operation(_INT, _INT)(lambda b, at: b.load_atomic(_word(b, at), "acquire", 8))
store_release = operation(types.void, _INT, _INT)(
    lambda b, at, new: b.store_atomic(new, _word(b, at), "release", 8)
)
fetch_add = operation(_INT, _INT, _INT)(
    lambda b, at, step: b.atomic_rmw("add", _word(b, at), step, "acq_rel")
)
compare_and_swap = operation(types.boolean, _INT, _INT, _INT)(
    lambda b, at, old, new: b.extract_value(b.cmpxchg(_word(b, at), old, new, "acq_rel", "acquire"), 1)
)

sleep_microseconds = operation(types.void, types.int32)(lambda b, count: llvm.call(b, "usleep", I32, count))
read_bytes = operation(_INT, types.int32, _INT, _INT)(lambda b, *values: llvm.call(b, "read", I64, *values))
write_bytes = operation(_INT, types.int32, _INT, _INT)(lambda b, *values: llvm.call(b, "write", I64, *values))


@operation(types.void)
def pause(builder: Any) -> None:
    if host().is_x86:
        llvm.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif host().is_arm:
        llvm.call(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))


@operation(types.void, _INT, _INT, _INT, _INT)
def call_task(builder: Any, address: Any, *arguments: Any) -> None:
    """Call a `jit.task_function` by its address."""
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), arguments)


@operation(types.void, *[_INT] * 6)
def call_kernel(builder: Any, address: Any, *arguments: Any) -> None:
    """Call a `jit.step_kernel`, or a kernel of `records.TILES`, by its address."""
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * 5).as_pointer()), arguments)
