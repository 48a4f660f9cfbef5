"""The stages of the chain, and the draw, on one row's candidates."""

import math

import triton.language as tl

from slotwise_kernels import sampling
from slotwise_kernels.gpu.language import kernel
from slotwise_kernels.gpu.sampler_candidates import GROUPS, INFINITY, LOGIT_LIMIT, weights_of, wide

LN_2 = tl.constexpr(math.log(2))
MIROSTAT_SAMPLE = tl.constexpr(sampling.MIROSTAT_SAMPLE)
TAIL_FREE_FLAT = tl.constexpr(sampling.TAIL_FREE_FLAT)


@kernel()
def uniform(seed: tl.tensor, choice: tl.tensor, position: tl.tensor, purpose: tl.tensor) -> tl.tensor:
    """As `philox.uniform`."""
    high, low, _, _ = tl.philox(seed, position, choice, purpose, purpose * 0)
    return ((high.to(tl.uint64) << 21) | (low.to(tl.uint64) >> 11)).to(tl.float64) * 2.0**-53


@kernel()
def edit(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    edits: tl.tensor,
    count: tl.tensor,
    repeat: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Penalise the tokens of a list of edits, and return how many that bans.

    A bias is the case of a frequency penalty of -1.
    """
    banned = 0
    start = 0
    while start < count:
        at = start + tl.arange(0, BLOCK)
        token = tl.load(edits + at, at < count, 0)
        value = tl.load(edits + count + at, at < count, 0).to(tl.float32, bitcast=True).to(tl.float64)
        index = token
        found = at < count
        if length < vocab:
            index = token * 0
            span = length
            while span > 1:
                half = span >> 1
                index += tl.where(tl.load(tokens + index + half) <= token, half, 0)
                span -= half
            found = found & (tl.load(tokens + index) == token)
        logit = tl.load(logits + index, found, -INFINITY).to(tl.float64)
        found = logit > -INFINITY
        logit = tl.where(logit > 0, logit / repeat, logit * repeat)
        logit -= (value * frequency + tl.where(value > 0, presence, 0.0)) / scale
        logit = tl.minimum(tl.maximum(logit, -LOGIT_LIMIT), LOGIT_LIMIT).to(tl.float32)
        bans = found & (value == -INFINITY)
        tl.debug_barrier()
        tl.store(logits + index, tl.where(bans, -INFINITY, logit), found)
        banned += tl.sum(bans.to(tl.int32))
        start += BLOCK
    tl.debug_barrier()
    return banned


@kernel()
def floor_at(top: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """The lowest float32 from `top + gap` up, even where the gap is too small to change that sum."""
    nearest = tl.maximum(top.to(tl.float64) + gap, -LOGIT_LIMIT).to(tl.float32)
    bits = nearest.to(tl.int32, bitcast=True)
    above = tl.where(nearest >= 0, (bits & 0x7FFFFFFF) + 1, bits - 1).to(tl.float32, bitcast=True)
    return tl.where(nearest.to(tl.float64) - top.to(tl.float64) < gap, above, nearest)


@kernel()
def deviation(
    logits: tl.tensor, length: tl.tensor, alive: tl.tensor, top: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The population standard deviation of the logits."""
    sums = tl.full((BLOCK,), 0, tl.float64)
    squares = tl.full((BLOCK,), 0, tl.float64)
    start = 0
    while start < length:
        x = tl.load(logits + start + tl.arange(0, BLOCK))
        gap = tl.where(x > -INFINITY, x, top).to(tl.float64) - top.to(tl.float64)
        sums += gap
        squares += gap * gap
        start += BLOCK
    mean = tl.sum(sums) / alive
    return tl.sqrt(tl.maximum(tl.sum(squares) / alive - mean * mean, 0.0))


@kernel()
def dynamic_temperature(
    entropy: tl.tensor, alive: tl.tensor, temperature: tl.tensor, spread: tl.tensor, exponent: tl.tensor
) -> tl.tensor:
    relative = tl.minimum(tl.maximum(entropy / tl.log(alive.to(tl.float64)), 0.0), 1.0)
    low = tl.maximum(temperature - spread, 0.0)
    return low + (temperature + spread - low) * tl.where(
        exponent == 0, 1.0, tl.exp(exponent * tl.log(relative))
    )


@kernel()
def _precise_weights(
    ranked: tl.tensor, at: tl.tensor, count: tl.tensor, top: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    return tl.exp((tl.load(ranked + at, at < count, -INFINITY).to(tl.float64) - top.to(tl.float64)) * scale)


@kernel()
def tail_free_count(
    ranked: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    z: tl.tensor,
    min_keep: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`ranked` holds all logits, sorted. In float64, since second differences magnify rounding."""
    total = wide(0)
    curvature = wide(0)
    kept = 0
    rounds = 0
    while rounds < 2:  # the first finds the sums, which the second needs to count
        limit = z * curvature
        total = wide(0)
        curvature = wide(0)
        kept = 0
        start = 0
        while start < count:
            at = start + tl.arange(0, BLOCK)
            older = _precise_weights(ranked, at, count, top, scale)
            old = _precise_weights(ranked, at + 1, count, top, scale)
            new = _precise_weights(ranked, at + 2, count, top, scale)
            bend = tl.where(at + 2 < count, tl.abs((new - old) - (old - older)), 0.0)
            kept += tl.sum(((curvature + tl.cumsum(bend, 0) <= limit) & (at + 2 < count)).to(tl.int32))
            total += tl.sum(older)
            curvature += tl.sum(bend)
            start += BLOCK
        rounds += 1
    kept = tl.maximum(
        tl.where(curvature < total * TAIL_FREE_FLAT, (z * (count - 2)).to(tl.int32), kept), min_keep
    )
    return tl.where(kept < count - 2, kept, count)


@kernel()
def exclude_top(logits: tl.tensor, length: tl.tensor, lowest: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Cut all from the logit `lowest` up, except the last token that has just that logit."""
    survivor = tl.full((BLOCK,), 0, tl.int32)
    start = 0
    while start < length:
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at)
        survivor = tl.where(x == lowest, at, survivor)
        tl.debug_barrier()
        tl.store(logits + at, -INFINITY, x >= lowest)
        start += BLOCK
    tl.debug_barrier()
    tl.store(logits + tl.max(survivor), lowest)
    tl.debug_barrier()


@kernel()
def mirostat_count(
    ranked: tl.tensor, alive: tl.tensor, vocab: tl.tensor, scale: tl.tensor, mu: tl.tensor
) -> tl.tensor:
    """Version 1's k. `ranked` holds the likeliest logits, sorted."""
    at = tl.arange(0, GROUPS)
    used = at + 1 < tl.minimum(alive, MIROSTAT_SAMPLE)
    drops = tl.load(ranked + at, used, 0.0).to(tl.float64) - tl.load(ranked + at + 1, used, 0.0).to(
        tl.float64
    )
    steps = tl.where(used, tl.log((at + 2).to(tl.float64) / (at + 1).to(tl.float64)), 0.0)
    zipf = tl.maximum(tl.sum(steps * drops) * scale / tl.sum(steps * steps), 1e-9)
    log_vocab = tl.log(vocab.to(tl.float64))
    ratio = tl.where(
        tl.abs(zipf - 1) > 1e-9, (zipf - 1) / (1 - tl.exp((1 - zipf) * log_vocab)), 1 / log_vocab
    )
    return tl.maximum(tl.exp(tl.minimum((mu * LN_2 + tl.log(ratio)) / zipf, log_vocab + 1)).to(tl.int32), 1)


@kernel()
def pick(
    logits: tl.tensor,
    length: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    remaining: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The entry at which the running weight passes `remaining`.

    Should rounding let it pass none, the last entry that has any weight is taken.
    """
    chosen = 0
    within = remaining
    start = 0
    while (start < length) & (remaining >= 0):
        part = tl.sum(weights_of(tl.load(logits + start + tl.arange(0, BLOCK)), top, scale).to(tl.float64))
        if part > 0:
            chosen = start
            within = remaining
        remaining -= part
        start += BLOCK
    at = tl.arange(0, BLOCK)
    weights = weights_of(tl.load(logits + chosen + at), top, scale).to(tl.float64)
    passing = tl.min(tl.where((tl.cumsum(weights, 0) > within) & (weights > 0), at, BLOCK))
    return chosen + tl.minimum(passing, tl.max(tl.where(weights > 0, at, 0)))
