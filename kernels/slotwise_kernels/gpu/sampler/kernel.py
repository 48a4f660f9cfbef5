"""The sampler's one kernel. A program takes a row at a time, and runs that row's whole chain."""

import triton.language as tl

from slotwise_kernels import sampling
from slotwise_kernels import sampling_table as layout
from slotwise_kernels.gpu.language import kernel
from slotwise_kernels.gpu.sampler.candidates import (
    INFINITY,
    SMALL_BLOCK,
    VECTOR,
    Candidates,
    Scratch,
    by_logit,
    copy_row,
    logits_at,
    no_floor,
    read_row,
    scattered,
    subroutine,
    tokens_at,
    weigh,
    wide,
    with_scale,
)
from slotwise_kernels.gpu.sampler.cuts import keep_best, keep_from
from slotwise_kernels.gpu.sampler.stages import (
    LN_2,
    deviation,
    dynamic_temperature,
    edit,
    exclude_top,
    floor_at,
    floor_for_few,
    mean_gap,
    mirostat_count,
    pick,
    rank,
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


@kernel("results", "drawn", "rows", "columns")
def sample_rows(
    table: tl.tensor,
    sources: tl.tensor,
    results: tl.tensor,
    drawn: tl.tensor,
    memory: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    source_stride: tl.tensor,
    columns: tl.tensor,
    room: tl.tensor,
) -> None:
    """table: int32, from `pack_draws`; sources: float32 [rows, vocab]; results: float64 [rows, columns].

    drawn: int64 [rows], each row's token, or 0 if it has none.
    memory: float32 [programs, 4 * room + room / 32], where room is vocab rounded up to whole tiles.
    """
    own = memory + tl.program_id(0).to(tl.int64) * (4 * room + room // 32)
    words = own.to(tl.pointer_type(tl.int32))
    scratch = Scratch(vocab, own, words + room, own + 2 * room, words + 4 * room, words + 3 * room)
    index = tl.program_id(0)
    while index < rows:
        source, result = sources + index.to(tl.int64) * source_stride, results + index * columns
        token = _sample_row(table, table + index * ROW_WORDS, source, result, scratch)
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
def _chance(draw: tl.tensor, purpose: tl.tensor) -> tl.tensor:
    seed = tl.load(draw.to(tl.pointer_type(tl.int64)))
    return uniform(seed, tl.load(draw + CHOICE), tl.load(draw + POSITION), purpose)


@kernel()
def _logprob(row: Candidates, logit: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (logit.to(tl.float64) - row.top.to(tl.float64)) * row.scale - tl.log(total)


@kernel()
def _load(
    source: tl.tensor, scratch: Scratch, mask: tl.tensor, masked: tl.tensor, edited: tl.tensor
) -> Candidates:
    """Read a row in place if it can be. One that will be edited is copied at once, which saves a pass."""
    if masked | edited | (source.to(tl.int64) % 16 != 0) | (scratch.vocab % VECTOR != 0):
        row: Candidates = copy_row(source, scratch, mask, masked)
    else:
        row = read_row(source, scratch.vocab)
    return row


@kernel()
def _sample_row(
    table: tl.tensor, draw: tl.tensor, source: tl.tensor, result: tl.tensor, scratch: Scratch
) -> tl.tensor:
    chain = _offset(table, draw + CHAIN)
    token, biases = tl.load(draw + SCORED), tl.load(draw + BIAS + 1)
    stages_left, min_keep = tl.load(chain + NUM_STAGES), tl.load(chain + MIN_KEEP)
    wanted = tl.load(chain + TOP_LOGPROBS)
    drawing = token < 0
    masked = drawing & (tl.load(draw + MASK) != 0)
    edited = drawing & (biases + tl.load(draw + SEEN + 1) + tl.load(draw + REPEATS + 1) > 0)
    row = _load(source, scratch, _offset(table, draw + MASK), masked, edited)
    if drawing & (row.alive > 0) & (biases > 0):
        row = edit(row, scratch, _offset(table, draw + BIAS), biases, wide(1), wide(-1), wide(0))

    if row.alive <= 0:
        token = tl.where(row.alive < 0, NOT_FINITE, NONE_LEFT)
    else:
        total = wide(1)
        if drawing:
            stage = chain + CHAIN_WORDS
            while (stages_left > 0) & (row.alive > 1):
                row = _apply(table, draw, stage, min_keep, row, scratch)
                stage += 8
                stages_left -= 1
            index, total = pick(row, _chance(draw, tl.full((), DRAW_PURPOSE, tl.int32)))
            token = tokens_at(row, scratch, index)
            logprob = _logprob(row, tl.load(row.logits + index), total)
            tl.store(result + FINAL_LOGPROB, logprob)
            tl.store(result + LOGPROB, logprob)
        tl.store(result + CANDIDATES, tl.where(drawing, row.alive, 0).to(tl.float64))

        if wanted >= 0:
            if (drawing == 0) | (tl.load(chain + POST_SAMPLING) == 0):
                if drawing:
                    row = _load(source, scratch, table, wanted < 0, wanted < 0)
                total = weigh(row)
                tl.store(result + LOGPROB, _logprob(row, tl.load(source + token), total))
            _list_likeliest(result, wanted, row, scratch, total)
    return token


@subroutine
def _list_likeliest(
    result: tl.tensor, count: tl.tensor, row: Candidates, scratch: Scratch, total: tl.tensor
) -> None:
    if (count > 0) & (count < row.alive):
        row = keep_best(row, scratch, by_logit(), wide(0), total, count)
    listed = 0
    for start in range(0, tl.where(count > 0, row.length, 0), SMALL_BLOCK):
        at = scattered(start, SMALL_BLOCK)
        x = logits_at(row, at)
        places = listed + tl.cumsum((x >= row.floor).to(tl.int32), 0) - 1
        kept = (x >= row.floor) & (places < count)
        tl.store(result + TOP + 2 * places, tokens_at(row, scratch, at).to(tl.float64), kept)
        tl.store(result + TOP + 2 * places + 1, _logprob(row, x, total), kept)
        listed += tl.sum(kept.to(tl.int32))
    tl.store(result + LISTED, tl.cast(listed, tl.float64))


@kernel()
def _apply(
    table: tl.tensor,
    draw: tl.tensor,
    stage: tl.tensor,
    min_keep: tl.tensor,
    row: Candidates,
    scratch: Scratch,
) -> Candidates:
    """Run one stage. A filter states what it keeps: all from a `floor` up, or the best by mass and count."""
    kind = _float64_at(stage).to(tl.int32)
    first, second, third = _float64_at(stage + 2), _float64_at(stage + 4), _float64_at(stage + 6)
    alive, top, scale = row.alive, row.top, row.scale
    floor, centre, mass, count = -by_logit(), by_logit(), wide(0), alive

    if kind == XTC:
        kind = tl.where(_chance(draw, third.to(tl.int32)) < first, kind, -1)
    total, gap = wide(1), wide(0)
    dynamic = (kind == TEMPERATURE) & (second > 0)
    if dynamic | (kind == TYP_P) | (kind == TOP_P) | (kind == XTC) | (kind == MIROSTAT_2):
        total = weigh(row)
    if dynamic | (kind == TYP_P):
        gap = mean_gap(row, total)

    if (kind == PENALTIES) | (kind == DRY):
        field = draw + tl.where(kind == DRY, REPEATS, SEEN)
        repeat, frequency = tl.where(kind == DRY, 1.0, first), tl.where(kind == DRY, 1.0, second)
        if tl.load(field + 1) > 0:
            row = edit(row, scratch, _offset(table, field), tl.load(field + 1), repeat, frequency, third)
    elif kind == TEMPERATURE:
        if dynamic:
            first = dynamic_temperature(tl.log(total) - gap * scale, alive, first, second, third)
        if first * TEMPERATURE_LIMIT < scale:
            count = tl.minimum(alive, 1)
        else:
            row = with_scale(row, tl.maximum(scale / first, 1 / TEMPERATURE_LIMIT))
    elif kind == TOP_N_SIGMA:
        floor = floor_at(top, -first * deviation(row))
        count = tl.minimum(alive, 1)
    elif kind == TOP_K:
        count = tl.minimum(first, alive.to(tl.float64)).to(tl.int32)
    elif (kind == TFS_Z) | (kind == MIROSTAT_1):
        lowest = no_floor()
        if kind == MIROSTAT_1:
            lowest = floor_for_few(row)
        ranked = rank(row, scratch, lowest)
        if kind == MIROSTAT_1:
            count = mirostat_count(ranked, alive, scratch.vocab, scale, _float64_at(draw + MU))
        else:
            count = tail_free_count(ranked, alive, top, scale, first, min_keep)
    elif kind == TYP_P:
        centre, count = (top.to(tl.float64) + gap).to(tl.float32), min_keep
        # The next float64, since the mass is to be exceeded, not just reached.
        mass = (tl.abs(first * total).to(tl.int64, bitcast=True) + 1).to(tl.float64, bitcast=True)
    elif kind == TOP_P:
        mass, count = first * total, min_keep
    elif kind == MIN_P:
        floor, count = floor_at(top, tl.log(first) / scale), min_keep
    elif kind == XTC:
        row = exclude_top(row, scratch, floor_at(top, tl.log(second * total) / scale), min_keep)
    elif kind == MIROSTAT_2:
        floor = floor_at(top, (tl.log(total) - _float64_at(draw + MU) * LN_2) / scale)
        count = tl.minimum(alive, 1)

    done = count >= alive
    if (floor > -INFINITY) & (count < alive):
        row, done = keep_from(row, scratch, floor, count)
    if done == 0:
        row = keep_best(row, scratch, centre, mass, total, count)
    return row
