"""Compile the kernels ahead of a first start, side by side in processes of their own.

A replica that needs one meanwhile waits for its entry's lock, and then reads it from the cache.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from slotwise_kernels.cpu.cache_folder import cache_root
from slotwise_kernels.cpu.source_key import source_key

# Each module and its function that compiles. The slowest come first, so that the processes get even shares.
KERNELS = {
    "slotwise_kernels.cpu.attention": "compiled_attention",
    "slotwise_kernels.cpu.products": "compiled_products",
    "slotwise_kernels.cpu.row_tasks": "compiled_row_tasks",
    "slotwise_kernels.cpu.sampler.fused": "compiled_sampler",
    "slotwise_kernels.cpu.step": "compiled_step",
}


@contextlib.contextmanager
def precompiling(cores: int) -> Iterator[None]:
    """Leaving the context ends what is still running. The replica meets any failure, and reports it."""
    calls = [f"import {module}; {module}.{name}()" for module, name in KERNELS.items() if _is_wanted(module)]
    with contextlib.ExitStack() as running:
        for first in range(min(cores, len(calls))):
            command, quiet = [sys.executable, "-P", "-c", "; ".join(calls[first::cores])], subprocess.DEVNULL
            with contextlib.suppress(OSError):
                process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
                running.enter_context(process)
                running.callback(process.kill)
        yield


def _is_wanted(module: str) -> bool:
    """Whether the cache lacks this module's kernel, and can take it."""
    folder = cache_root() / "kernels" / source_key(module)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK) and not any(folder.rglob("*.nbc"))
    except OSError:
        return False
