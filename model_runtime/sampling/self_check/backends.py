"""Each backend's sampler as a plain function, apart from any model."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.deferred import torch
from slotwise_kernels.reference import sampler as reference
from slotwise_kernels.sampling import Draw, Drawn

SampleFunction = Callable[[NDArray[np.float32], Sequence[Draw]], list[Drawn]]
"""Takes logits [rows, vocab], and a draw for each row."""


def sample_function(kernels: str, vocab_size: int) -> SampleFunction:
    """`kernels` is reference, cpu or gpu. Without a GPU, the last needs Triton's interpreter."""
    if kernels == "cpu":
        from slotwise_kernels.cpu.sampler.fused import CpuSampler

        return CpuSampler(vocab_size, threads=1).sample
    if kernels == "gpu":
        from slotwise_kernels.gpu.sampler.fused import GpuSampler

        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        sampler = GpuSampler(vocab_size, 16, device)
        return lambda logits, draws: sampler.launch(torch.tensor(logits, device=device), draws).result()
    return reference.sample
