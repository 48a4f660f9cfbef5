"""A request's window: which tokens it drops, and when."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ContextPolicy:
    """Already clamped. What is dropped depends on position alone, so a replay writes the same keys."""

    n_ctx: int
    n_keep: int
    n_discard: int
    shift: bool = True
    group: int = 1  # Self-Extend's G
    neighbours: int = 0  # Self-Extend's w; 0 when G is 1

    def shifts(self, position: int) -> int:
        """How many shifts precede the query at `position`."""
        return 0 if position < self.n_ctx else (position - self.n_ctx) // self.n_discard + 1

    def dropped(self, position: int) -> int:
        return self.shifts(position) * self.n_discard

    def next_shift(self, position: int) -> int:
        """The first position after `position` that has dropped more."""
        return self.n_ctx + self.dropped(position)
