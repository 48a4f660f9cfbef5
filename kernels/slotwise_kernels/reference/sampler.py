"""The reference sampler, which defines every stage. It favours clarity: it sorts, and computes in float64.

It is in NumPy, so that checking another sampler against it needs no PyTorch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.philox import uniform
from slotwise_kernels.sampling import (
    DRAW_PURPOSE,
    LOGIT_LIMIT,
    LOWEST_LOGPROB,
    MIROSTAT_SAMPLE,
    NOT_FINITE,
    TAIL_FREE_FLAT,
    TEMPERATURE_LIMIT,
    Draw,
    Drawn,
    Edits,
    Kind,
    Stage,
    next_mu,
)

Array = NDArray[Any]


@dataclass(frozen=True)
class Candidates:
    """The tokens still in play, in order of id. A token's logit counts as `logits * scale`."""

    tokens: Array
    logits: Array  # float64, holding float32 values
    vocab_size: int
    scale: float = 1.0

    def __len__(self) -> int:
        return len(self.tokens)

    def log_weights(self) -> Array:
        """Unnormalized log probabilities, shifted so that the largest is 0."""
        shifted: Array = self.logits - self.logits.max()
        return shifted * self.scale

    def logprobs(self) -> Array:
        log_weights = self.log_weights()
        return log_weights - math.log(np.exp(log_weights).sum())

    def weights(self) -> Array:
        weights: Array = np.exp(self.log_weights())
        return weights

    def ranking(self) -> Array:
        """Indices, likeliest first. Ties go to the lower id."""
        return np.argsort(-self.logits, kind="stable")

    def where(self, kept: Array) -> "Candidates":
        return replace(self, tokens=self.tokens[kept], logits=self.logits[kept])

    def at(self, indices: Array) -> "Candidates":
        kept = np.zeros(len(self), bool)
        kept[indices] = True
        return self.where(kept)

    def likeliest(self, count: int) -> "Candidates":
        if count >= len(self):
            return self
        return self.at(self.logits.argmax(0, keepdims=True) if count == 1 else self.ranking()[:count])

    def values_of(self, edits: Edits) -> tuple[Array, Array]:
        """Which candidates `edits` lists, and its value for each (0 for the others)."""
        values = np.full(self.vocab_size, math.nan)
        values[edits.tokens] = edits.values
        listed = ~np.isnan(values[self.tokens])
        return listed, np.where(listed, values[self.tokens], 0.0)

    def with_logits(self, logits: Array) -> "Candidates":
        return replace(
            self, logits=logits.clip(-LOGIT_LIMIT, LOGIT_LIMIT).astype(np.float32).astype(np.float64)
        )

    def pick(self, uniforms: Array) -> Array:
        """The inverse of the distribution function, in token order: an index for each uniform."""
        running = self.weights().cumsum()
        indices: Array = np.searchsorted(running[:-1], uniforms * running[-1], side="right")
        return indices


def sample(logits: Array, draws: Sequence[Draw]) -> list[Drawn]:
    """One token for each row of `logits` [rows, vocab]."""
    if not draws:
        return []
    return [sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]


def sample_row(logits: Array, draw: Draw) -> Drawn:
    if not (logits <= LOGIT_LIMIT).all():
        return Drawn(0, error=NOT_FINITE)
    model = model_candidates(logits)
    if not len(model):
        return Drawn(0, error=draw.dead_end)
    if draw.scored_token is not None:
        return _report(Drawn(draw.scored_token), model, draw.chain.top_logprobs or 0)

    *_, final = run_chain(model, draw)
    if not len(final):
        return Drawn(0, error=draw.dead_end)
    chance = uniform(draw.seed, draw.choice, draw.position, DRAW_PURPOSE)
    index = int(final.pick(np.array(chance)))
    mu = next_mu(draw, float(final.logprobs()[index]))
    drawn = Drawn(int(final.tokens[index]), mirostat_mu=mu, candidates=len(final))
    if draw.chain.top_logprobs is None:
        return drawn
    return _report(drawn, final if draw.chain.post_sampling else model, draw.chain.top_logprobs)


def model_candidates(logits: Array) -> Candidates:
    return Candidates(np.arange(len(logits)), logits.astype(np.float64), len(logits)).where(
        logits >= -LOGIT_LIMIT
    )


def run_chain(model: Candidates, draw: Draw, slack: float = 0.0) -> Iterator[Candidates]:
    """The candidates after the masks and biases, and then after each stage.

    `slack` moves every computed boundary by about that fraction, as another backend's rounding might.
    """
    candidates = _mask_and_bias(model, draw)
    yield candidates
    for stage in draw.chain.stages:
        if len(candidates) > 1:
            candidates = _apply(candidates, stage, draw, slack)
        yield candidates


def _report(drawn: Drawn, candidates: Candidates, count: int) -> Drawn:
    logprobs = candidates.logprobs().clip(min=LOWEST_LOGPROB)
    own = logprobs[candidates.tokens == drawn.token]
    best = candidates.ranking()[:count] if count else np.arange(0)
    top = tuple(zip(candidates.tokens[best].tolist(), logprobs[best].tolist(), strict=True))
    return replace(drawn, logprob=float(own[0]) if len(own) else LOWEST_LOGPROB, top=top)


def _mask_and_bias(candidates: Candidates, draw: Draw) -> Candidates:
    if draw.mask is not None:
        allowed = np.unpackbits(np.frombuffer(draw.mask, np.uint8), bitorder="little").astype(bool)
        candidates = candidates.where(allowed[candidates.tokens])
    if draw.bias is not None:
        _, bias = candidates.values_of(draw.bias)
        candidates = candidates.with_logits(candidates.logits + bias).where(bias > -math.inf)
    return candidates


def _apply(candidates: Candidates, stage: Stage, draw: Draw, slack: float) -> Candidates:
    kind, first, second, third = stage
    min_keep = draw.chain.min_keep
    match kind:
        case Kind.PENALTIES:
            return _penalise(candidates, draw.seen, first, second, third)
        case Kind.DRY:
            return _penalise(candidates, draw.repeats, 1.0, 1.0, 0.0)
        case Kind.TEMPERATURE:
            return _temperature(candidates, first, second, third, slack)
        case Kind.TOP_N_SIGMA:
            below_top = candidates.logits.max() - candidates.logits
            return candidates.where(below_top <= first * (1 + slack) * below_top.std())
        case Kind.TOP_K:
            return candidates.likeliest(int(first))
        case Kind.TFS_Z:
            return _tail_free(candidates, first + slack, min_keep, slack)
        case Kind.TYP_P:
            return _typical(candidates, first + slack, min_keep, slack)
        case Kind.TOP_P:
            order = candidates.ranking()
            running = candidates.weights()[order].cumsum()
            count = int((running < (first + slack) * running[-1]).sum()) + 1
            return candidates.at(order[: max(count, min_keep)])
        case Kind.MIN_P:
            return _at_least(candidates, candidates.log_weights() >= math.log(first) * (1 + slack), min_keep)
        case Kind.XTC:
            if uniform(draw.seed, draw.choice, draw.position, int(third)) >= first:
                return candidates
            return _exclude_top(candidates, second * (1 + slack), min_keep)
        case Kind.MIROSTAT_1:
            assert draw.mirostat_mu is not None
            return _mirostat_1(candidates, draw.mirostat_mu, slack)
        case Kind.MIROSTAT_2:
            assert draw.mirostat_mu is not None
            surprise_bits = -candidates.logprobs() / math.log(2)
            return _at_least(candidates, surprise_bits <= draw.mirostat_mu + slack, 1)


def _at_least(candidates: Candidates, kept: Array, min_keep: int) -> Candidates:
    return candidates.where(kept) if kept.sum() >= min_keep else candidates.likeliest(min_keep)


def _penalise(
    candidates: Candidates, edits: Edits | None, repeat: float, frequency: float, presence: float
) -> Candidates:
    if edits is None:
        return candidates
    listed, counts = candidates.values_of(edits)
    logits = candidates.logits
    scaled = np.where(logits > 0, logits / repeat, logits * repeat)
    subtracted = counts * frequency + (counts > 0) * presence
    return candidates.with_logits(np.where(listed, scaled - subtracted / candidates.scale, logits))


def _temperature(
    candidates: Candidates, temperature: float, spread: float, exponent: float, slack: float
) -> Candidates:
    if spread > 0:
        logprobs = candidates.logprobs()
        entropy = -float((np.exp(logprobs) * logprobs).sum())
        entropy += slack * (1 + entropy) / 10
        relative = min(max(entropy / math.log(len(candidates)), 0.0), 1.0)
        low = max(0.0, temperature - spread)
        temperature = low + (temperature + spread - low) * relative**exponent
    if temperature * TEMPERATURE_LIMIT < candidates.scale:
        return candidates.likeliest(1)
    return replace(candidates, scale=max(candidates.scale / temperature, 1 / TEMPERATURE_LIMIT))


def _tail_free(candidates: Candidates, z: float, min_keep: int, slack: float) -> Candidates:
    if len(candidates) <= 2:
        return candidates
    order = candidates.ranking()
    curvature = np.abs(np.diff(np.exp(candidates.logprobs()[order]), n=2))
    if curvature.sum() < TAIL_FREE_FLAT * (1 + slack):
        curvature = np.ones_like(curvature)
    running = curvature.cumsum()
    count = max(int((running <= z * running[-1]).sum()), min_keep)
    return candidates.at(order[:count]) if count < len(running) else candidates


def _typical(candidates: Candidates, mass: float, min_keep: int, slack: float) -> Candidates:
    # Ranking by |-log p - entropy| is the same as ranking by |logit - expected logit|.
    weights, top = candidates.weights(), candidates.logits.max()
    expected = top + (weights * (candidates.logits - top)).sum() / weights.sum()
    expected += slack * (top - expected + abs(expected) / 100)
    order = np.abs(candidates.logits - np.float32(expected)).astype(np.float32).argsort(kind="stable")
    running = weights[order].cumsum()
    count = int((running <= mass * running[-1]).sum()) + 1
    return candidates.at(order[: max(count, min_keep)])


def _exclude_top(candidates: Candidates, threshold: float, min_keep: int) -> Candidates:
    weights = candidates.weights()
    dropped = int((weights >= threshold * weights.sum()).sum()) - 1
    if dropped < 1 or len(candidates) - dropped < min_keep:
        return candidates
    return candidates.at(candidates.ranking()[dropped:])


def _mirostat_1(candidates: Candidates, mu: float, slack: float) -> Candidates:
    order = candidates.ranking()
    drops = -np.diff(candidates.logits[order[:MIROSTAT_SAMPLE]]) * candidates.scale
    steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
    zipf = max(float((steps * drops).sum() / (steps * steps).sum()), 1e-9)
    # k ** zipf = 2 ** mu * excess / (1 - vocab ** -excess), taken in logarithms
    excess, log_vocab = zipf - 1, math.log(candidates.vocab_size)
    ratio = excess / (1 - math.exp(-excess * log_vocab)) if abs(excess) > 1e-9 else 1 / log_vocab
    log_count = (mu * math.log(2) + math.log(ratio)) / zipf + slack
    return candidates.at(order[: max(int(math.exp(min(log_count, log_vocab + 1))), 1)])
