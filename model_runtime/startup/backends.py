"""Chooses a backend and builds its decoder, on one rank or several. Only the chosen one is imported."""

import os
from collections.abc import Callable
from dataclasses import replace

from model_runtime.errors import StartError
from model_runtime.models.loading import Checkpoint
from model_runtime.options import RuntimeOptions
from model_runtime.parallel.decoder import GroupDecoder
from model_runtime.parallel.rank import GroupPlan
from model_runtime.startup.host import has_gpu
from slotwise_kernels.backend import Decoder, DecoderOptions, RankDecoder
from slotwise_kernels.deferred import torch
from slotwise_kernels.layers.spec import DecoderSpec, WeightFormat, Weights
from slotwise_kernels.layers.splitting import Indivisible, possible_splits, split
from slotwise_kernels.progress import Progress


def choose_kernels(options: RuntimeOptions) -> str:
    asked = options.kernels
    if asked == "gpu" and not has_gpu() and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartError("--kernels gpu needs an NVIDIA GPU and a CUDA build of PyTorch, and finds no GPU")
    kernels = ("gpu" if has_gpu() else "cpu") if asked == "auto" else asked
    if kernels == "cpu" and (ranks := options.tensor_parallel_size) > 1:
        raise StartError(
            f"--tensor-parallel-size {ranks} needs {ranks} GPUs. On a CPU only 1 works, since one rank "
            "uses all cores; --kernels reference runs several, for tests"
        )
    return kernels


def default_weights(checkpoint: Checkpoint, kernels: str) -> WeightFormat:
    return "published" if checkpoint.is_quantized else "bf16" if kernels == "gpu" else "int8"


def check_ranks(options: RuntimeOptions, spec: DecoderSpec, kernels: str) -> None:
    """Raises StartError with the sizes that would work. It needs no weights."""
    ranks, most = options.tensor_parallel_size, None
    if ranks == 1:
        return
    if _uses_nccl(options, kernels):
        most = torch.cuda.device_count()
    try:
        split(spec, ranks)
    except Indivisible as error:
        problem = f"does not divide the model's {error}"
    else:
        if most is None or ranks <= most:
            return
        problem = f"needs {ranks} GPUs, and this replica has {most}"
    sizes = ", ".join(str(size) for size in possible_splits(spec) if size <= (most or size))
    raise StartError(f"--tensor-parallel-size {ranks} {problem}; these sizes would work: {sizes}")


def open_decoder(
    options: RuntimeOptions, checkpoint: Checkpoint, kernels: str, chosen: DecoderOptions, progress: Progress
) -> Decoder:
    """Raises BackendError."""
    spec, ranks = checkpoint.spec, options.tensor_parallel_size
    if kernels == "cpu":
        from slotwise_kernels.cpu.decoder import CpuDecoder

        return CpuDecoder(spec, checkpoint.weights, chosen, progress)
    if ranks == 1:
        return _torch_decoder(kernels)(spec, checkpoint.weights, chosen, progress)
    environments: list[dict[str, str]] = [{} for _ in range(1, ranks)]
    if nccl := _uses_nccl(options, kernels):
        # Each rank uses the first GPU that it sees. NCCL needs to see the others too, to copy directly.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
        environments = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[n:] + gpus[:n])} for n in range(1, ranks)]
    # A CUDA graph cannot hold gloo's collectives, which pass through the host.
    chosen = replace(chosen, threads=max(chosen.threads // ranks, 1), cuda_graphs=chosen.cuda_graphs and nccl)
    plan = GroupPlan(spec, ranks, "nccl" if nccl else "gloo", _torch_decoder(kernels), chosen)
    return GroupDecoder(plan, checkpoint, environments, progress)


def _uses_nccl(options: RuntimeOptions, kernels: str) -> bool:
    """With a fraction of a GPU all ranks share it, which NCCL refuses. Only tests ask for that."""
    return kernels == "gpu" and torch.cuda.is_available() and options.gpu_fraction == 1


def _torch_decoder(kernels: str) -> Callable[[DecoderSpec, Weights, DecoderOptions, Progress], RankDecoder]:
    if kernels == "reference":
        from slotwise_kernels.reference.decoder import ReferenceDecoder

        return ReferenceDecoder
    try:
        from slotwise_kernels.gpu.decoder import GpuDecoder
    except ImportError as error:
        raise StartError(f"The GPU kernels need Triton, which cannot be imported: {error}") from error
    return GpuDecoder
