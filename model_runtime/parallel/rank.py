"""One rank's decoder, and the calls that rank 0 makes on every rank, itself included."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from model_runtime.models.loading import Checkpoint
from model_runtime.parallel.weights import RankWeights
from slotwise_kernels.backend import DecoderOptions, RankDecoder
from slotwise_kernels.batch import PoolPart
from slotwise_kernels.layers.collectives import Collectives
from slotwise_kernels.layers.spec import Adapter, DecoderSpec, Weights
from slotwise_kernels.layers.splitting import split
from slotwise_kernels.progress import Progress, no_progress


@dataclass(frozen=True, slots=True)
class GroupPlan:
    """What all ranks are built from. It is pickled."""

    spec: DecoderSpec  # of the whole model
    size: int
    backend: str  # of the collectives
    decoder_class: Callable[[DecoderSpec, Weights, DecoderOptions, Progress], RankDecoder]
    options: DecoderOptions


class Rank:
    decoder: RankDecoder

    def load(
        self, plan: GroupPlan, number: int, checkpoint: Checkpoint, progress: Progress = no_progress
    ) -> None:
        part = split(plan.spec, plan.size)
        self._backend = plan.backend
        self.collectives = Collectives(number, plan.size, fixed_order=plan.options.deterministic)
        weights = RankWeights(checkpoint.weights, plan.spec, part, number)
        options = replace(plan.options, collectives=self.collectives)
        self.decoder = plan.decoder_class(part, weights, options, progress)

    def load_again(self, plan: GroupPlan, number: int, reopen: Callable[[], Checkpoint]) -> None:
        self.load(plan, number, reopen())

    def join(self, rendezvous: Path) -> None:
        self.collectives.join(rendezvous, self._backend)

    def free_bytes(self) -> int:
        return self.decoder.free_bytes()

    def allocate(self, num_blocks: int, num_sliding_blocks: int | None, num_states: int) -> None:
        self.decoder.allocate(num_blocks, num_sliding_blocks, num_states)

    def read_entry(self, parts: Sequence[PoolPart], entry: int) -> NDArray[np.uint8]:
        return self.decoder.read_entry(parts, entry)

    def write_entry(self, parts: Sequence[PoolPart], entry: int, content: NDArray[np.uint8]) -> None:
        self.decoder.write_entry(parts, entry, content)

    def stage_adapter(self, adapter: Adapter) -> None:
        """Adapters are read one at a time, so the next `add_adapter` means this one."""
        self._staged = self.decoder.prepare_adapter(adapter)

    def add_adapter(self, name: str) -> int:
        adapter, self._staged = self._staged, Adapter({})
        return self.decoder.add_adapter(name, adapter)

    def remove_adapter(self, name: str) -> None:
        self.decoder.remove_adapter(name)
