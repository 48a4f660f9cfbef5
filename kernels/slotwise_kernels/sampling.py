"""A sampler's input and output, the same for every backend.

Backends hold a candidate's logit as a float32 and the product of all temperatures so far as a separate
factor. A temperature therefore never rounds two logits into a tie, and never overflows one.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Edits clamp logits to plus or minus this. A model's logit below that range is a ban, and above it an error.
LOGIT_LIMIT = 2.0**100
# The product of all temperatures is capped at this, and counts as 0 below 1 / TEMPERATURE_LIMIT.
TEMPERATURE_LIMIT = 2.0**40
LOWEST_LOGPROB = -9999.0
MIROSTAT_SAMPLE = 100  # the likeliest tokens, from which version 1 estimates Zipf's exponent
TAIL_FREE_FLAT = 1e-6  # second differences that sum to less count as uniform
DRAW_PURPOSE = 0  # the random stream of the final draw; each XTC stage names another

NOT_FINITE = "the model produced logits that are NaN or infinite"
NO_TOKEN_LEFT = "no token is left after the grammar, logit_bias, bad_words, ignore_eos and min_tokens"


class Kind(IntEnum):
    """What a stage does. The comments name its parameters."""

    PENALTIES = 0  # repeat, frequency, presence; on `Draw.seen`
    DRY = 1  # subtracts `Draw.repeats`
    TEMPERATURE = 2  # temperature, dynamic range, dynamic exponent
    TOP_N_SIGMA = 3  # n
    TOP_K = 4  # k
    TFS_Z = 5  # z
    TYP_P = 6  # mass
    TOP_P = 7  # mass
    MIN_P = 8  # ratio, above 0
    XTC = 9  # probability, threshold, purpose of its random stream
    MIROSTAT_1 = 10  # tau, eta; with `Draw.mirostat_mu`, and last in its chain
    MIROSTAT_2 = 11  # likewise


class Stage(NamedTuple):
    """One stage of a chain. `Kind` names its parameters, whose magnitudes are at most LOGIT_LIMIT."""

    kind: Kind
    first: float = 0.0
    second: float = 0.0
    third: float = 0.0


@dataclass(frozen=True)
class Chain:
    """A request's sampler stages and options, which all its draws share."""

    stages: tuple[Stage, ...] = ()
    min_keep: int = 1  # at least 1
    top_logprobs: int | None = None  # None reports no log probabilities
    post_sampling: bool = False  # report those of the final distribution, not the model's

    @cached_property
    def packed(self) -> bytes:
        """As the fused samplers read it: four int32, then four float64 for each stage."""
        top = -1 if self.top_logprobs is None else self.top_logprobs
        head = struct.pack("4i", len(self.stages), self.min_keep, top, self.post_sampling)
        return head + b"".join(struct.pack("4d", *stage) for stage in self.stages)


class Edits(NamedTuple):
    """A sparse vector over the vocabulary: distinct tokens in any order. Contiguous, and never modified."""

    tokens: NDArray[np.int32]
    values: NDArray[np.float32]


@dataclass(slots=True)
class Draw:
    """Everything that a sampler needs to pick one token from a row of logits."""

    seed: int
    choice: int
    position: int  # in the output
    chain: Chain = Chain()
    bias: Edits | None = None  # added first; -inf bans
    mask: bytes | None = None  # bit t % 8 of byte t // 8 allows token t; whole 32-bit words
    seen: Edits | None = None  # all get the repeat penalty; values are the counts for the other two
    repeats: Edits | None = None  # what DRY subtracts
    mirostat_mu: float | None = None  # before this draw
    scored_token: int | None = None  # draw nothing: report the model's log probability of this token
    dead_end: str = NO_TOKEN_LEFT  # the error to report if `mask` and `bias` leave no token


@dataclass(slots=True)
class Drawn:
    """One draw's result."""

    token: int
    logprob: float = 0.0  # only if asked for
    top: tuple[tuple[int, float], ...] = ()  # (token, log probability), likeliest first
    mirostat_mu: float | None = None  # after this draw
    error: str | None = None  # why there is no token; fails that request alone
    candidates: int = 0  # how many tokens were left after the last stage


def next_mu(draw: Draw, final_logprob: float) -> float | None:
    """Mirostat's `mu`, once a token with this log probability in the final distribution is drawn."""
    if draw.mirostat_mu is None:
        return None
    _, tau, eta, _ = draw.chain.stages[-1]
    surprise_bits = -final_logprob / 0.6931471805599453
    return min(max(draw.mirostat_mu - eta * (surprise_bits - tau), -LOGIT_LIMIT), LOGIT_LIMIT)
