"""What the model's Triton kernels share.

Triton compiles a kernel anew for each value of a constexpr, and for each integer argument according
to whether it is 1 or a multiple of 16. To keep the variants few, only tile shapes are constexprs;
switches are plain integers, and whatever varies between steps is declared `unspecialized`. A switch
is 0 or 1 and turns a mask off by multiplying its bound, since the interpreter cannot widen a scalar
comparison to a mask.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
HEAD_DIMS = (64, 128, 256)  # a head is padded to the next of these
_WIDEN_OPERANDS = tl.constexpr(INTERPRETED)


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


@kernel()
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b on tensor cores; float32 operands keep their precision by taking three passes."""
    if _WIDEN_OPERANDS:  # the interpreter would multiply bfloat16's bit patterns
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:  # noqa: SIM108 (resolved while compiling)
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total
