"""A mixture of experts: sort rows by expert, so that each expert's weights are read once."""

import math
from typing import Any

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.jit import helper
from slotwise_kernels.cpu.records import BLOCK_ROWS, RUN_BYTES, rows_at, run_at
from slotwise_kernels.cpu.rows import quantize_row, row_address


@helper
def _choose(state: Any, logits: Any, first: int) -> None:
    """Write one token's experts and their shares, likeliest first. Overwrites its router logits."""
    chosen, shares = simd.int64_at(state.assignments), simd.float32_at(state.shares)
    peak = -math.inf
    for expert in range(state.num_experts):
        peak = max(peak, logits[expert])
    total = 0.0
    for expert in range(state.num_experts):
        logits[expert] = math.exp(logits[expert] - peak)
        total += logits[expert]
    active_total = 0.0
    for index in range(first, first + state.active_experts):
        best = 0
        for expert in range(state.num_experts):
            if logits[expert] > logits[best]:
                best = expert
        chosen[index], shares[index] = best, logits[best]
        active_total += logits[best]
        logits[best] = -1.0
    for index in range(first, first + state.active_experts):
        shares[index] /= active_total if state.renormalize else total


@helper
def route(state: Any, op: Any, scratch: int) -> None:
    """Afterwards `assignments[token * active + i]` is the sorted row of that token's i-th expert."""
    for row in range(state.num_tokens):
        _choose(state, simd.float32_at(row_address(rows_at(op.source), row)), row * state.active_experts)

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
    source, target = rows_at(op.source), rows_at(op.target)
    values = row_address(source, simd.int64_at(state.assigned_rows)[row])
    for offset in range(0, 4 * source.width, 64):
        simd.store(row_address(target, row) + offset, simd.load(values + offset))
    quantize_row(target, row)


@helper
def combine(state: Any, op: Any, row: int) -> None:
    source, target = rows_at(op.source), rows_at(op.target)
    for offset in range(0, 4 * target.width, 64):
        total = simd.splat(0.0)
        for index in range(row * state.active_experts, (row + 1) * state.active_experts):
            value = simd.load(row_address(source, simd.int64_at(state.assignments)[index]) + offset)
            total = simd.fma(value, simd.splat(simd.float32_at(state.shares)[index]), total)
        simd.store(row_address(target, row) + offset, total)
