"""The scheduler's decisions for one step, as data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from model_runtime.engine.sequence import Sequence
from slotwise_kernels.sampling import Draw


class Prefill(NamedTuple):
    """Evaluate the positions [start, end) of a prompt, or of a sequence that is being recomputed."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # the positions whose next prompt token gets a log probability
    draws: bool  # whether it reaches the last known token, and so draws a new one

    @property
    def num_outputs(self) -> int:
        return len(self.scored) + self.draws


@dataclass(slots=True)
class StepPlan:
    """No sequence appears twice, and each already holds the blocks that it will write to.

    The step's chunks and outputs are those of `decodes`, and then those of `prefills`.
    """

    decodes: list[Sequence]  # each evaluates its next position and its drafts, and draws after each
    prefills: list[Prefill]
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    errors: dict[Sequence, str] = field(default_factory=dict)  # sequences whose sampler raised an error
    interactive_rows: int = 0  # the decodes that are not flex, if the step has no such prompt or draft
    flex_tokens: int = 0
    draws: dict[Sequence, list[Draw]] = field(default_factory=dict)  # those that were built in the pool
    unsampled: set[Sequence] = field(default_factory=set)  # launched, but their draws came too late

    @property
    def is_empty(self) -> bool:
        return not self.decodes and not self.prefills

    def costly(self) -> list[Sequence]:
        """The sequences that draw, and whose draws can take long to build."""
        drawing = self.decodes + [prefill.sequence for prefill in self.prefills if prefill.draws]
        return [sequence for sequence in drawing if sequence.sampler.is_costly]

    def first_draws(self) -> dict[Sequence, int]:
        """For each sequence that draws, the index of its first draw among the step's outputs."""
        places, outputs = {}, 0
        for sequence in self.decodes:
            places[sequence] = outputs
            outputs += 1 + len(self.drafts.get(sequence, ()))
        for prefill in self.prefills:
            outputs += prefill.num_outputs
            if prefill.draws:
                places[prefill.sequence] = outputs - 1
        return places

    def set_draws(self, sequence: Sequence, draws: list[Draw]) -> None:
        """Drafts without a draw, which a grammar forbids, are dropped."""
        self.draws[sequence] = draws
        if sequence in self.drafts:
            del self.drafts[sequence][max(len(draws) - 1, 0) :]

    def leave_out(self, sequence: Sequence) -> None:
        """Take out the position at which a sequence would draw."""
        self.drafts.pop(sequence, None)
        if sequence in self.decodes:
            self.decodes.remove(sequence)
        shortened = [
            prefill._replace(end=prefill.end - 1, draws=False) if prefill.sequence is sequence else prefill
            for prefill in self.prefills
        ]
        self.prefills = [prefill for prefill in shortened if prefill.start < prefill.end]
