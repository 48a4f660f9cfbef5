"""The scheduler's decisions for one step, as data."""

from collections import abc
from dataclasses import dataclass

from model_runtime.engine.sequence import Sequence


@dataclass(slots=True)
class Assignment:
    """Evaluate a sequence's positions from `start` before `end`, and then its `drafts`.

    Its outputs are those of the `scored` prompt positions, and then `num_draws` for new tokens.
    """

    sequence: Sequence
    start: int
    end: int
    num_draws: int = 1
    scored: range = range(0)
    drafts: abc.Sequence[int] = ()
    error: str | None = None  # set if its sampler could not build the draws

    def set_drafts(self, drafts: abc.Sequence[int]) -> None:
        self.drafts, self.num_draws = drafts, 1 + len(drafts)


@dataclass(slots=True)
class StepPlan:
    """No sequence appears twice, and each already holds the blocks that it will write to."""

    decodes: list[Assignment]  # of one position each, drafts aside; they score nothing, and always draw
    prompts: list[Assignment]  # they have no drafts
    has_drafts: bool = False

    @property
    def assignments(self) -> list[Assignment]:
        return self.decodes + self.prompts
