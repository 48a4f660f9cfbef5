"""The reference backend: plain PyTorch on the CPU, for checking the others and for finding faults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.backend import DecoderOptions, StatesReader
from slotwise_kernels.batch import Chunk, PoolPart
from slotwise_kernels.layers.model import TorchModel
from slotwise_kernels.layers.ops import FP8
from slotwise_kernels.layers.pool import PoolSize, new_pool, pool_bytes, read_entry, write_entry
from slotwise_kernels.layers.spec import Adapter, DecoderSpec, Weights
from slotwise_kernels.layers.step_tensors import step_tensors
from slotwise_kernels.progress import Progress, no_progress
from slotwise_kernels.reference import ops
from slotwise_kernels.reference.sampler import sample
from slotwise_kernels.sampling import Draw, Drawn


@dataclass(frozen=True, slots=True)
class _FinishedStep:
    hidden: Tensor
    rows: Tensor
    drawn: list[Drawn]

    def result(self) -> list[Drawn]:
        return self.drawn

    def logits(self, output: int) -> NDArray[np.float32]:
        return self.rows[output].numpy().copy()

    def states(self) -> StatesReader:
        return self.hidden.numpy


class ReferenceDecoder:
    """Implements `backend.RankDecoder`. It computes in float32, on weights rounded to the format."""

    overlaps = False
    announce: Callable[[Sequence[Chunk]], None] | None = None

    def __init__(
        self, spec: DecoderSpec, weights: Weights, options: DecoderOptions, progress: Progress = no_progress
    ) -> None:
        torch.set_num_threads(options.threads)
        self._spec, self._options = spec, options
        self._model = TorchModel(
            spec, weights, ops, options.weights, torch.device("cpu"), progress, options.collectives
        )
        self._dtype = (
            FP8 if options.small_cache else torch.float32 if options.weights == "fp32" else torch.float16
        )
        self._pool: list[Tensor] = []
        self._adapters: dict[str, Adapter] = {}
        self.weight_bytes = self._model.weight_bytes
        self.block_bytes = pool_bytes(spec, PoolSize(blocks=1, sliding_blocks=1), self._dtype)
        self.sliding_block_bytes = pool_bytes(spec, PoolSize(sliding_blocks=1), self._dtype)
        self.state_bytes = pool_bytes(spec, PoolSize(states=1), self._dtype)

    def free_bytes(self) -> int:
        import psutil  # a bare GPU machine, which runs this backend in its tests, may lack it

        spec, options = self._spec, self._options
        # The scores of a full step over a long context, in the copies that attention makes of them.
        scores = 4 * options.max_step_tokens * spec.num_heads * min(spec.trained_tokens, 8192)
        step_bytes = 4 * (scores + 2 * options.max_step_outputs * spec.vocab_size)
        return max(0, int(psutil.virtual_memory().available) - step_bytes)

    def allocate(self, num_blocks: int, num_sliding_blocks: int | None = None, num_states: int = 0) -> None:
        size = PoolSize.of(num_blocks, num_sliding_blocks, num_states)
        self._pool = new_pool(self._spec, size, self._dtype, torch.device("cpu"))

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> _FinishedStep:
        if self.announce:
            self.announce(chunks)
        hidden, logits = self._forward(chunks)
        return _FinishedStep(hidden, logits, sample(logits.float().numpy(), draws) if draws else [])

    def follow(self, step: Sequence[Chunk]) -> None:
        self._forward(step)

    @torch.no_grad()
    def _forward(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
        step = step_tensors(chunks, self._spec.kinds, "cpu", self._adapters)
        hidden = self._model.forward(step, self._pool)[step.output_rows]
        return hidden, self._model.logits(hidden)

    def read_entry(self, parts: Sequence[PoolPart], entry: int) -> NDArray[np.uint8]:
        return read_entry(self._spec, self._pool, parts, entry)

    def write_entry(self, parts: Sequence[PoolPart], entry: int, content: NDArray[np.uint8]) -> None:
        write_entry(self._spec, self._pool, parts, entry, content)

    def prepare_adapter(self, adapter: Adapter) -> Adapter:
        return adapter

    def add_adapter(self, name: str, adapter: Adapter) -> int:
        matrices = {matrix: (a.float(), b.float()) for matrix, (a, b) in adapter.matrices.items()}
        self._adapters[name] = Adapter(matrices)
        return sum(a.nbytes + b.nbytes for a, b in matrices.values())

    def remove_adapter(self, name: str) -> None:
        self._adapters.pop(name, None)

    def close(self) -> None:
        """It has no threads of its own."""
