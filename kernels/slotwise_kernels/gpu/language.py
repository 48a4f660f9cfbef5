"""What the model's Triton kernels share.

Triton compiles a kernel anew for each value of a constexpr, and for each integer argument according
to whether it is 1 or a multiple of 16. So that a start can compile every variant, constexprs hold only
tile shapes and facts of the model, and whatever varies between steps is declared `unspecialized`. A
run-time switch is 0 or 1 and turns a mask off by multiplying its bound, since the interpreter cannot
widen a scalar comparison to a mask.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED: bool = triton.knobs.runtime.interpret
HEAD_DIMS = (64, 128, 256, 512)  # a head is padded to the next of these
_INTERPRETED = tl.constexpr(INTERPRETED)


def kernel(*unspecialized: str) -> Callable[[Callable[..., object]], Any]:
    """`triton.jit`, with a type."""
    return lambda function: triton.jit(function, do_not_specialize=unspecialized)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def padded_head_dim(head_dim: int) -> int:
    return next(size for size in HEAD_DIMS if size >= head_dim)


@functools.cache
def absent(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands in for a tensor that the kernel is told not to read; None would make another variant."""
    return torch.zeros(1, dtype=dtype, device=device)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


@functools.cache
def early_launch() -> bool:
    """The value for `launch_pdl`: from Hopper on, a kernel may start while the one before it still runs.

    That hides the launch gaps between a decode step's small kernels. Such a kernel calls `await_inputs`.
    """
    return not INTERPRETED and bool(cuda_capability_geq(9, 0))


@functools.cache
def has_fp8() -> bool:
    """Whether tensor cores multiply FP8, as they do from Ada on."""
    return INTERPRETED or bool(cuda_capability_geq(8, 9))


def fp8_as_bytes(tensor: Tensor) -> Tensor:
    """Triton refuses FP8 arguments on Ampere, so kernels take their bytes."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


@kernel()
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """The bytes of E4M3 values -> float32."""
    if not _INTERPRETED and cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # in a float16's places, the bits read as the value over 256
        wide = codes.to(tl.uint16)
        values = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@kernel()
def to_fp8(x: tl.tensor) -> tl.tensor:
    """Floats -> the bytes of the nearest E4M3 values, up to the largest."""
    x = x.to(tl.float32)
    size = tl.where(tl.abs(x) < 448.0, tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last place is worth 2 ** -9
    return (tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 128, 0)).to(tl.uint8)


@kernel()
def await_inputs() -> None:
    """Wait until the kernel before has ended, then let the next one start (programmatic dependent launch).

    Every program must call this, and before it may only read what is older than the kernel before.
    """
    if not _INTERPRETED:  # noqa: SIM102 (resolved while compiling)
        if cuda_capability_geq(9, 0):
            gdc_wait()
            gdc_launch_dependents()


@kernel()
def prefetch(pointers: tl.tensor) -> None:
    """Ask for these cache lines, where a kernel can start before its inputs are ready."""
    if not _INTERPRETED:  # noqa: SIM102 (resolved while compiling)
        if cuda_capability_geq(9, 0):
            code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
            tl.inline_asm_elementwise(code, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@kernel()
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 80.0)))


@kernel()
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on tensor cores; float32 operands keep their precision by taking three passes."""
    if _INTERPRETED:  # the interpreter would multiply bfloat16's bit patterns
        b = b.to(tl.float32)
    a = a.to(b.dtype)
    if a.dtype == tl.float32:  # noqa: SIM108 (resolved while compiling)
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total
