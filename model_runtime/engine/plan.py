"""The scheduler's decisions for one step, as data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from model_runtime.engine.sequence import Sequence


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
