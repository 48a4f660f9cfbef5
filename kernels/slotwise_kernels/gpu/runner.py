"""Takes chunks to logits without waiting for the device: by a CUDA graph where the step has a bucket."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu.device import Device, Forward
from slotwise_kernels.gpu.step import GpuStep, StepPacker, StepShape
from slotwise_kernels.torch_model import TorchModel

# What the graphs read their step from. Nearly all is for block tables, which may span 30 million
# tokens of context; a step with more runs without a graph.
GRAPH_INPUT_ENTRIES = 2**21


class Runner:
    """One KV pool, and the graphs that have its address built in."""

    def __init__(
        self, model: TorchModel[GpuStep], pool: Tensor, packer: StepPacker, device: Device, max_draws: int
    ) -> None:
        self._model, self._pool, self._packer, self._device = model, pool, packer, device
        self._graph_input = pool.new_zeros(GRAPH_INPUT_ENTRIES, dtype=torch.int64)
        self.drawn = pool.new_zeros(max_draws, dtype=torch.int64)
        self._graphs: dict[StepShape, tuple[GpuStep, Forward]] = {}

    def logits(self, chunks: Sequence[Chunk], adapter_addresses: Mapping[str, int]) -> Tensor:
        """float32 [outputs, vocab], which no later step overwrites."""
        packed = self._packer.pack(chunks, adapter_addresses)
        staged = self._device.stage(packed.data)
        if packed.padded and len(staged) <= len(self._graph_input):
            self._graph_input[: len(staged)].copy_(staged, non_blocking=True)
            step, replay = self._graph(packed.shape)
            hidden = replay()
        else:
            step = self._packer.unpack(packed.shape, staged.to(self._pool.device, non_blocking=True))
            hidden = self._forward(step)
        if not packed.outputs:
            return hidden.new_empty(0, self._model.spec.vocab_size, dtype=torch.float32)
        # The head stays outside the graphs: it is spared the padding, and no graph holds logits.
        return self._model.logits(hidden[step.output_rows[: packed.outputs]])

    def _graph(self, shape: StepShape) -> tuple[GpuStep, Forward]:
        if shape not in self._graphs:
            step = self._packer.unpack(shape, self._graph_input)
            self._graphs[shape] = step, self._device.capture(partial(self._forward, step))
        return self._graphs[shape]

    def _forward(self, step: GpuStep) -> Tensor:
        given = step.token_ids
        token_ids = torch.where(given < 0, self.drawn[(-1 - given).clamp_(min=0)], given)
        return self._model.forward(replace(step, token_ids=token_ids), self._pool)
