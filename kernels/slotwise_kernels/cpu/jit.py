"""How our Numba functions are compiled, and where the machine code is kept."""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: a fixed order of float operations is what makes a row independent of its batch.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def cache_root() -> Path:
    """Holds compiled kernels and packed weights; all of it can be deleted."""
    if chosen := os.environ.get("SLOTWISE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotwise"


def helper(function: Function) -> Function:
    """A function that only other compiled functions call."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A helper that LLVM always merges into its caller, so that constant arguments fold."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def task_function(function: Callable[[int, int, int], None], *sources: str) -> Any:
    """Compile `function(argument, task, thread)` for the thread pool; the result has an `address`.

    `sources` are glob patterns, relative to this folder, of all files that it draws code or constants from.
    """
    return _cached(
        numba.cfunc("void(int64, int64, int64)", cache=True, error_model="numpy"), function, sources
    )


def entry_point(function: Function, signature: str, *sources: str) -> Function:
    """Compile a function that Python calls, and that runs without the GIL."""
    compiler = numba.njit(signature, cache=True, nogil=True, error_model="numpy")
    return cast(Function, _cached(compiler, function, sources))


def _cached(compiler: Callable[[Any], Any], function: Any, sources: tuple[str, ...]) -> Any:
    # Numba notices changes to a function's own file only, and would serve stale callees.
    here = Path(__file__).parent
    digest = hashlib.sha256()
    for pattern in ("jit.py", *sources):
        for path in sorted(here.glob(pattern)):
            digest.update(path.read_bytes())
    folder, previous = cache_root() / "kernels" / digest.hexdigest()[:16], numba.config.CACHE_DIR
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = cleanup.enter_context((folder / "lock").open("w"))
        except OSError as error:
            logger.warning(
                "cannot cache compiled kernels (%s); set SLOTWISE_CACHE_DIR to a writable folder", error
            )
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        else:
            fcntl.flock(lock, fcntl.LOCK_EX)  # replicas that start together compile once
        numba.config.CACHE_DIR = str(folder)
        cleanup.callback(setattr, numba.config, "CACHE_DIR", previous)
        return compiler(function)
