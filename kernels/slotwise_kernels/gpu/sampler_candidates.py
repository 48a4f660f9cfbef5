"""One row's candidates in a program's scratch memory, and the passes over them.

As on the CPU, the list is in token order, a cut token leaves it or stays as a hole whose logit is -inf, and
`tokens` is not written while the list has its full length. Holes fill its last tile, so loads need no mask.
A program's threads share this memory: a barrier follows each pass that writes, and parts a tile's loads
from the stores that may overwrite them.
"""

import triton.language as tl

from slotwise_kernels import sampling
from slotwise_kernels.gpu.language import kernel

LOGIT_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
INFINITY = tl.constexpr(float("inf"))
GROUPS = tl.constexpr(128)  # of `floor_for_few`


@kernel()
def wide(value: tl.tensor) -> tl.tensor:
    return tl.full((), value, tl.float64)


@kernel()
def by_logit() -> tl.tensor:
    """As a `centre`: rank by the logit itself, not by its distance from one."""
    return tl.full((), INFINITY, tl.float32)


@kernel()
def load_row(
    logits: tl.tensor,
    source: tl.tensor,
    mask: tl.tensor,
    masked: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Start from a row of logits. Returns the number of candidates (-1 if a logit is invalid) and the top."""
    alive = tl.full((BLOCK,), 0, tl.int32)
    top = tl.full((BLOCK,), -INFINITY, tl.float32)
    tl.debug_barrier()
    start = 0
    while start < vocab:
        at = start + tl.arange(0, BLOCK)
        x = tl.load(source + at, at < vocab, -INFINITY)
        words = tl.load(mask + (at >> 5), at < tl.where(masked, vocab, 0), -1)
        kept = (x >= -LOGIT_LIMIT) & ((words >> (at & 31)) & 1 != 0)
        top = tl.maximum(top, tl.where(x <= LOGIT_LIMIT, tl.where(kept, x, -INFINITY), INFINITY))
        alive += kept.to(tl.int32)
        tl.store(logits + at, tl.where(kept, x, -INFINITY))
        start += BLOCK
    tl.debug_barrier()
    highest = tl.max(top)
    return tl.where(highest == INFINITY, -1, tl.sum(alive)), highest


@kernel()
def keys_of(x: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """What ranks entries, highest first. A hole's key is -inf."""
    return tl.where(centre == INFINITY, x, -tl.abs(x - centre))


@kernel()
def weights_of(x: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Probabilities, but for a factor that makes the largest 1."""
    return tl.exp((x - top) * scale.to(tl.float32))


@kernel()
def tokens_at(
    tokens: tl.tensor, at: tl.tensor, wanted: tl.tensor, length: tl.tensor, vocab: tl.tensor
) -> tl.tensor:
    return tl.load(tokens + at, wanted & (at < tl.where(length < vocab, length, 0)), at)


@kernel()
def extremes(
    logits: tl.tensor, length: tl.tensor, centre: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The candidates' lowest and highest key."""
    low = tl.full((BLOCK,), INFINITY, tl.float32)
    high = -low
    start = 0
    while start < length:
        keys = keys_of(tl.load(logits + start + tl.arange(0, BLOCK)), centre)
        low = tl.minimum(low, tl.where(keys > -INFINITY, keys, INFINITY))
        high = tl.maximum(high, keys)
        start += BLOCK
    return tl.min(low), tl.max(high)


@kernel()
def weigh(
    logits: tl.tensor, length: tl.tensor, top: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The total weight, and the expected logit less the top one."""
    weights = tl.full((BLOCK,), 0, tl.float32)  # a lane adds a few dozen terms; float64 adds the lanes
    moments = tl.full((BLOCK,), 0, tl.float32)
    start = 0
    while start < length:
        x = tl.load(logits + start + tl.arange(0, BLOCK))
        weight = weights_of(x, top, scale)
        weights += weight
        moments += weight * tl.where(weight > 0, x - top, 0.0)
        start += BLOCK
    total = tl.sum(weights.to(tl.float64))
    return total, tl.sum(moments.to(tl.float64)) / total


@kernel()
def split(
    logits: tl.tensor,
    length: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    centre: tl.tensor,
    pivot: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weight, number and lowest of the keys from `pivot` up, and the highest of the other keys."""
    mass = tl.full((BLOCK,), 0, tl.float32)
    count = tl.full((BLOCK,), 0, tl.int32)
    low = tl.full((BLOCK,), INFINITY, tl.float32)
    high = -low
    start = 0
    while start < length:
        x = tl.load(logits + start + tl.arange(0, BLOCK))
        keys = keys_of(x, centre)
        above = keys >= pivot
        mass += tl.where(above, weights_of(x, top, scale), 0.0)
        count += above.to(tl.int32)
        low = tl.minimum(low, tl.where(above, keys, INFINITY))
        high = tl.maximum(high, tl.where(above, -INFINITY, keys))
        start += BLOCK
    return tl.sum(mass.to(tl.float64)), tl.sum(count), tl.min(low), tl.max(high)


@kernel()
def compact(
    target: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    vocab: tl.tensor,
    centre: tl.tensor,
    floor: tl.tensor,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Move the logits whose key is at least `floor` to `target`, and with TOKENS their tokens too."""
    kept = 0
    start = 0
    while start < length:
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at)
        keep = keys_of(x, centre) >= floor
        if TOKENS:
            moved = tokens_at(tokens, at, keep, length, vocab)
        places = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.debug_barrier()
        tl.store(target + places, x, keep)
        if TOKENS:
            tl.store(tokens + places, moved, keep)
        kept += tl.sum(keep.to(tl.int32))
        start += BLOCK
    tl.store(target + kept + tl.arange(0, BLOCK), -INFINITY)
    tl.debug_barrier()
    return kept


@kernel()
def floor_for_few(logits: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A logit that GROUPS candidates reach, or else all do, and seldom many times more. One pass.

    It deals the entries out into groups, and takes the lowest of the groups' highest.
    """
    high = tl.full((BLOCK,), -LOGIT_LIMIT, tl.float32)
    start = 0
    while start < length:
        high = tl.maximum(high, tl.load(logits + start + tl.arange(0, BLOCK)))
        start += BLOCK
    return tl.min(tl.max(tl.reshape(high, (BLOCK // GROUPS, GROUPS)), 0))


@kernel()
def keep_best(
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    alive: tl.tensor,
    vocab: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    centre: tl.tensor,
    mass: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Keep the fewest entries, by key and then by token, that have both this weight and this number.

    A bisection on the key, whose ends snap to keys that occur. Returns the new length and `alive`.
    """
    if (mass <= 0) & (centre == INFINITY) & (count <= GROUPS) & (length > BLOCK):
        floor = floor_for_few(logits, length, BLOCK)
        length = compact(logits, logits, tokens, length, vocab, centre, floor, BLOCK, True)
        alive = length
    low, high = extremes(logits, length, centre, BLOCK)
    if (mass <= 0) & (count == 1):
        low = high
    mass_above = wide(0)  # of the keys above `high`
    count_above = 0
    while low < high:
        pivot = ((low.to(tl.float64) + high.to(tl.float64)) * 0.5).to(tl.float32)
        pivot = tl.where(pivot > low, pivot, high)
        part_mass, part_count, lowest_in, highest_out = split(
            logits, length, top, scale, centre, pivot, BLOCK
        )
        if (part_mass >= mass) & (part_count >= count):
            low = lowest_in
            if (4 * part_count <= length) & (length > BLOCK):
                length = compact(logits, logits, tokens, length, vocab, centre, low, BLOCK, True)
        else:
            high = highest_out
            mass_above = part_mass
            count_above = part_count
    length = compact(logits, logits, tokens, length, vocab, centre, low, BLOCK, True)
    alive = length

    # If several entries have the boundary's key, lower tokens go first, for as long as more are needed.
    start = tl.where(length > count_above + 1, 0, length)
    while start < length:
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at)
        tied = keys_of(x, centre) == low
        weight = tl.where(tied, weights_of(x, top, scale), 0.0).to(tl.float64)
        enough = mass_above + (tl.cumsum(weight, 0) - weight) >= mass
        cut = tied & enough & (count_above + tl.cumsum(tied.to(tl.int32), 0) > count)
        tl.debug_barrier()
        tl.store(logits + at, -INFINITY, cut)
        mass_above += tl.sum(weight)
        count_above += tl.sum(tied.to(tl.int32))
        alive -= tl.sum(cut.to(tl.int32))
        start += BLOCK
    tl.debug_barrier()
    return length, alive


@kernel()
def sort_descending(values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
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
                pair = start + tl.arange(0, BLOCK)
                first = 2 * pair - (pair & (distance - 1))
                second = first ^ tl.where(distance == run, 2 * run - 1, distance)
                left = tl.load(values + first, second < count, 0.0)
                right = tl.load(values + second, second < count, 0.0)
                tl.debug_barrier()
                tl.store(values + first, right, right > left)
                tl.store(values + second, left, right > left)
                start += BLOCK
            tl.debug_barrier()
            distance = distance >> 1
        run *= 2
