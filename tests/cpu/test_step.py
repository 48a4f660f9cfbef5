"""The threads of a step, on operations that only count their tasks."""

import numba
import numpy as np
import pytest

from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu import simd, threads
from slotwise_kernels.cpu.step import StepThreads

MOST_TASKS = 40
# An operation's counters: how often each task ran, all its runs, those that began too early, and its size.
RUNS, EARLY, SIZE, WORDS = range(MOST_TASKS, MOST_TASKS + 4)


@pytest.fixture(scope="module")
def count_task():
    @numba.cfunc("void(int64, int64, int64)")
    def count(counters, task, thread):
        before = counters - 8 * WORDS
        if threads.load_acquire(before + 8 * RUNS) != simd.int64_at(before)[SIZE]:
            threads.fetch_add(counters + 8 * EARLY, 1)
        if (counters // 8 + task) % 61 == 0:  # as if the thread had lost its core
            threads.sleep_microseconds(1)
        threads.fetch_add(counters + 8 * task, 1)
        threads.fetch_add(counters + 8 * RUNS, 1)

    return count


@pytest.mark.parametrize("num_threads", [1, 2, 3, 8])
def test_each_task_runs_once_and_after_all_of_the_operation_before(count_task, num_threads):
    sizes = np.random.default_rng(0).choice([1, 2, 2, 3, 5, 8, 9, MOST_TASKS], 200)
    expected = np.zeros((1 + len(sizes), WORDS), np.int64)
    expected[1:, :MOST_TASKS] = np.arange(MOST_TASKS) < sizes[:, None]
    expected[1:, RUNS] = expected[1:, SIZE] = sizes
    counters, ops, scratch = expected.copy(), np.zeros(len(sizes), r.OP), np.zeros(num_threads, np.uint8)
    ops["code"], ops["kernel"], ops["heads"] = r.CALL_TASKS, count_task.address, sizes
    ops["argument"] = [r.address_of(row) for row in counters[1:]]
    state = r.make(
        r.STATE, ops=r.address_of(ops), num_ops=len(ops), num_chunks=1,
        threads=num_threads, scratch=r.address_of(scratch),
    )  # fmt: skip

    pool = StepThreads(r.address_of(state), num_threads)
    try:
        for _ in range(100):
            counters[:, :SIZE] = 0
            pool.run()
            np.testing.assert_array_equal(counters, expected)
    finally:
        pool.close()
