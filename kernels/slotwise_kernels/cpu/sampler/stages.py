"""The stages of the chain, and the draw, on one row's candidates."""

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from slotwise_kernels import philox
from slotwise_kernels import sampling_table as table
from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.jit import helper
from slotwise_kernels.cpu.sampler.candidates import CHUNK, HOLE, LOWEST
from slotwise_kernels.cpu.simd import LANES, float32_at, float64_at, int32_at, select, splat
from slotwise_kernels.sampling import LOGIT_LIMIT, MIROSTAT_SAMPLE, TAIL_FREE_FLAT


@helper
def uniform(row: Any, purpose: int) -> float:
    """As `philox.uniform`. Products wrap around in int64, which leaves their 64 bits right."""
    word = philox.WORD
    c0, c1, c2, c3 = row[table.POSITION] & word, row[table.CHOICE] & word, purpose, 0
    k0, k1 = row[table.SEED_LOW] & word, row[table.SEED_HIGH] & word
    for _ in range(philox.ROUNDS):
        left, right = philox.MULTIPLIER_0 * c0, philox.MULTIPLIER_1 * c2
        c0, c1, c2, c3 = (
            (right >> 32 ^ c1 ^ k0) & word,
            right & word,
            (left >> 32 ^ c3 ^ k1) & word,
            left & word,
        )
        k0, k1 = k0 + philox.KEY_STEP_0, k1 + philox.KEY_STEP_1
    return float(c0 << 21 | c1 >> 11) / 2.0**53


@helper
def edit(c: Any, address: int, count: int, repeat: float, frequency: float, presence: float) -> None:
    """Penalise the tokens of a list of edits. A bias is the case of a frequency penalty of -1."""
    edited, values = int32_at(address), float32_at(address + 4 * count)
    logits, tokens, length, scale = float32_at(c.logits), int32_at(c.tokens), c.length, c.scale
    for entry in range(count):
        index = int(edited[entry])
        if length < c.vocab:
            index, end = 0, length - 1
            while index < end:
                middle = (index + end) >> 1
                index, end = (middle + 1, end) if tokens[middle] < edited[entry] else (index, middle)
            if tokens[index] != edited[entry]:
                continue
        logit, value = np.float64(logits[index]), np.float64(values[entry])
        if logit == HOLE:
            continue
        if value == HOLE:
            logits[index] = HOLE
            c.alive -= 1
        else:
            logit = logit / repeat if logit > 0 else logit * repeat
            logit -= (value * frequency + (presence if value > 0 else 0.0)) / scale
            logits[index] = min(max(logit, -LOGIT_LIMIT), LOGIT_LIMIT)


@helper
def floor_at(top: Any, gap: float) -> Any:
    """The lowest float32 from `top + gap` up, even where the gap is too small to change that sum."""
    nearest = np.float32(max(top + gap, -LOGIT_LIMIT))
    return np.nextafter(nearest, np.float32(np.inf)) if np.float64(nearest) - top < gap else nearest


@helper
def deviation(c: Any, top: Any, bottom: Any) -> float:
    """The population standard deviation of the logits, which lie from `bottom` to `top`."""
    if top == bottom:
        return 0.0
    logits, length, mean, variance = c.logits, c.length, 0.0, 0.0
    for _ in range(2):  # the second pass goes about the mean that the first finds
        centre, total, squares = splat(np.float32(mean)), 0.0, 0.0
        for start in range(0, length, CHUNK):
            part, part_squares = splat(0.0), splat(0.0)
            for i in range(start, min(start + CHUNK, length), LANES):
                x = simd.load(logits + 4 * i)
                gap = (x - splat(top)) / splat(top - bottom) - centre  # at most 1, so no square overflows
                gap = select(simd.at_least(x, splat(LOWEST)), gap, splat(0.0))
                part, part_squares = part + gap, simd.fma(gap, gap, part_squares)
            total += simd.lane_sum(part)
            squares += simd.lane_sum(part_squares)
        mean, variance = total / c.alive, squares / c.alive
    return math.sqrt(variance) * float(top - bottom)


@helper
def dynamic_temperature(c: Any, temperature: float, spread: float, exponent: float) -> float:
    """The temperature for this row's entropy. Call `compute_weights` first."""
    entropy = math.log(c.total) - c.mean_gap * c.scale
    relative = min(max(entropy / math.log(c.alive), 0.0), 1.0)
    low = max(0.0, temperature - spread)
    return float(low + (temperature + spread - low) * relative**exponent)


@helper
def tail_free_count(c: Any, z: float, min_keep: int) -> int:
    """How many tokens `tfs_z` keeps, given sorted logits. In float64, since differences magnify rounding."""
    ranked, count = float32_at(c.spare), int(c.alive)
    top, total, curvature = np.float64(ranked[0]), 0.0, 0.0
    for summing in (True, False):
        running, older, old = 0.0, 0.0, 0.0
        for i in range(count):
            weight = math.exp((ranked[i] - top) * c.scale)
            running += abs((weight - old) - (old - older)) if i >= 2 else 0.0
            older, old = old, weight
            if summing:
                total += weight
            elif running > z * curvature:
                return max(i - 2, min_keep) if min_keep < count - 2 else count
        curvature = running
        if curvature < TAIL_FREE_FLAT * total:
            kept = max(int(z * (count - 2)), min_keep)
            return kept if kept < count - 2 else count
    return count


@helper
def exclude_top(c: Any, lowest: Any) -> None:
    """Cut all from the logit `lowest` up, except the last token that has just that logit."""
    logits, survivor = float32_at(c.logits), 0
    for start in range(0, c.length, LANES):
        lanes = simd.mask_bits(simd.at_least(simd.load(c.logits + 4 * start), splat(lowest)))
        while lanes:
            i = start + trailing_zeros(lanes)
            survivor = i if logits[i] == lowest else survivor
            logits[i] = HOLE
            c.alive -= 1
            lanes &= lanes - 1
    logits[survivor] = lowest
    c.alive += 1


@helper
def mirostat_count(c: Any, mu: float) -> int:
    """How many tokens Mirostat 1 keeps. Needs the likeliest MIROSTAT_SAMPLE logits sorted."""
    ranked, covariance, variance = float32_at(c.spare), 0.0, 0.0
    for i in range(min(c.alive, MIROSTAT_SAMPLE) - 1):
        step = math.log((i + 2) / (i + 1))
        covariance += step * (np.float64(ranked[i]) - ranked[i + 1]) * c.scale
        variance += step * step
    zipf, log_vocab = max(covariance / variance, 1e-9), math.log(c.vocab)
    ratio = (zipf - 1) / (1 - math.exp((1 - zipf) * log_vocab)) if abs(zipf - 1) > 1e-9 else 1 / log_vocab
    return max(int(math.exp(min((mu * math.log(2.0) + math.log(ratio)) / zipf, log_vocab + 1))), 1)


@helper
def pick(c: Any, chance: float) -> int:
    """The entry at which the running weight passes `chance` of the total. Needs weights.

    Should rounding let it pass none, the last entry that has any weight is taken.
    """
    sums, weights = float64_at(c.sums), float32_at(c.weights)
    remaining, first = chance * c.total, 0
    for chunk in range((c.length + CHUNK - 1) // CHUNK):
        if sums[chunk] > 0:
            first = chunk * CHUNK
            if remaining < sums[chunk]:
                break
            remaining -= sums[chunk]
    else:
        remaining = math.inf
    index = first
    for i in range(first, min(first + CHUNK, c.length)):
        if weights[i] > 0:
            index = i
            remaining -= weights[i]
            if remaining < 0:
                break
    return index
