"""A sampler's input and output, the same for every backend."""

from dataclasses import dataclass


@dataclass(slots=True)
class Draw:
    """All that decides one token, given a row of logits."""

    seed: int
    choice: int
    position: int  # in the output


@dataclass(slots=True)
class Drawn:
    """One draw's result."""

    token: int
    logprob: float = 0.0  # only if asked for
    top: tuple[tuple[int, float], ...] = ()  # (token, log probability), likeliest first
    mirostat_mu: float | None = None  # after this draw
    error: str | None = None  # why there is no token; fails that request alone
