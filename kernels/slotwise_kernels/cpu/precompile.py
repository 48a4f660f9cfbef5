"""Compile the two large kernels ahead of a first start, side by side in processes of their own.

A replica that needs one meanwhile waits for its entry's lock, and then reads it from the cache.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from slotwise_kernels.cpu.cache_folder import cache_root
from slotwise_kernels.cpu.source_key import source_key

_KERNELS = {
    "slotwise_kernels.cpu.step": "compiled_step",
    "slotwise_kernels.cpu.sampler.fused": "compiled_sampler",
}


@contextlib.contextmanager
def precompiling() -> Iterator[None]:
    """Leaving the context ends what is still running. The replica meets any failure, and reports it."""
    with contextlib.ExitStack() as running:
        for module, function in _KERNELS.items():
            folder = cache_root() / "kernels" / source_key(module)
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                if os.access(folder, os.W_OK) and not any(folder.rglob("*.nbc")):
                    command = [sys.executable, "-P", "-c", f"import {module}; {module}.{function}()"]
                    quiet = subprocess.DEVNULL
                    process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
                    running.enter_context(process)
                    running.callback(process.kill)
        yield
