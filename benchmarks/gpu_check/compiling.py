"""Compiles kernels for a GPU that need not be there, and reads what the compiler made of them."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


def compile_instead_of_launching(capability: int) -> dict[str, Any]:
    """From now on a launch in this process stops once Triton has specialized and compiled its kernel.

    Returns a dict that collects the launched variants, by their hash. They also go to Triton's cache.
    """
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled, run = {}, JITFunction.run

    def compile_only(self: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    return compiled


def stack_bytes(kernel: Any) -> int:
    """What each thread keeps in memory for want of registers."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        [count] = re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True))
    return int(count)
