"""One row's candidates, and the passes over them.

The candidates are a list of logits in token order. It starts as the model's row, read in place, and moves
to the program's scratch memory when it is edited or has become short. An entry under the list's `floor` is
a hole, so most cuts only raise the floor.

A pass loads one tile ahead, keeps its sums by lane and reduces them once, in a fixed order. (Triton's own
pipelining goes through shared memory, and doubles the instructions.) A program's threads share the scratch
memory, so a barrier comes before and after each pass that writes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from slotwise_kernels import sampling
from slotwise_kernels.gpu.language import kernel

WARPS = 16
BLOCK = tl.constexpr(8192)  # entries in a tile of a pass over a long list
SMALL_BLOCK = tl.constexpr(2048)  # entries in a tile of a pass that usually gets a short list
VECTOR = tl.constexpr(4)  # entries in a 16-byte load

LOGIT_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(math.log2(math.e))


def subroutine(function: Callable[..., object]) -> Any:
    """A device function that is called, not inlined. Its arguments and results must be scalars.

    Inlined, every pass has its indices hoisted out of the loops over rows and stages, and they spill.
    """
    return triton.jit(function, noinline=True)


class Candidates(NamedTuple):
    logits: tl.tensor  # a pointer
    length: tl.tensor  # holes pad it to a multiple of VECTOR
    floor: tl.tensor  # at least -LOGIT_LIMIT
    alive: tl.tensor  # how many entries are not holes
    top: tl.tensor  # the highest logit
    scale: tl.tensor  # float64: the inverse of all temperatures so far


class Scratch(NamedTuple):
    """A program's own memory. Each array has room for the whole vocabulary."""

    vocab: tl.tensor
    logits: tl.tensor
    tokens: tl.tensor  # each entry's token; unused until the list is shorter than the vocabulary
    spare: tl.tensor  # a second list of logits
    marks: tl.tensor  # a bit for each entry
    places: tl.tensor  # the indices of the marked entries


@kernel()
def wide(value: tl.tensor) -> tl.tensor:
    return tl.full((), value, tl.float64)


@kernel()
def no_floor() -> tl.tensor:
    return tl.full((), -LOGIT_LIMIT, tl.float32)


@kernel()
def by_logit() -> tl.tensor:
    """As a `centre`: rank by the logit itself, not by its distance from one."""
    return tl.full((), INFINITY, tl.float32)


@kernel()
def padded(count: tl.tensor) -> tl.tensor:
    return ((count + (VECTOR - 1)) >> 2) * VECTOR


@kernel()
def scattered(start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Indices to load one by one. That is the layout of a scattered store, which then needs no conversion."""
    return tl.max_contiguous(start + tl.arange(0, SIZE), 1)


@kernel()
def with_scale(row: Candidates, scale: tl.tensor) -> Candidates:
    return Candidates(row.logits, row.length, row.floor, row.alive, row.top, scale)


@kernel()
def aligned(logits: tl.tensor) -> tl.tensor:
    """The same pointer, known to allow 16-byte accesses. The compiler forgets that across calls."""
    return tl.multiple_of((logits.to(tl.int64) & -16).to(logits.dtype), 16)


@kernel()
def vectors_at(row: Candidates, start: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The logits at `start + lanes`, which come in whole aligned vectors."""
    return tl.load(aligned(row.logits + start) + lanes, lanes < padded(row.length - start), -INFINITY)


@kernel()
def logits_at(row: Candidates, at: tl.tensor) -> tl.tensor:
    return tl.load(row.logits + at, at < row.length, -INFINITY)


@kernel()
def tile(row: Candidates, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return vectors_at(row, start, tl.arange(0, SIZE))


@kernel()
def by_lane(values: tl.tensor) -> tl.tensor:
    """A tile as [n, SMALL_BLOCK]. One thread holds each column, so reducing axis 0 needs no exchange."""
    return tl.reshape(values, (values.numel // SMALL_BLOCK, SMALL_BLOCK))


@kernel()
def tokens_at(row: Candidates, scratch: Scratch, at: tl.tensor) -> tl.tensor:
    return tl.load(scratch.tokens + at, at < tl.where(row.length < scratch.vocab, row.length, 0), at)


@kernel()
def keys_of(row: Candidates, x: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """What ranks entries, highest first. A hole's key is -inf."""
    return tl.where(x >= row.floor, tl.where(centre == INFINITY, x, -tl.abs(x - centre)), -INFINITY)


@kernel()
def weights_of(row: Candidates, x: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Probabilities, but for a factor that makes the largest 1. With a scale of 0, sums of them count."""
    return tl.where(wanted, tl.exp2((x - row.top) * (row.scale * LOG2_E).to(tl.float32)), 0.0)


@kernel()
def _reduce_row(alive: tl.tensor, tops: tl.tensor) -> tuple[tl.tensor, ...]:
    top = tl.max(tops)
    return tl.where(top == INFINITY, -1, tl.sum(alive)), top


@subroutine
def read_row(source: tl.tensor, vocab: tl.tensor) -> Candidates:
    """Start from a row of whole aligned vectors, in place. `alive` is -1 if a logit is invalid."""
    row = Candidates(source, vocab, no_floor(), vocab, no_floor(), wide(1))
    counts = tl.full((SMALL_BLOCK,), 0, tl.int32)
    tops = tl.full((SMALL_BLOCK,), -INFINITY, tl.float32)
    ahead = tile(row, 0, BLOCK)
    for start in range(0, vocab, BLOCK):
        x, ahead = ahead, tile(row, start + BLOCK, BLOCK)
        tops = tl.maximum(tops, tl.max(by_lane(tl.where(x <= LOGIT_LIMIT, x, INFINITY)), 0))
        counts += tl.sum(by_lane((x >= -LOGIT_LIMIT).to(tl.int32)), 0)
    alive, top = _reduce_row(counts, tops)
    return Candidates(source, vocab, no_floor(), alive, top, wide(1))


@subroutine
def copy_row(source: tl.tensor, scratch: Scratch, mask: tl.tensor, masked: tl.tensor) -> Candidates:
    """As `read_row`, but from a copy of any row, with holes where the mask has no bit."""
    vocab, words, bits = scratch.vocab, tl.arange(0, BLOCK // 32)[:, None], tl.arange(0, 32)[None, :]
    mask_words = tl.where(masked, (vocab + 31) // 32, 0)
    lanes = 32 * words + bits
    counts = tl.full((SMALL_BLOCK,), 0, tl.int32)
    tops = tl.full((SMALL_BLOCK,), -INFINITY, tl.float32)
    tl.debug_barrier()
    ahead = tl.load(source + lanes, lanes < vocab, -INFINITY)
    allowed_ahead = tl.load(mask + words, words < mask_words, -1)
    for start in range(0, vocab, BLOCK):
        end, word = start + BLOCK, (start + BLOCK) // 32
        x, ahead = ahead, tl.load(source + end + lanes, lanes < vocab - end, -INFINITY)
        allowed, allowed_ahead = allowed_ahead, tl.load(mask + word + words, words < mask_words - word, -1)
        kept = (allowed & (1 << bits) != 0) & (x >= -LOGIT_LIMIT)
        x = tl.where(x <= LOGIT_LIMIT, tl.where(kept, x, -INFINITY), INFINITY)
        tops = tl.maximum(tops, tl.max(by_lane(x), 0))
        counts += tl.sum(by_lane(kept.to(tl.int32)), 0)
        tl.store(aligned(scratch.logits + start) + lanes, x)
    tl.debug_barrier()
    alive, top = _reduce_row(counts, tops)
    return Candidates(scratch.logits, padded(vocab), no_floor(), alive, top, wide(1))


@subroutine
def rewrite(row: Candidates, scratch: Scratch, centre: tl.tensor, low: tl.tensor) -> Candidates:
    """Move the list to the scratch memory, with -inf for each key under `low`. `alive` and `top` stay."""
    tl.debug_barrier()
    ahead = tile(row, 0, BLOCK)
    for start in range(0, row.length, BLOCK):
        x, ahead = ahead, tile(row, start + BLOCK, BLOCK)
        kept = keys_of(row, x, centre) >= low
        tl.store(aligned(scratch.logits + start) + tl.arange(0, BLOCK), tl.where(kept, x, -INFINITY))
    tl.debug_barrier()
    return Candidates(scratch.logits, row.length, no_floor(), row.alive, row.top, row.scale)


@kernel()
def writable(row: Candidates, scratch: Scratch) -> Candidates:
    """The same candidates, in a list whose entries may be given any value."""
    if (row.logits.to(tl.int64) != scratch.logits.to(tl.int64)) | (row.floor > -LOGIT_LIMIT):
        row = rewrite(row, scratch, by_logit(), row.floor)
    return row


@subroutine
def highest(row: Candidates) -> tl.tensor:
    """The top logit, after edits that may have lowered it."""
    tops = tl.full((SMALL_BLOCK,), -INFINITY, tl.float32)
    ahead = tile(row, 0, BLOCK)
    for start in range(0, row.length, BLOCK):
        x, ahead = ahead, tile(row, start + BLOCK, BLOCK)
        tops = tl.maximum(tops, tl.max(by_lane(x), 0))
    return tl.max(tops)


@subroutine
def weigh(row: Candidates) -> tl.tensor:
    """The total weight."""
    weights = tl.full((SMALL_BLOCK,), 0, tl.float32)
    ahead = tile(row, 0, BLOCK)
    for start in range(0, row.length, BLOCK):
        x, ahead = ahead, tile(row, start + BLOCK, BLOCK)
        weights += tl.sum(by_lane(weights_of(row, x, x >= row.floor)), 0)
    return tl.sum(weights).to(tl.float64)


@subroutine
def mark(row: Candidates, scratch: Scratch, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, ...]:
    """Mark the logits from `low` to `high`, both included. Returns the weight and number of those above."""
    low, bits = tl.maximum(low, row.floor), tl.arange(0, 32)[None, :]
    lanes = 32 * tl.arange(0, BLOCK // 32)[:, None] + bits
    mass = tl.full((SMALL_BLOCK,), 0, tl.float32)
    count = tl.full((SMALL_BLOCK,), 0, tl.int32)
    tl.debug_barrier()
    ahead = vectors_at(row, 0, lanes)
    for start in range(0, row.length, BLOCK):
        x, ahead = ahead, vectors_at(row, start + BLOCK, lanes)
        above = x > high
        mass += tl.sum(by_lane(weights_of(row, x, above)), 0)
        count += tl.sum(by_lane(above.to(tl.int32)), 0)
        marks = tl.sum(tl.where((x >= low) & ~above, 1 << bits, 0), 1)
        tl.store(scratch.marks + start // 32 + tl.arange(0, BLOCK // 32), marks)
    tl.debug_barrier()
    return tl.sum(mass).to(tl.float64), tl.sum(count)


@kernel()
def _count_bits(words: tl.tensor) -> tl.tensor:
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@subroutine
def list_marked(row: Candidates, scratch: Scratch, most: tl.tensor) -> tl.tensor:
    """Count the marks, and unless there are over `most`, write their indices to `places`, in order."""
    marked = 0
    for start in range(0, row.length, 32 * 2 * SMALL_BLOCK):
        word = scattered(start // 32, 2 * SMALL_BLOCK)
        marks = tl.load(scratch.marks + word, 32 * word < row.length, 0)
        counts = _count_bits(marks)
        places = marked + tl.cumsum(counts, 0) - counts
        marked += tl.sum(counts)
        for taken in range(tl.where(marked <= most, tl.max(counts), 0)):  # each word's lowest bit in turn
            rest = marks & (marks - 1)
            bit = _count_bits((marks ^ rest) - 1)
            tl.store(scratch.places + places + taken, 32 * word + bit, marks != 0)
            marks = rest
    tl.debug_barrier()
    return marked


@subroutine
def gather(row: Candidates, scratch: Scratch, count: tl.tensor, COMPACT: tl.constexpr) -> Candidates:
    """The entries at `places`, as a second list in `spare`; or with COMPACT, in place of `row`."""
    target = scratch.logits if COMPACT else scratch.spare
    for start in range(0, count, SMALL_BLOCK):
        at = scattered(start, SMALL_BLOCK)
        places = tl.load(scratch.places + at, at < count, scratch.vocab + VECTOR)
        x = logits_at(row, places)
        if COMPACT:
            tokens = tokens_at(row, scratch, places)  # the padding's are beyond the vocabulary
            tl.debug_barrier()
            tl.store(scratch.tokens + at, tokens, at < padded(count))
        tl.store(target + at, x, at < padded(count))
    tl.debug_barrier()
    return Candidates(target, padded(count), no_floor(), count, row.top, row.scale)
