"""One row's candidates in a thread's workspace, and the vector passes over them.

The list is always in token order. A token that is cut either leaves it, or stays as a hole whose logit is
-inf. While the list has its full length, an entry's index is its token, and `tokens` is not written.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.simd import LANES, float32_at, float64_at, int32_at, select, splat
from slotwise_kernels.sampling import LOGIT_LIMIT

CHUNK = 256  # entries that are summed in float32; the chunks are summed in float64
HOLE = np.float32(-np.inf)
LOWEST = np.float32(-LOGIT_LIMIT)
BY_LOGIT = np.float32(np.inf)  # as a `centre`: rank by the logit itself, not by its distance from one

BUFFERS = ("logits", "tokens", "weights", "sums", "spare")  # addresses; each has room for vocab + CHUNK words
CANDIDATES = np.dtype(
    [(name, np.int64) for name in (*BUFFERS, "vocab", "length", "alive")]
    + [("scale", np.float64), ("total", np.float64), ("mean_gap", np.float64), ("top", np.float32)],
    align=True,
)
candidates_at = simd.operation(numba.from_dtype(CANDIDATES), types.int64)(
    lambda builder, at: builder.inttoptr(at, ir.ArrayType(ir.IntType(8), CANDIDATES.itemsize).as_pointer())
)


@helper
def load_row(c: Any, source: int, mask: int) -> bool:
    """Start from a row of logits and, unless its address is 0, a mask. False if one is NaN or too large."""
    logits, vocab = c.logits, c.vocab
    last = vocab // LANES * LANES
    simd.store(logits + 4 * last, splat(HOLE))
    for i in range(last, vocab):  # a whole vector from the source would read past the row
        float32_at(logits)[i] = float32_at(source)[i]
    zero, one = splat(0.0), splat(1.0)
    lane_bits = simd.splat_int(1) << simd.lane_numbers()
    alive, invalid = zero, zero
    for i in range(0, vocab, LANES):
        x = simd.load((source if i < last else logits) + 4 * i)
        invalid = invalid + select(simd.at_least(splat(-LOWEST), x), zero, one)
        if mask:
            bits = simd.splat_int(simd.uint16_at(mask)[i >> 4]) & lane_bits
            x = select(simd.greater_ints(bits, simd.splat_int(0)), x, splat(HOLE))
        kept = simd.at_least(x, splat(LOWEST))
        simd.store(logits + 4 * i, select(kept, x, splat(HOLE)))
        alive = alive + select(kept, one, zero)
    c.length, c.alive, c.scale = vocab, np.int64(simd.lane_sum(alive)), 1.0
    return bool(simd.lane_sum(invalid) == 0)


@inline
def token_at(c: Any, index: int) -> Any:
    return index if c.length == c.vocab else np.int64(int32_at(c.tokens)[index])


@inline
def keys_at(logits: int, index: int, centre: Any) -> Any:
    """The sort keys of 16 entries: their logits, or minus their distance from `centre`. A hole's is -inf."""
    x = simd.load(logits + 4 * index)
    return x if centre == BY_LOGIT else simd.minimum(x - splat(centre), splat(centre) - x)


@inline
def _lane_min(vector: Any) -> Any:
    return -simd.lane_max(splat(0.0) - vector)


@helper
def highest(c: Any, centre: Any) -> Any:
    logits, high = c.logits, splat(HOLE)
    for i in range(0, c.length, LANES):
        high = simd.maximum(high, keys_at(logits, i, centre))
    return simd.lane_max(high)


@helper
def split(c: Any, centre: Any, pivot: Any) -> tuple[Any, Any, Any, Any]:
    """The weight, number and lowest of the keys from `pivot` up, and the highest of the other keys."""
    logits, weights, length = c.logits, c.weights, c.length
    mass, zero = 0.0, splat(0.0)
    count, low, high = zero, splat(-HOLE), splat(HOLE)
    for start in range(0, length, CHUNK):
        part = zero
        for i in range(start, min(start + CHUNK, length), LANES):
            keys = keys_at(logits, i, centre)
            above = simd.at_least(keys, splat(pivot))
            part = part + select(above, simd.load(weights + 4 * i), zero)
            count = count + select(above, splat(1.0), zero)
            low = simd.minimum(low, select(above, keys, splat(-HOLE)))
            high = simd.maximum(high, select(above, splat(HOLE), keys))
        mass += simd.lane_sum(part)
    return mass, np.int64(simd.lane_sum(count)), _lane_min(low), simd.lane_max(high)


@helper
def compute_weights(c: Any) -> None:
    """Set `weights` (1 for the likeliest), their `sums` by chunk and `total`, `top` and `mean_gap`.

    `mean_gap` is the expected logit less the top one.
    """
    logits, weights, length = c.logits, c.weights, c.length
    c.top = highest(c, BY_LOGIT)
    top, scale = splat(c.top), splat(np.float32(c.scale))
    total, moment = 0.0, 0.0
    for start in range(0, length, CHUNK):
        part, part_moment = splat(0.0), splat(0.0)
        for i in range(start, min(start + CHUNK, length), LANES):
            gap = simd.maximum(simd.load(logits + 4 * i) - top, splat(4 * LOWEST))  # finite for a hole too
            weight = simd.exp(gap * scale)
            simd.store(weights + 4 * i, weight)
            part, part_moment = part + weight, simd.fma(weight, gap, part_moment)
        float64_at(c.sums)[start // CHUNK] = simd.lane_sum(part)
        total += simd.lane_sum(part)
        moment += simd.lane_sum(part_moment)
    c.total, c.mean_gap = total, moment / total


@helper
def compact(c: Any, centre: Any, floor: Any) -> None:
    """Keep the entries whose key is at least `floor`, with their weights."""
    address, length, dense = c.logits, c.length, c.length == c.vocab
    logits, weights, tokens = float32_at(address), float32_at(c.weights), int32_at(c.tokens)
    kept = 0
    for start in range(0, length, LANES):
        lanes = simd.mask_bits(simd.at_least(keys_at(address, start, centre), splat(floor)))
        while lanes:
            i = start + trailing_zeros(lanes)
            logits[kept], weights[kept], tokens[kept] = logits[i], weights[i], i if dense else tokens[i]
            kept += 1
            lanes &= lanes - 1
    simd.store(address + 4 * kept, splat(HOLE))
    c.length = c.alive = kept


@helper
def floor_for(c: Any, count: int) -> Any:
    """A cheap lower bound on the `count`-th highest logit, found in one pass.

    It deals the entries out into `count` or more groups, and takes the lowest of the groups' highest.
    """
    logits, length = c.logits, c.length
    stride = (count + LANES - 1) // LANES * LANES
    if length < 16 * stride:
        return LOWEST
    floor = splat(-HOLE)
    for first in range(0, stride, LANES):
        high = splat(HOLE)
        for i in range(first, length, stride):
            high = simd.maximum(high, simd.load(logits + 4 * i))
        floor = simd.minimum(floor, high)
    return max(_lane_min(floor), LOWEST)


@helper
def keep_best(c: Any, centre: Any, mass: float, count: int) -> None:
    """Keep the fewest entries, by key and then by token, that have both this weight and this number.

    It bisects on the key, moving each bound to a key that occurs. With `mass` 0 it needs no weights.
    """
    if count >= c.alive:
        return
    floor = floor_for(c, count) if mass <= 0 and centre == BY_LOGIT else LOWEST
    if floor > LOWEST:
        compact(c, centre, floor)
    _, reaching, low, _ = split(c, centre, np.float32(4 * LOWEST))
    high = highest(c, centre)
    mass_above, count_above = 0.0, 0  # of the keys above `high`
    while low < high:
        pivot = np.float32((np.float64(low) + np.float64(high)) / 2)
        part_mass, part_count, lowest_in, highest_out = split(c, centre, pivot if pivot > low else high)
        if (mass <= 0 or part_mass >= mass) and part_count >= count:
            low, reaching = lowest_in, part_count
            if 8 * reaching <= c.length:
                compact(c, centre, low)
        else:
            high, mass_above, count_above = highest_out, part_mass, part_count
    compact(c, centre, low)
    if reaching == count_above + 1:
        return
    # Several entries have the boundary's key. Lower tokens go first, for as long as more are needed.
    for start in range(0, c.length, LANES):
        lanes = simd.mask_bits(simd.equal(keys_at(c.logits, start, centre), splat(low)))
        while lanes:
            i = start + trailing_zeros(lanes)
            if (mass <= 0 or mass_above >= mass) and count_above >= count:
                float32_at(c.logits)[i] = HOLE
                c.alive -= 1
            mass_above += float32_at(c.weights)[i]
            count_above += 1
            lanes &= lanes - 1


@helper
def sort_logits(c: Any, floor: Any) -> int:
    """Put the logits from `floor` up into `spare`, highest first, and return their number.

    A radix sort. It uses `sums` for its counts, and `weights` as its second buffer.
    """
    logits, spare, count = float32_at(c.logits), float32_at(c.spare), 0
    for i in range(c.length):
        spare[count] = logits[i]
        count += logits[i] >= floor
    starts, source, target = int32_at(c.sums), int32_at(c.spare), int32_at(c.weights)
    for shift in range(0, 32, 8):
        for digit in range(256):
            starts[digit] = 0
        for i in range(count):
            starts[_digit(source[i], shift)] += 1
        start = 0
        for digit in range(256):
            starts[digit], start = start, start + starts[digit]
        for i in range(count):
            digit = _digit(source[i], shift)
            target[starts[digit]] = source[i]
            starts[digit] += 1
        source, target = target, source
    return count


@inline
def _digit(bits: Any, shift: int) -> Any:
    """A byte of a float's bits, changed so that unsigned order is the floats' descending order."""
    return ((bits if bits < 0 else bits ^ 0x7FFFFFFF) >> shift) & 255
