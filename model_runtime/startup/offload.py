"""Opens the lower tiers of the prompt cache."""

import logging
import sys
from hashlib import sha256
from pathlib import Path

import slotwise_kernels
from model_runtime.engine.kv.offload.folder import FolderTier
from model_runtime.engine.kv.offload.tiers import HostTier, Tier
from model_runtime.models.files import as_start_error
from model_runtime.models.loading import Checkpoint
from model_runtime.options import RuntimeOptions
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.deferred import torch

logger = logging.getLogger(__name__)


def open_tiers(
    options: RuntimeOptions, checkpoint: Checkpoint, kernels: str, decoder: DecoderOptions
) -> list[Tier]:
    """Fastest first. Raises StartError."""
    tiers: list[Tier] = []
    if options.kv_offload_mb and kernels == "gpu":
        tiers.append(HostTier(options.kv_offload_mb * 2**20))
    elif options.kv_offload_mb:
        logger.warning("--kv-offload-mb is ignored: the pool is in main memory already, so raise --kv-tokens")
    if folder := options.kv_offload_dir:
        with as_start_error(f"cannot keep blocks in {folder}"):
            identity = cache_identity(checkpoint, kernels, decoder, options.tensor_parallel_size)
            tiers.append(FolderTier(folder, options.kv_offload_dir_mb * 2**20, options.model, identity))
    return tiers


def cache_identity(checkpoint: Checkpoint, kernels: str, decoder: DecoderOptions, ranks: int = 1) -> str:
    """All that a block's bytes depend on besides its key.

    The spec has the rotation, which a window can change.
    """
    code = sha256()
    for path in sorted(Path(slotwise_kernels.__file__).parent.rglob("*")):
        if path.suffix in (".py", ".json"):
            code.update(path.read_bytes())
    formats = decoder.weights, decoder.small_cache, decoder.deterministic, ranks
    return repr(
        (
            checkpoint.weights.fingerprint,
            checkpoint.spec,
            formats,
            kernels,
            code.hexdigest(),
            _processor(kernels),
        )
    )


def _processor(kernels: str) -> object:
    """The instruction set, and the version of the compiler for it."""
    if kernels == "cpu":
        from slotwise_kernels.cpu.target import host

        return host().triple, sorted(host().features), sys.modules["numba"].__version__
    if kernels == "gpu" and torch.cuda.is_available():
        return torch.cuda.get_device_name(), torch.__version__, sys.modules["triton"].__version__
    return torch.backends.cpu.get_cpu_capability(), torch.__version__
