"""The sampler's one kernel. A program takes a row at a time, and runs that row's whole chain."""

import triton.language as tl

from slotwise_kernels import sampling
from slotwise_kernels import sampling_table as layout
from slotwise_kernels.gpu.language import kernel
from slotwise_kernels.gpu.sampler_candidates import (
    INFINITY,
    LOGIT_LIMIT,
    by_logit,
    compact,
    extremes,
    floor_for_few,
    keep_best,
    load_row,
    sort_descending,
    split,
    tokens_at,
    weigh,
    wide,
)
from slotwise_kernels.gpu.sampler_stages import (
    LN_2,
    deviation,
    dynamic_temperature,
    edit,
    exclude_top,
    floor_at,
    mirostat_count,
    pick,
    tail_free_count,
    uniform,
)
from slotwise_kernels.sampling import Kind


def _constants(*values: float) -> list[tl.constexpr]:
    """Only such globals are visible to a kernel, and part of the key under which it is cached."""
    return [tl.constexpr(int(value) if isinstance(value, int) else value) for value in values]


PENALTIES, DRY, TEMPERATURE, TOP_N_SIGMA, TOP_K, TFS_Z, TYP_P, TOP_P, MIN_P, XTC, MIROSTAT_1, MIROSTAT_2 = (
    _constants(*Kind)
)
DRAW_PURPOSE, TEMPERATURE_LIMIT = _constants(sampling.DRAW_PURPOSE, sampling.TEMPERATURE_LIMIT)
ROW_WORDS, CHOICE, POSITION, CHAIN, MASK = _constants(
    layout.ROW_WORDS, layout.CHOICE, layout.POSITION, layout.CHAIN, layout.MASK
)
BIAS, SEEN, REPEATS, SCORED, MU = _constants(
    layout.BIAS, layout.SEEN, layout.REPEATS, layout.SCORED, layout.MU
)
NUM_STAGES, MIN_KEEP, TOP_LOGPROBS, POST_SAMPLING, CHAIN_WORDS = _constants(
    layout.NUM_STAGES, layout.MIN_KEEP, layout.TOP_LOGPROBS, layout.POST_SAMPLING, layout.CHAIN_WORDS
)
TOKEN, CANDIDATES, FINAL_LOGPROB, LOGPROB, LISTED, TOP = _constants(
    layout.TOKEN, layout.CANDIDATES, layout.FINAL_LOGPROB, layout.LOGPROB, layout.LISTED, layout.TOP
)
NOT_FINITE, NONE_LEFT = _constants(layout.TOKEN_NOT_FINITE, layout.TOKEN_NONE_LEFT)


@kernel("rows", "columns")
def sample_rows(
    table: tl.tensor,
    sources: tl.tensor,
    results: tl.tensor,
    drawn: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    source_stride: tl.tensor,
    columns: tl.tensor,
    room: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """table: int32, from `pack_draws`; sources: float32 [rows, vocab]; results: float64 [rows, columns].

    drawn: int64 [rows], each row's token, or 0 if it has none.
    scratch: float32 [programs, 3, room], where room is at least vocab + BLOCK.
    """
    logits = scratch + tl.program_id(0).to(tl.int64) * 3 * room
    tokens = (logits + room).to(tl.pointer_type(tl.int32))
    index = tl.program_id(0)
    while index < rows:
        source, result = sources + index.to(tl.int64) * source_stride, results + index * columns
        row = table + index * ROW_WORDS
        token = _sample_row(table, row, source, result, logits, tokens, logits + 2 * room, vocab, BLOCK)
        tl.store(result + TOKEN, token.to(tl.float64))
        tl.store(drawn + index, tl.maximum(token, 0).to(tl.int64))
        index += tl.num_programs(0)


@kernel()
def _offset(table: tl.tensor, field: tl.tensor) -> tl.tensor:
    return table + (tl.load(field) >> 2)


@kernel()
def _float64_at(words: tl.tensor) -> tl.tensor:
    return tl.load(words.to(tl.pointer_type(tl.float64)))


@kernel()
def _chance(row: tl.tensor, purpose: tl.tensor) -> tl.tensor:
    seed = tl.load(row.to(tl.pointer_type(tl.int64)))
    return uniform(seed, tl.load(row + CHOICE), tl.load(row + POSITION), purpose)


@kernel()
def _logprob(logit: tl.tensor, top: tl.tensor, scale: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (logit.to(tl.float64) - top.to(tl.float64)) * scale - tl.log(total)


@kernel()
def _sample_row(
    table: tl.tensor,
    row: tl.tensor,
    source: tl.tensor,
    result: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    spare: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    chain = _offset(table, row + CHAIN)
    token = tl.load(row + SCORED)
    drawing = token < 0
    masked = drawing & (tl.load(row + MASK) != 0)
    alive, top = load_row(logits, source, _offset(table, row + MASK), masked, vocab, BLOCK)
    length, scale, total = vocab, wide(1), wide(1)

    biases = tl.load(row + BIAS + 1)
    if drawing & (alive > 0) & (biases > 0):
        edits = _offset(table, row + BIAS)
        alive -= edit(logits, tokens, length, vocab, scale, edits, biases, scale, -scale, wide(0), BLOCK // 4)
        top = extremes(logits, length, by_logit(), BLOCK)[1]

    if alive <= 0:
        token = tl.where(alive < 0, NOT_FINITE, NONE_LEFT)
    else:
        if drawing:
            stage, min_keep = chain + CHAIN_WORDS, tl.load(chain + MIN_KEEP)
            stages_left = tl.load(chain + NUM_STAGES)
            while (stages_left > 0) & (alive > 1):
                length, alive, top, scale = _apply(
                    table,
                    row,
                    stage,
                    min_keep,
                    logits,
                    tokens,
                    spare,
                    length,
                    alive,
                    vocab,
                    top,
                    scale,
                    BLOCK,
                )
                stage += 8
                stages_left -= 1
            total = weigh(logits, length, top, scale, BLOCK)[0]
            chance = _chance(row, tl.full((), DRAW_PURPOSE, tl.int32))
            index = pick(logits, length, top, scale, chance * total, BLOCK)
            token = tokens_at(tokens, index, drawing, length, vocab)
            logprob = _logprob(tl.load(logits + index), top, scale, total)
            tl.store(result + FINAL_LOGPROB, logprob)
            tl.store(result + LOGPROB, logprob)
        tl.store(result + CANDIDATES, tl.where(drawing, alive, 0).to(tl.float64))

        wanted = tl.load(chain + TOP_LOGPROBS)
        if wanted >= 0:
            if (drawing == 0) | (tl.load(chain + POST_SAMPLING) == 0):
                alive, top = load_row(logits, source, table, wanted < 0, vocab, BLOCK)
                length, scale = vocab, wide(1)
                total = weigh(logits, length, top, scale, BLOCK)[0]
                tl.store(result + LOGPROB, _logprob(tl.load(source + token), top, scale, total))
            _list_likeliest(result, wanted, logits, tokens, length, alive, vocab, top, scale, total, BLOCK)
    return token


@kernel()
def _list_likeliest(
    result: tl.tensor,
    count: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    alive: tl.tensor,
    vocab: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if (count > 0) & (count < alive):
        length, alive = keep_best(
            logits, tokens, length, alive, vocab, top, scale, by_logit(), wide(0), count, BLOCK
        )
    listed = 0
    start = 0
    while (start < length) & (count > 0):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at)
        places = listed + tl.cumsum((x > -INFINITY).to(tl.int32), 0) - 1
        kept = (x > -INFINITY) & (places < count)
        tl.store(result + TOP + 2 * places, tokens_at(tokens, at, kept, length, vocab).to(tl.float64), kept)
        tl.store(result + TOP + 2 * places + 1, _logprob(x, top, scale, total), kept)
        listed += tl.sum(kept.to(tl.int32))
        start += BLOCK
    tl.store(result + LISTED, tl.cast(listed, tl.float64))


@kernel()
def _apply(
    table: tl.tensor,
    row: tl.tensor,
    stage: tl.tensor,
    min_keep: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    spare: tl.tensor,
    length: tl.tensor,
    alive: tl.tensor,
    vocab: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Run one stage. A filter states what it keeps: all from a `floor` up, or the best by mass and count."""
    kind = _float64_at(stage).to(tl.int32)
    first, second, third = _float64_at(stage + 2), _float64_at(stage + 4), _float64_at(stage + 6)
    floor, centre, mass, count = -by_logit(), by_logit(), wide(0), alive

    if kind == XTC:
        kind = tl.where(_chance(row, third.to(tl.int32)) < first, kind, -1)
    total, mean_gap = wide(1), wide(0)
    dynamic = (kind == TEMPERATURE) & (second > 0)
    if dynamic | (kind == TYP_P) | (kind == TOP_P) | (kind == XTC) | (kind == MIROSTAT_2):
        total, mean_gap = weigh(logits, length, top, scale, BLOCK)

    if (kind == PENALTIES) | (kind == DRY):
        field = row + tl.where(kind == DRY, REPEATS, SEEN)
        repeat, frequency = tl.where(kind == DRY, 1.0, first), tl.where(kind == DRY, 1.0, second)
        edits, listed = _offset(table, field), tl.load(field + 1)
        edit(logits, tokens, length, vocab, scale, edits, listed, repeat, frequency, third, BLOCK // 4)
    elif kind == TEMPERATURE:
        if dynamic:
            first = dynamic_temperature(tl.log(total) - mean_gap * scale, alive, first, second, third)
        if first * TEMPERATURE_LIMIT < scale:
            count = tl.minimum(alive, 1)
        else:
            scale = tl.maximum(scale / first, 1 / TEMPERATURE_LIMIT)
    elif kind == TOP_N_SIGMA:
        floor = floor_at(top, -first * deviation(logits, length, alive, top, BLOCK))
        count = tl.minimum(alive, 1)
    elif kind == TOP_K:
        count = tl.minimum(first, alive.to(tl.float64)).to(tl.int32)
    elif (kind == TFS_Z) | (kind == MIROSTAT_1):
        lowest = tl.full((), -LOGIT_LIMIT, tl.float32)
        if kind == MIROSTAT_1:
            lowest = floor_for_few(logits, length, BLOCK)
        ranked = compact(spare, logits, tokens, length, vocab, centre, lowest, BLOCK, False)
        sort_descending(spare, ranked, BLOCK // 2)
        if kind == MIROSTAT_1:
            count = mirostat_count(spare, alive, vocab, scale, _float64_at(row + MU))
        else:
            count = tail_free_count(spare, alive, top, scale, first, min_keep, BLOCK // 4)
    elif kind == TYP_P:
        centre, count = (top.to(tl.float64) + mean_gap).to(tl.float32), min_keep
        # The next float64, since the mass is to be exceeded, not just reached.
        mass = (tl.abs(first * total).to(tl.int64, bitcast=True) + 1).to(tl.float64, bitcast=True)
    elif kind == TOP_P:
        mass, count = first * total, min_keep
    elif kind == MIN_P:
        floor, count = floor_at(top, tl.log(first) / scale), min_keep
    elif kind == XTC:
        threshold = floor_at(top, tl.log(second * total) / scale)
        above = split(logits, length, top, scale, centre, threshold, BLOCK)
        if (above[1] > 1) & (alive - (above[1] - 1) >= min_keep):
            exclude_top(logits, length, above[2], BLOCK)
            alive -= above[1] - 1
    elif kind == MIROSTAT_2:
        floor = floor_at(top, (tl.log(total) - _float64_at(row + MU) * LN_2) / scale)
        count = tl.minimum(alive, 1)

    reaching = (floor <= top).to(tl.int32)  # at least
    if (floor > -INFINITY) & (count > 1):
        reaching = split(logits, length, top, scale, centre, floor, BLOCK)[1]
    if (floor > -INFINITY) & (reaching >= count):
        length = compact(logits, logits, tokens, length, vocab, centre, floor, BLOCK, True)
        alive = length
    elif count < alive:
        length, alive = keep_best(
            logits, tokens, length, alive, vocab, top, scale, centre, mass, count, BLOCK
        )
    if (kind == PENALTIES) | (kind == DRY) | (kind == TYP_P) | (kind == XTC):
        top = extremes(logits, length, by_logit(), BLOCK)[1]
    return length, alive, top, scale
