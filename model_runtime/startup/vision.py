"""Loads a model's vision tower, if it has one."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from model_runtime.models.vision.layouts import read_vision
from model_runtime.options import RuntimeOptions
from slotwise_kernels.deferred import torch

if TYPE_CHECKING:
    from model_runtime.models.vision.tower import Tower

logger = logging.getLogger(__name__)

GPU_TOWER_BYTES = 2 * 2**30  # left out of the KV pool, for the tower's activations


def load_tower(options: RuntimeOptions, path: Path, on_gpu: bool, threads: int) -> "Tower | None":
    """A tower that cannot be loaded costs only the pictures."""
    if not options.images or (vision := read_vision(path)) is None:
        return None
    from model_runtime.models.vision.tower import Tower  # imports Pillow, and transformers' models

    has_bf16 = on_gpu or torch.cpu.get_capabilities().get("avx512_bf16")
    dtype = torch.bfloat16 if has_bf16 and options.weights != "fp32" else torch.float32
    try:
        return Tower(path, vision, torch.device("cuda" if on_gpu else "cpu"), dtype, threads)
    except Exception as error:
        logger.warning("%s is served without pictures, since its vision tower does not load: %s", path, error)
        return None
