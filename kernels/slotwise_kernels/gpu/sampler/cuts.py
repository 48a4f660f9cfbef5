"""Cuts a row's candidates down to the best ones, without sorting them.

The cut's boundary is found by bisection. Each step of that is a pass, so a long list is first narrowed
down: a sample of it suggests a bracket for the boundary, one pass gathers the entries in the bracket and
weighs those above it, and the bisection runs on the gathered entries. The sample affects only the speed:
a bracket that misses the boundary is noticed, and widened.
"""

import triton.language as tl

from slotwise_kernels.gpu.language import kernel
from slotwise_kernels.gpu.sampler.candidates import (
    BLOCK,
    INFINITY,
    SMALL_BLOCK,
    VECTOR,
    Candidates,
    Scratch,
    by_lane,
    gather,
    highest,
    keys_of,
    list_marked,
    logits_at,
    mark,
    rewrite,
    scattered,
    subroutine,
    tile,
    vectors_at,
    weigh,
    weights_of,
    wide,
    with_scale,
    writable,
)

SAMPLE = tl.constexpr(4096)  # entries; a list that is no longer is neither narrowed nor compacted
SAMPLE_STEPS = tl.constexpr(10)  # of the bisection on the sample
MARGIN = tl.constexpr(3.0)  # standard deviations of the sample's error, on each side of the first bracket
WIDEST_MARGIN = tl.constexpr(12.0)
SPARSE = tl.constexpr(4)  # a list is compacted once it is this many times as long as it need be


@kernel()
def keep_from(row: Candidates, scratch: Scratch, floor: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """Keep the logits from `floor` up, provided that `count` reach it. Also returns whether they do."""
    mark(row, scratch, floor, row.top)
    few = tl.where(row.length > SAMPLE, row.length // SPARSE, 0)
    alive = list_marked(row, scratch, few)
    if alive >= count:
        row = Candidates(row.logits, row.length, tl.maximum(floor, row.floor), alive, row.top, row.scale)
        if alive <= few:
            row = gather(row, scratch, alive, True)
    return row, alive >= count


@subroutine
def keep_best(
    row: Candidates, scratch: Scratch, centre: tl.tensor, mass: tl.tensor, total: tl.tensor, count: tl.tensor
) -> Candidates:
    """Keep the fewest entries, by key and then by token, that have both this weight and this number.

    `total` is the weight of all, and matters only if `mass` is above 0.
    """
    searching = True
    while searching:
        counting = mass <= 0
        weighed = with_scale(row, tl.where(counting, 0.0, row.scale))
        target = tl.where(counting, count.to(tl.float64), mass)
        part, gathered, mass_above, count_above = _narrow(weighed, scratch, centre, target, total)
        if part.length > 2 * BLOCK:
            boundary, mass_before, before, tied = _bisect(part, centre, target, mass_above, BLOCK)
        else:
            boundary, mass_before, before, tied = _bisect(part, centre, target, mass_above, SMALL_BLOCK)
        before += count_above
        searching = before + tied < count
        if searching:  # too few have that weight, so the number decides
            mass = wide(0)
        else:
            if gathered & (count_above == 0) & (part.length * SPARSE <= row.length):
                row = gather(row, scratch, part.alive, True)
                part, gathered = row, False
            alive = before + tied
            if tied > 1:
                row = writable(row, scratch)
                part = with_scale(part, row.scale)
                alive -= _cut_ties(
                    part, gathered, scratch, centre, boundary, mass - mass_before, count - before
                )
            if centre == INFINITY:
                row = Candidates(row.logits, row.length, boundary, alive, row.top, row.scale)
            else:
                row = rewrite(row, scratch, centre, boundary)
                row = Candidates(row.logits, row.length, row.floor, alive, highest(row), row.scale)
    return row


@kernel()
def _narrow(
    row: Candidates, scratch: Scratch, centre: tl.tensor, target: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A list that holds the boundary, whether it was gathered, and the weight and number above it."""
    part, gathered, mass_above, count_above = row, False, wide(0), 0
    margin = tl.where((row.length > SAMPLE) & (centre == INFINITY), MARGIN, INFINITY)
    while margin <= WIDEST_MARGIN:
        low, high = row.top, row.top
        if target > 1:  # else the top's own weight is enough
            low, high = _bracket(row, target, total, margin)
        mass, count = mark(row, scratch, low, high)
        inside = gather(row, scratch, list_marked(row, scratch, row.length), False)
        margin *= 2
        if (inside.alive > 0) & (mass < target) & ((low <= row.floor) | (mass + weigh(inside) >= target)):
            part, gathered, mass_above, count_above = inside, True, mass, count
            margin = INFINITY
    return part, gathered, mass_above, count_above


@subroutine
def _bracket(
    row: Candidates, target: tl.tensor, total: tl.tensor, margin: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Two logits between which the weight from the top probably reaches `target`.

    A sample misses the few entries that hold most of the weight. So it estimates the weight below a pivot,
    where no entry weighs more than the pivot does. That bounds the variance by the product of the estimate
    and the weight that one sampled entry at the pivot stands for. A number is estimated from above.
    """
    run = tl.arange(0, SAMPLE // VECTOR) * (row.length // VECTOR) // (SAMPLE // VECTOR)
    x = vectors_at(row, 0, VECTOR * run[:, None] + tl.arange(0, VECTOR)[None, :])
    stands_for = row.length.to(tl.float32) / SAMPLE
    weights = stands_for * weights_of(row, x, x >= row.floor)
    counting = row.scale == 0
    expected = tl.where(counting, target, tl.maximum(total - target, 0.0)).to(tl.float32)

    # Two bisections at once: for the highest safe `low`, and for the lowest safe `high`.
    least = tl.min(tl.where(x >= row.floor, x, row.top))
    step = (tl.maximum(tl.max(x), least) - least) / 2
    low, high = row.floor, row.top
    for_low, for_high = least + step, least + step
    for _ in range(SAMPLE_STEPS):
        sides = tl.join(
            tl.where((x >= for_low) == counting, weights, 0.0),
            tl.where((x >= for_high) == counting, weights, 0.0),
        )
        at_low, at_high = tl.split(tl.sum(tl.sum(sides, 1), 0))
        unit_low = stands_for * weights_of(row, for_low, True)
        unit_high = stands_for * weights_of(row, for_high, True)
        low_is_safe = _differs(at_low, expected, unit_low, margin, counting)
        high_is_safe = _differs(at_high, expected, unit_high, margin, row.scale != 0)
        low, high = tl.where(low_is_safe, for_low, low), tl.where(high_is_safe, for_high, high)
        step /= 2
        for_low += tl.where(low_is_safe, step, -step)
        for_high += tl.where(high_is_safe, -step, step)
    return low, tl.maximum(low, high)


@kernel()
def _differs(
    estimate: tl.tensor, expected: tl.tensor, unit: tl.tensor, margin: tl.tensor, upwards: tl.tensor
) -> tl.tensor:
    """Whether a sum of terms up to `unit` is too far above `expected`, or else below it, to be chance."""
    error = margin * tl.sqrt(unit * expected)
    return tl.where(upwards, estimate > expected + error + margin * unit, estimate < expected - error)


@subroutine
def _bisect(
    row: Candidates,
    centre: tl.tensor,
    target: tl.tensor,
    mass_above: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The key at which `mass_above` and the weight from the best key down reach `target`, or the last key.

    Also returns that sum just before the key, how many keys are higher, and how many equal it. Both ends
    snap to keys that occur, so the steps are about as many as the bits of the list's length.
    """
    lows = tl.full((SMALL_BLOCK,), INFINITY, tl.float32)
    highs = -lows
    for start in range(0, row.length, TILE):
        keys = keys_of(row, tile(row, start, TILE), centre)
        lows = tl.minimum(lows, tl.min(by_lane(tl.where(keys > -INFINITY, keys, INFINITY)), 0))
        highs = tl.maximum(highs, tl.max(by_lane(keys), 0))
    low, high = tl.min(lows), tl.max(highs)

    mass_before = mass_above
    while low < high:
        pivot = (low + high) * 0.5
        pivot = tl.where(pivot > low, pivot, high)
        masses = tl.full((SMALL_BLOCK,), 0, tl.float32)
        lows = tl.full((SMALL_BLOCK,), INFINITY, tl.float32)
        highs = -lows
        ahead = tile(row, 0, TILE)
        for start in range(0, row.length, TILE):
            x, ahead = ahead, tile(row, start + TILE, TILE)
            keys = keys_of(row, x, centre)
            masses += tl.sum(by_lane(weights_of(row, x, keys >= pivot)), 0)
            lows = tl.minimum(lows, tl.min(by_lane(tl.where(keys >= pivot, keys, INFINITY)), 0))
            highs = tl.maximum(highs, tl.max(by_lane(tl.where(keys >= pivot, -INFINITY, keys)), 0))
        mass = mass_above + tl.sum(masses).to(tl.float64)
        if mass >= target:
            low = tl.min(lows)
        else:
            high, mass_before = tl.max(highs), mass

    before = tl.full((SMALL_BLOCK,), 0, tl.int32)
    tied = tl.full((SMALL_BLOCK,), 0, tl.int32)
    for start in range(0, row.length, TILE):
        keys = keys_of(row, tile(row, start, TILE), centre)
        before += tl.sum(by_lane((keys > low).to(tl.int32)), 0)
        tied += tl.sum(by_lane((keys == low).to(tl.int32)), 0)
    return low, mass_before, tl.sum(before), tl.sum(tied)


@subroutine
def _cut_ties(
    part: Candidates,
    gathered: tl.tensor,
    scratch: Scratch,
    centre: tl.tensor,
    boundary: tl.tensor,
    mass: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """Of the entries at the boundary, keep the first that have this weight and number. Returns how many go.

    They go from the list in `scratch.logits`, which is `part` itself unless that was gathered from it.
    """
    gone = 0
    for start in range(0, part.length, SMALL_BLOCK):
        at = scattered(start, SMALL_BLOCK)
        x = logits_at(part, at)
        tied = keys_of(part, x, centre) == boundary
        weights = weights_of(part, x, tied).to(tl.float64)
        cut = tied & (tl.cumsum(weights, 0) - weights >= mass) & (tl.cumsum(tied.to(tl.int32), 0) > count)
        places = tl.load(scratch.places + at, at < tl.where(gathered, part.alive, 0), at)
        mass -= tl.sum(weights)
        count -= tl.sum(tied.to(tl.int32))
        gone += tl.sum(cut.to(tl.int32))
        tl.debug_barrier()
        tl.store(scratch.logits + places, -INFINITY, cut)
    tl.debug_barrier()
    return gone
