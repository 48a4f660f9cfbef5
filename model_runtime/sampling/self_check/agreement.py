"""Whether a fused sampler's result is the reference's, rounding at a boundary aside."""

import math

import numpy as np

from slotwise_kernels.philox import uniform
from slotwise_kernels.reference.sampler import Array, Candidates, model_candidates, run_chain, sample_row
from slotwise_kernels.sampling import DRAW_PURPOSE, LOWEST_LOGPROB, Draw, Drawn, next_mu

# Fused samplers take exponentials in float32, and are off by a few parts in 10**7.
SLACK = 1e-5
LOGPROB_TOLERANCE = 1e-3


def disagreement(logits: Array, draw: Draw, drawn: Drawn) -> str | None:
    """What is wrong with `drawn` as the result of `draw` on this row of logits, or None.

    A token that differs is not yet a fault. Rounding may move a filter's boundary past a token, and so
    shift the whole distribution function. The reference therefore runs again with every boundary moved
    either way, and any difference within that range is accepted.
    """
    expected = sample_row(logits, draw)
    if drawn.error != expected.error:
        return f"it gave the error {drawn.error!r}, and the reference {expected.error!r}"
    if _same(drawn, expected):
        return None
    if draw.scored_token is not None:
        return "its log probabilities differ from the reference's"

    model = model_candidates(logits)
    allowed, *_ = run_chain(model, Draw(0, 0, 0, bias=draw.bias, mask=draw.mask))
    if drawn.token not in allowed.tokens:
        return "it drew a token that is banned or outside the vocabulary"
    finals = [list(run_chain(model, draw, slack))[-1] for slack in (0.0, -SLACK, SLACK)]
    exact, *moved = map(_probabilities, finals)
    tolerance = sum(float(np.abs(exact - other).sum()) for other in moved)  # twice the total variation
    if tolerance < 0.01 and not any(drawn.token in final.tokens for final in finals):
        return "it drew a token that the chain cuts"
    chance = uniform(draw.seed, draw.choice, draw.position, DRAW_PURPOSE)
    before = float(exact[: drawn.token].sum())
    if not before - tolerance - SLACK <= chance <= before + float(exact[drawn.token]) + tolerance + SLACK:
        return "it drew another token than the reference"

    same_candidates = all(np.array_equal(final.tokens, finals[0].tokens) for final in finals)
    if same_candidates and drawn.candidates != expected.candidates:
        return f"it kept {drawn.candidates} candidates, and the reference {expected.candidates}"
    if (
        same_candidates
        and tolerance < LOGPROB_TOLERANCE
        and not _final_values_agree(finals[0], draw, drawn, expected)
    ):
        return "its final probabilities differ from the reference's"
    if draw.chain.top_logprobs is not None and not draw.chain.post_sampling:
        scored = sample_row(logits, Draw(0, 0, 0, draw.chain, scored_token=drawn.token))
        if not _same_logprobs(drawn, scored):
            return "its log probabilities differ from the reference's"
    return None


def _probabilities(candidates: Candidates) -> Array:
    everywhere = np.zeros(candidates.vocab_size)
    everywhere[candidates.tokens] = np.exp(candidates.logprobs())
    return everywhere


def _final_values_agree(final: Candidates, draw: Draw, drawn: Drawn, expected: Drawn) -> bool:
    logprob = final.logprobs()[final.tokens == drawn.token].item()
    if not _close(drawn.mirostat_mu, next_mu(draw, logprob)):
        return False
    if draw.chain.top_logprobs is None or not draw.chain.post_sampling:
        return True
    return _same_logprobs(drawn, Drawn(drawn.token, max(logprob, LOWEST_LOGPROB), expected.top))


def _same(drawn: Drawn, expected: Drawn) -> bool:
    return (
        (drawn.token, drawn.candidates) == (expected.token, expected.candidates)
        and _close(drawn.mirostat_mu, expected.mirostat_mu)
        and _same_logprobs(drawn, expected)
    )


def _same_logprobs(drawn: Drawn, expected: Drawn) -> bool:
    top = dict(drawn.top)  # two that round to the same value may come in either order
    return (
        _close(drawn.logprob, expected.logprob)
        and len(drawn.top) == len(expected.top)
        and all(_close(top.get(token), logprob) for token, logprob in expected.top)
    )


def _close(value: float | None, expected: float | None) -> bool:
    if value is None or expected is None:
        return value is expected
    return math.isclose(value, expected, rel_tol=LOGPROB_TOLERANCE, abs_tol=LOGPROB_TOLERANCE)
