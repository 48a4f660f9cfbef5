"""The stages of the chain, and the draw, on one row's candidates."""

import math

import triton.language as tl

from slotwise_kernels import sampling
from slotwise_kernels.gpu.language import kernel
from slotwise_kernels.gpu.sampler.candidates import (
    BLOCK,
    INFINITY,
    LOGIT_LIMIT,
    SMALL_BLOCK,
    VECTOR,
    Candidates,
    Scratch,
    aligned,
    gather,
    highest,
    list_marked,
    mark,
    no_floor,
    subroutine,
    tile,
    vectors_at,
    weights_of,
    wide,
    writable,
)

LN_2 = tl.constexpr(math.log(2))
MIROSTAT_SAMPLE = tl.constexpr(sampling.MIROSTAT_SAMPLE)
TAIL_FREE_FLAT = tl.constexpr(sampling.TAIL_FREE_FLAT)
PRECISE_BLOCK = tl.constexpr(512)  # entries in a tile of float64 arithmetic
GROUPS = tl.constexpr(128)  # of `floor_for_few`; at least MIROSTAT_SAMPLE
RUN = tl.constexpr(128)  # the adjacent entries that a warp loads at once


@kernel()
def uniform(seed: tl.tensor, choice: tl.tensor, position: tl.tensor, purpose: tl.tensor) -> tl.tensor:
    """As `philox.uniform`."""
    high, low, _, _ = tl.philox(seed, position, choice, purpose, purpose * 0)
    return ((high.to(tl.uint64) << 21) | (low.to(tl.uint64) >> 11)).to(tl.float64) * 2.0**-53


@subroutine
def edit(
    row: Candidates,
    scratch: Scratch,
    edits: tl.tensor,
    count: tl.tensor,
    repeat: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
) -> Candidates:
    """Penalise the tokens of a list of edits. A bias is the case of a frequency penalty of -1."""
    row = writable(row, scratch)
    banned = tl.full((PRECISE_BLOCK,), 0, tl.int32)
    old_tops = tl.full((PRECISE_BLOCK,), -INFINITY, tl.float32)
    new_tops = old_tops
    for start in range(0, count, PRECISE_BLOCK):
        at = start + tl.arange(0, PRECISE_BLOCK)
        token = tl.load(edits + at, at < count, 0)
        value = tl.load(edits + count + at, at < count, 0).to(tl.float32, bitcast=True).to(tl.float64)
        index = token
        found = at < count
        if row.length < scratch.vocab:
            index = token * 0
            span = row.length
            while span > 1:
                half = span >> 1
                index += tl.where(tl.load(scratch.tokens + index + half) <= token, half, 0)
                span -= half
            found = found & (tl.load(scratch.tokens + index) == token)
        old = tl.load(row.logits + index, found, -INFINITY)
        found = old > -INFINITY
        logit = old.to(tl.float64)
        logit = tl.where(logit > 0, logit / repeat, logit * repeat)
        logit -= (value * frequency + tl.where(value > 0, presence, 0.0)) / row.scale
        new = tl.minimum(tl.maximum(logit, -LOGIT_LIMIT), LOGIT_LIMIT).to(tl.float32)
        new = tl.where(found & (value > -INFINITY), new, -INFINITY)
        tl.debug_barrier()
        tl.store(row.logits + index, new, found)
        banned += (found & (new == -INFINITY)).to(tl.int32)
        old_tops, new_tops = tl.maximum(old_tops, old), tl.maximum(new_tops, new)
    tl.debug_barrier()
    top = tl.maximum(tl.max(new_tops), row.top)
    if (tl.max(old_tops) == row.top) & (top == row.top):
        top = highest(row)
    return Candidates(row.logits, row.length, row.floor, row.alive - tl.sum(banned), top, row.scale)


@kernel()
def floor_at(top: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """The lowest float32 from `top + gap` up, even where the gap is too small to change that sum."""
    nearest = tl.maximum(top.to(tl.float64) + gap, -LOGIT_LIMIT).to(tl.float32)
    bits = nearest.to(tl.int32, bitcast=True)
    above = tl.where(nearest >= 0, (bits & 0x7FFFFFFF) + 1, bits - 1).to(tl.float32, bitcast=True)
    return tl.where(nearest.to(tl.float64) - top.to(tl.float64) < gap, above, nearest)


@subroutine
def mean_gap(row: Candidates, total: tl.tensor) -> tl.tensor:
    """The expected logit, less the top one."""
    moments = tl.full((BLOCK,), 0, tl.float32)
    ahead = tile(row, 0, BLOCK)
    for start in range(0, row.length, BLOCK):
        x, ahead = ahead, tile(row, start + BLOCK, BLOCK)
        weights = weights_of(row, x, x >= row.floor)
        moments += weights * tl.where(weights > 0, x - row.top, 0.0)
    return tl.sum(moments.to(tl.float64)) / total


@subroutine
def deviation(row: Candidates) -> tl.tensor:
    """The population standard deviation of the logits."""
    sums = tl.full((SMALL_BLOCK,), 0, tl.float64)
    squares = tl.full((SMALL_BLOCK,), 0, tl.float64)
    ahead = tile(row, 0, SMALL_BLOCK)
    for start in range(0, row.length, SMALL_BLOCK):
        x, ahead = ahead, tile(row, start + SMALL_BLOCK, SMALL_BLOCK)
        gap = tl.where(x >= row.floor, x, row.top).to(tl.float64) - row.top.to(tl.float64)
        sums += gap
        squares += gap * gap
    mean = tl.sum(sums) / row.alive
    return tl.sqrt(tl.maximum(tl.sum(squares) / row.alive - mean * mean, 0.0))


@subroutine
def dynamic_temperature(
    entropy: tl.tensor, alive: tl.tensor, temperature: tl.tensor, spread: tl.tensor, exponent: tl.tensor
) -> tl.tensor:
    relative = tl.minimum(tl.maximum(entropy / tl.log(alive.to(tl.float64)), 0.0), 1.0)
    low = tl.maximum(temperature - spread, 0.0)
    return low + (temperature + spread - low) * tl.where(
        exponent == 0, 1.0, tl.exp(exponent * tl.log(relative))
    )


@subroutine
def floor_for_few(row: Candidates) -> tl.tensor:
    """A logit that GROUPS candidates reach, or else all do, and seldom many times more. One pass.

    It deals the entries out into groups, and takes the lowest of the groups' highest.
    """
    tops = tl.full((BLOCK // GROUPS, GROUPS), -INFINITY, tl.float32)
    at = GROUPS * tl.arange(0, BLOCK // GROUPS)[:, None] + tl.arange(0, GROUPS)[None, :]
    for start in range(0, row.length, BLOCK):
        tops = tl.maximum(tops, vectors_at(row, start, at))
    return tl.min(tl.max(tops, 0))


@kernel()
def rank(row: Candidates, scratch: Scratch, floor: tl.tensor) -> tl.tensor:
    """The logits from `floor` up, sorted, in the spare list."""
    mark(row, scratch, floor, row.top)
    ranked = gather(row, scratch, list_marked(row, scratch, row.length), False)
    _sort_descending(ranked.logits, ranked.alive)
    return ranked.logits


@subroutine
def _sort_descending(values: tl.tensor, count: tl.tensor) -> None:
    """A bitonic sort in which every exchange puts the higher value first, so that it needs no padding."""
    size = 1
    while size < count:
        size *= 2
    run = 1
    while run < count:
        distance = run
        while distance > 0:
            start = 0
            while 2 * start < size:
                pair = start + tl.arange(0, SMALL_BLOCK)
                first = 2 * pair - (pair & (distance - 1))
                second = first ^ tl.where(distance == run, 2 * run - 1, distance)
                left = tl.load(values + first, second < count, 0.0)
                right = tl.load(values + second, second < count, 0.0)
                tl.debug_barrier()
                tl.store(values + first, right, right > left)
                tl.store(values + second, left, right > left)
                start += SMALL_BLOCK
            tl.debug_barrier()
            distance = distance >> 1
        run *= 2


@kernel()
def _precise_weights(
    ranked: tl.tensor, at: tl.tensor, count: tl.tensor, top: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    return tl.exp((tl.load(ranked + at, at < count, -INFINITY).to(tl.float64) - top.to(tl.float64)) * scale)


@subroutine
def tail_free_count(
    ranked: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    z: tl.tensor,
    min_keep: tl.tensor,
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
            at = start + tl.arange(0, PRECISE_BLOCK)
            older = _precise_weights(ranked, at, count, top, scale)
            old = _precise_weights(ranked, at + 1, count, top, scale)
            new = _precise_weights(ranked, at + 2, count, top, scale)
            bend = tl.where(at + 2 < count, tl.abs((new - old) - (old - older)), 0.0)
            kept += tl.sum(((curvature + tl.cumsum(bend, 0) <= limit) & (at + 2 < count)).to(tl.int32))
            total += tl.sum(older)
            curvature += tl.sum(bend)
            start += PRECISE_BLOCK
        rounds += 1
    kept = tl.maximum(
        tl.where(curvature < total * TAIL_FREE_FLAT, (z * (count - 2)).to(tl.int32), kept), min_keep
    )
    return tl.where(kept < count - 2, kept, count)


@subroutine
def exclude_top(row: Candidates, scratch: Scratch, threshold: tl.tensor, min_keep: tl.tensor) -> Candidates:
    """Cut the logits from `threshold` up, except the last in rank, unless fewer than `min_keep` are left."""
    threshold = tl.maximum(threshold, row.floor)
    reaching = tl.full((BLOCK,), 0, tl.int32)
    lows = tl.full((BLOCK,), INFINITY, tl.float32)
    ahead = tile(row, 0, BLOCK)
    for start in range(0, row.length, BLOCK):
        x, ahead = ahead, tile(row, start + BLOCK, BLOCK)
        reaching += (x >= threshold).to(tl.int32)
        lows = tl.minimum(lows, tl.where(x >= threshold, x, INFINITY))
    alive, top = row.alive + 1 - tl.sum(reaching), tl.min(lows)
    if (alive < row.alive) & (alive >= min_keep):
        survivors = tl.full((BLOCK,), 0, tl.int32)
        tl.debug_barrier()
        ahead = tile(row, 0, BLOCK)
        for start in range(0, row.length, BLOCK):
            x, ahead = ahead, tile(row, start + BLOCK, BLOCK)
            at = start + tl.arange(0, BLOCK)
            survivors = tl.where(x == top, at, survivors)
            tl.store(aligned(scratch.logits) + at, tl.where((x >= row.floor) & (x < top), x, -INFINITY))
        tl.debug_barrier()
        tl.store(scratch.logits + tl.max(survivors), top)
        tl.debug_barrier()
        row = Candidates(scratch.logits, row.length, no_floor(), alive, top, row.scale)
    return row


@subroutine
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
def _choose(weights: tl.tensor, chance: tl.tensor) -> tuple[tl.tensor, ...]:
    """The index at which the running share passes `chance`, how far into its share that is, and the total.

    Should rounding let it pass none, the last that has any weight is taken.
    """
    weights = weights.to(tl.float64)
    at, total, running = tl.arange(0, weights.shape[0]), tl.sum(weights), tl.cumsum(weights, 0)
    last = tl.max(tl.where(weights > 0, at, 0))
    index = tl.min(tl.where((running > chance * total) & (weights > 0), at, last))
    return index, tl.sum(tl.where(at == index, (chance * total - running) / weights + 1, 0.0)), total


@subroutine
def pick(row: Candidates, chance: tl.tensor) -> tuple[tl.tensor, ...]:
    """The entry at which the running probability passes `chance`, and the total weight.

    One pass weighs the list in sections, side by side; the section with that entry is then treated alike.
    """
    first, end, total = 0, row.length, wide(0)
    while end - first > RUN:
        span = (end - first + BLOCK - 1) // BLOCK * RUN
        lanes = span * tl.arange(0, BLOCK // RUN)[:, None] + tl.arange(0, RUN)[None, :]
        part = Candidates(row.logits, end, row.floor, row.alive, row.top, row.scale)
        weights = tl.full((BLOCK // RUN, RUN // VECTOR), 0, tl.float32)
        ahead = vectors_at(part, first, lanes)
        for start in range(first, first + span, RUN):
            x, ahead = ahead, vectors_at(part, tl.where(first + span > start + RUN, start + RUN, end), lanes)
            vectors = tl.reshape(weights_of(row, x, x >= row.floor), (BLOCK // RUN, RUN // VECTOR, VECTOR))
            weights += tl.sum(vectors, 2)
        section, chance, weight = _choose(tl.sum(weights, 1), chance)
        first += section * span
        end, total = tl.minimum(first + span, end), tl.maximum(total, weight)
    run = tile(row, first, RUN)
    index, chance, weight = _choose(weights_of(row, run, run >= row.floor), chance)
    return first + index, tl.maximum(total, weight)
