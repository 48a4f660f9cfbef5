"""The expected time and tokens of a step, as drafts are added to it."""

from dataclasses import dataclass

MAX_DRAFTS = 15
LOWEST_CHANCE = 0.3
MARGIN = 1.1  # a row must be expected to earn this many times its cost


@dataclass(slots=True)
class Tally:
    step_s: float
    tokens: float
    row_s: float
    spare_rows: int

    def pays(self, tokens: float, rows: int, more_s: float = 0.0) -> bool:
        """Whether so many more expected tokens are worth these rows, and `more_s` beside them."""
        cost_s = rows * self.row_s + more_s
        return self.spare_rows > 0 and tokens * self.step_s > MARGIN * cost_s * self.tokens

    def take(self, chance: float) -> bool:
        """Add a draft, if it is worth its row."""
        if chance < LOWEST_CHANCE or not self.pays(chance, 1):
            return False
        self.step_s += self.row_s
        self.tokens += chance
        self.spare_rows -= 1
        return True
