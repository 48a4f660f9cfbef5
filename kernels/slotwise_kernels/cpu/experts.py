"""A mixture of experts: sort rows by expert, so that each expert's weights are read once."""

import math
from typing import Any

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.formats import BF16, FP32, GROUP, round_up
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.nonlinear import times_sigmoid
from slotwise_kernels.cpu.records import BLOCK_ROWS, RUN_BYTES, rows_at, run_at
from slotwise_kernels.cpu.rows import quantized_address, row_address
from slotwise_kernels.cpu.simd import LANES


def scratch_bytes(num_experts: int) -> int:
    return 8 * round_up(num_experts + LANES, GROUP)


@inline
def _load_below(values: int, first: int, count: int) -> Any:
    """16 of `count` values, and -inf beyond those."""
    inside = simd.first_lanes(count - first)
    return simd.select(inside, simd.load(values + 4 * first), simd.splat(-math.inf))


@helper
def _best(values: int, count: int) -> int:
    """The index of the first largest value. It is below `count` even if all are NaN."""
    peaks = simd.splat(-math.inf)
    for first in range(0, count, LANES):
        peaks = simd.maximum(_load_below(values, first, count), peaks)
    peak, index = simd.splat(simd.lane_max(peaks)), 0
    while index < count and not simd.mask_bits(simd.equal(simd.load(values + 4 * index), peak)):
        index += LANES
    while index < count and simd.float32_at(values)[index] != simd.first_lane(peak):
        index += 1
    return min(index, count - 1)


@helper
def _drop_groups(state: Any, merits: int, totals: int) -> None:
    """Give the experts outside the best groups a merit of -inf; see `spec.ExpertGroups`."""
    size, merit, total = (
        state.num_experts // state.num_groups,
        simd.float32_at(merits),
        simd.float32_at(totals),
    )
    for group in range(state.num_groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merit[expert]), max(second, min(best, merit[expert]))
        total[group] = best + second if state.group_ranked_by == 2 else best
    for _ in range(state.active_groups):
        total[_best(totals, state.num_groups)] = -math.inf
    for expert in range(state.num_experts):
        if total[expert // size] != -math.inf:
            merit[expert] = -math.inf


@helper
def choose(state: Any, op: Any, row: int, scratch: int) -> None:
    """Write one token's experts and their shares, best first. Its router logits become scores."""
    count, scores, merits = state.num_experts, row_address(rows_at(op.source), row), scratch
    peak, totals = simd.splat(simd.float32_at(scores)[_best(scores, count)]), simd.splat(0.0)
    for first in range(0, count, LANES):
        logits = _load_below(scores, first, count)
        value = times_sigmoid(simd.splat(1.0), logits) if state.sigmoid_scores else simd.exp(logits - peak)
        simd.store(scores + 4 * first, value)
        totals = totals + value
    total = simd.splat(1.0 if state.sigmoid_scores else simd.lane_sum(totals))
    for offset in range(0, 4 * count, 64):
        value = simd.load(scores + offset) / total
        simd.store(scores + offset, value)
        simd.store(merits + offset, value + simd.load(op.bias + offset) if op.bias else value)
    if state.num_groups:
        _drop_groups(state, merits, scratch + 4 * (count + LANES))

    chosen, shares = simd.int64_at(state.assignments), simd.float32_at(state.shares)
    first, active_total = row * state.active_experts, 1e-20
    for index in range(first, first + state.active_experts):
        best = _best(merits, count)
        chosen[index], shares[index] = best, simd.float32_at(scores)[best]
        active_total += shares[index]
        simd.float32_at(merits)[best] = -math.inf
    for index in range(first, first + state.active_experts):
        if state.renormalize:
            shares[index] /= active_total
        if op.scales:
            shares[index] *= simd.float32_at(op.scales)[chosen[index]]


@helper
def route(state: Any, scratch: int) -> None:
    """Afterwards `assignments[token * active + i]` is the sorted row of that token's i-th expert."""
    assignments, cursors = simd.int64_at(state.assignments), simd.int64_at(scratch)
    total = state.num_tokens * state.active_experts
    for expert in range(state.num_experts):
        cursors[expert] = 0
    for index in range(total):
        cursors[assignments[index]] += 1
    first, num_runs = 0, 0
    for expert in range(state.num_experts):
        count = cursors[expert]
        for done in range(0, count, BLOCK_ROWS):
            run = run_at(state.expert_runs + num_runs * RUN_BYTES)
            run.first_row, run.num_rows, run.owner = first + done, min(BLOCK_ROWS, count - done), expert
            num_runs += 1
        cursors[expert] = first
        first += count
    state.num_expert_runs = num_runs
    for index in range(total):
        expert = assignments[index]
        assignments[index] = cursors[expert]
        simd.int64_at(state.assigned_rows)[cursors[expert]] = index // state.active_experts
        cursors[expert] += 1


@helper
def gather(state: Any, op: Any, row: int) -> None:
    """Copy a token's row to one of its sorted rows: quantized if `op.format` is that of integers."""
    source, target = rows_at(op.source), rows_at(op.target)
    token = simd.int64_at(state.assigned_rows)[row]
    if op.format not in (FP32, BF16):
        words, out = (
            simd.int64_at(quantized_address(source, token)),
            simd.int64_at(quantized_address(target, row)),
        )
        for index in range(source.groups * source.group_bytes // 8):
            out[index] = words[index]
    else:
        for offset in range(0, 4 * source.width, 64):
            simd.store(row_address(target, row) + offset, simd.load(row_address(source, token) + offset))


@helper
def combine(state: Any, op: Any, row: int) -> None:
    source, target = rows_at(op.source), rows_at(op.target)
    for offset in range(0, 4 * target.width, 64):
        total = simd.splat(0.0)
        for index in range(row * state.active_experts, (row + 1) * state.active_experts):
            value = simd.load(row_address(source, simd.int64_at(state.assignments)[index]) + offset)
            total = simd.fma(value, simd.splat(simd.float32_at(state.shares)[index]), total)
        simd.store(row_address(target, row) + offset, total)
