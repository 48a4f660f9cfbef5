"""The step's kernel for all that is neither a product nor attention: norms, rotations and routing.

Every model needs it. Those operations that only some families have are in `row_kernels.py`.
"""

from functools import cache
from typing import Any

from slotwise_kernels.cpu import experts, rotary, rows, simd, threads
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.jit import step_kernel


def _run_task(state_address: int, op_address: int, task: int, num_tasks: int, thread: int) -> None:
    state, op = r.state_at(state_address), r.op_at(op_address)
    scratch = r.scratch_of(state, thread)
    if op.code == r.ROUTE:
        experts.route(state, scratch)
    elif op.code == r.TRIM:
        state.num_tokens = (
            simd.int64_at(state.output_rows)[state.num_outputs - 1] + 1 if state.num_outputs else 0
        )
    else:
        for row in r.rows_of_task(state, op, task, num_tasks):
            if op.code == r.ADD_BRANCH:
                rows.add_and_normalize(state, op, row)
            elif op.code == r.NORM:
                rows.normalize_groups(state, op, row)
            elif op.code == r.CALL_ROWS:
                threads.call_task(op.kernel, op.argument, row, thread)
            elif op.code == r.WRITE_CACHE:
                rotary.write_cache(state, op, row, scratch)
            elif op.code == r.CHOOSE:
                experts.choose(state, op, row, scratch)
            elif op.code == r.GATHER:
                experts.gather(state, op, row)
            elif op.code == r.COMBINE:
                experts.combine(state, op, row)
            elif op.code == r.EMBED:
                rows.embed(state, op, row)
            else:
                rotary.compute_rotations(state, row)


@cache
def compiled_row_tasks() -> Any:
    return step_kernel(_run_task)
