"""How our Numba functions are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

from slotwise_kernels.cpu.compile_cache import compile_cached
from slotwise_kernels.cpu.source_key import source_key

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: a fixed order of float operations is what makes a row independent of its batch.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def helper(function: Function) -> Function:
    """A function that only other compiled functions call."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A helper that LLVM always merges into its caller, so that constant arguments fold."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def task_function(function: Callable[[int, int, int], None]) -> Any:
    """Compile `function(argument, task, thread)` for the thread pool; the result has an `address`."""
    return _cached(partial(numba.cfunc, "void(int64, int64, int64)", error_model="numpy"), function)


def step_kernel(function: Callable[[int, int, int, int, int], None]) -> Any:
    """Compile `function(state, op, task, num_tasks, thread)`, of which the first two are addresses."""
    signature = "void(int64, int64, int64, int64, int64)"
    return _cached(partial(numba.cfunc, signature, error_model="numpy"), function)


def entry_point(function: Function, signature: str) -> Function:
    """Compile a function that Python calls, and that runs without the GIL."""
    compiler = partial(numba.njit, signature, nogil=True, error_model="numpy")
    return cast(Function, _cached(compiler, function))


def _cached(compiler: Callable[..., Any], function: Any) -> Any:
    return compile_cached(source_key(function.__module__), lambda cache: compiler(cache=cache)(function))
