"""Compile the CPU kernels beside a model's download."""

import contextlib
import shutil
from collections.abc import Iterable

from model_runtime.startup.host import allowed_cores
from serve_app.config.server import ModelConfig
from slotwise_kernels.cpu.precompile import precompiling


def compiling_ahead(models: Iterable[ModelConfig]) -> contextlib.AbstractContextManager[None]:
    if any(map(_may_use_cpu_kernels, models)):
        return precompiling(allowed_cores())
    return contextlib.nullcontext()


def _may_use_cpu_kernels(model: ModelConfig) -> bool:
    """A guess, made before PyTorch is imported and the model downloaded. A wrong one only wastes time."""
    return model.kernels == "cpu" or (model.kernels == "auto" and not shutil.which("nvidia-smi"))
