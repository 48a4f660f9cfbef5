"""The scheduler's decisions for one step, as data."""

from dataclasses import dataclass, field

from model_runtime.engine.sequence import Sequence


@dataclass(slots=True)
class Assignment:
    """Evaluate a sequence's positions from `start` before `end`, and then its `drafts`."""

    sequence: Sequence
    start: int
    end: int
    drafts: list[int] = field(default_factory=list)
    # Set on launch. Its draws are those that score the prompt, then those for new tokens.
    num_scores: int = 0
    num_draws: int = 0
    error: str | None = None  # why it was left out of the launch


@dataclass(slots=True)
class StepPlan:
    """No sequence appears twice, and each already holds the blocks that it will write to."""

    decodes: list[Assignment]  # of one position each, drafts aside
    prompts: list[Assignment]

    @property
    def assignments(self) -> list[Assignment]:
        return self.decodes + self.prompts
