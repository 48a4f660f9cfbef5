"""How our Numba functions are compiled, and the key under which their machine code is cached."""

import ast
import hashlib
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from slotwise_kernels.cpu.compile_cache import compile_cached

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


def entry_point(function: Function, signature: str) -> Function:
    """Compile a function that Python calls, and that runs without the GIL."""
    compiler = partial(numba.njit, signature, nogil=True, error_model="numpy")
    return cast(Function, _cached(compiler, function))


def source_key(module: str) -> str:
    """A hash of a module's source and of all that it imports from its own package, directly or not.

    Numba notices changes to a function's own file only, and would serve stale callees and constants.
    """
    package = module.partition(".")[0]
    root = Path(sys.modules[package].__path__[0]).parent
    sources: dict[str, bytes] = {}
    names = [module]
    while names:
        name = names.pop()
        stem = root.joinpath(*name.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if name == compile_cached.__module__:  # how code is stored does not change the code
            continue
        if name in sources or name.partition(".")[0] != package or not path.exists():
            continue
        sources[name] = path.read_bytes()
        for node in ast.walk(ast.parse(sources[name])):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):  # each name may be a submodule
                parent = ".".join(path.relative_to(root).parent.parts)
                origin = resolve_name("." * node.level + (node.module or ""), parent)
                names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def _cached(compiler: Callable[..., Any], function: Any) -> Any:
    return compile_cached(source_key(function.__module__), lambda cache: compiler(cache=cache)(function))
