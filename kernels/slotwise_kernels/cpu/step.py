"""A whole step as one native call: a list of operations, each split into tasks that threads claim.

Each thread has a share of consecutive tasks. So the weights that it prefetches are its own next ones, and it
keeps the same rows from one operation to the next. A thread that has run out takes from the end of a share.

There is no barrier: the thread that finishes an operation's last task schedules the next operation. So a
thread that loses its core to another process delays the others only if it is in the middle of a task.

The tasks' kernels are called by address, so that each can be compiled by itself, on a core of its own. Linked
into the step, they would also be optimized again at every level of its calls.
"""

import os
import threading
from functools import cache
from typing import Any

import numpy as np

from slotwise_kernels.cpu import products, rotary, simd, threads
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.buffers import aligned_zeros
from slotwise_kernels.cpu.jit import entry_point, helper, inline

# Indices into the int64 control block. The current operation ends when _DONE reaches _NUM_TASKS.
# Contended words have a cache line to themselves.
_DONE, _NUM_TASKS, _OP, _RUNNING, _STOPPED, _PIPE_BYTE, _SHARES = 0, 16, 17, 18, 19, 32, 48
# A thread's share is one word: its first unclaimed task, plus _END times the end of its tasks.
_SHARE_WORDS, _END = 16, 1 << 32
_SPINS = 4000  # about 100 microseconds; then sleep, so that an interrupted thread can take this core
_TASK_ROWS = 16  # at most, in an operation on rows
_SERIAL_ROWS = 4  # up to this many rows, one thread is faster than several


@inline
def _share(control: int, thread: int) -> int:
    return control + 8 * (_SHARES + thread * _SHARE_WORDS)


@helper
def _count_tasks(state: Any, op: Any) -> int:
    num_rows = r.count_rows(state, op)
    if op.code == r.PRODUCT:
        return products.count_product_tasks(state, op, num_rows)
    if op.code == r.ATTEND:
        kind = rotary.kind_of(state, op)
        return int(kind.num_tiles * kind.num_kv_heads)
    if op.code == r.LORA_DOWN:
        return int(state.num_adapter_runs * op.heads)
    if op.code == r.CALL_TASKS:
        return int(state.num_chunks * op.heads)
    if op.code == r.SAMPLE:
        return int(state.num_draws)
    if op.code in (r.ROUTE, r.TRIM) or num_rows <= _SERIAL_ROWS:
        return 1
    return int(max(num_rows // _TASK_ROWS, min(state.threads, num_rows // 2)))


@helper
def _run_task(state_address: int, index: int, task: int, num_tasks: int, thread: int) -> None:
    state = r.state_at(state_address)
    op_address = state.ops + index * r.OP_BYTES
    op = r.op_at(op_address)
    if op.code in (r.PRODUCT, r.LORA_DOWN):
        threads.call_kernel(state.product_kernel, state_address, op_address, task, num_tasks, thread)
    elif op.code in (r.ATTEND, r.MERGE):
        threads.call_kernel(state.attention_kernel, state_address, op_address, task, num_tasks, thread)
    elif op.code == r.SAMPLE:
        threads.call_task(state.sampler, state.sampler_argument, task, thread)
    elif op.code == r.CALL_TASKS:
        threads.call_task(op.kernel, op.argument, task, thread)
    else:
        threads.call_kernel(state.row_kernel, state_address, op_address, task, num_tasks, thread)


@helper
def _schedule_from(state_address: int, control: int, first_op: int, thread: int) -> None:
    """Run single-task operations, up to one with several tasks, which is shared out; or end the step."""
    state, words = r.state_at(state_address), simd.int64_at(control)
    for index in range(first_op, state.num_ops):
        num_tasks = _count_tasks(state, r.op_at(state.ops + index * r.OP_BYTES))
        if num_tasks == 1:
            _run_task(state_address, index, 0, 1, thread)
        elif num_tasks:
            words[_OP], words[_NUM_TASKS], words[_DONE] = index, num_tasks, 0
            # The last share is never empty, so the operation cannot end before all are written.
            for owner in range(state.threads):
                first, end = num_tasks * owner // state.threads, num_tasks * (owner + 1) // state.threads
                threads.store_release(_share(control, owner), first + end * _END)
            return
    threads.store_release(control + 8 * _RUNNING, 0)


@helper
def _claim(control: int, thread: int, num_threads: int) -> int:
    """The first task of this thread's share, or else the last of another's, or else -1."""
    for distance in range(num_threads):
        owner = thread + distance
        share = _share(control, owner if owner < num_threads else owner - num_threads)
        word = threads.load_acquire(share)
        while word % _END < word // _END:
            if threads.compare_and_swap(share, word, word - _END if distance else word + 1):
                return int(word // _END - 1 if distance else word % _END)
            word = threads.load_acquire(share)
    return -1


@helper
def _work(state_address: int, control: int, thread: int) -> None:
    state, words = r.state_at(state_address), simd.int64_at(control)
    idle = done = index = num_tasks = 0
    while threads.load_acquire(control + 8 * _RUNNING):
        task = _claim(control, thread, state.threads)
        if task >= 0:
            # The operation cannot change until this thread has reported its tasks as done.
            index, num_tasks = words[_OP], words[_NUM_TASKS]
            _run_task(state_address, index, task, num_tasks, thread)
            idle, done = 0, done + 1
        elif done:
            if threads.fetch_add(control + 8 * _DONE, done) + done == num_tasks:
                _schedule_from(state_address, control, index + 1, thread)
            done = 0
        elif idle < _SPINS:
            idle += 1
            threads.pause()
        else:
            threads.sleep_microseconds(20)


def _thread_main(state_address: int, control: int, thread: int, pipe: int) -> None:
    """Thread 0 runs one step. The others wait on the pipe and help with every step, until stopped."""
    state = r.state_at(state_address)
    while not threads.load_acquire(control + 8 * _STOPPED):
        if thread:
            threads.read_bytes(pipe, control + 8 * _PIPE_BYTE, 1)
        else:
            threads.store_release(control + 8 * _RUNNING, 1)
            threads.write_bytes(pipe, state.scratch, state.threads - 1)
            _schedule_from(state_address, control, 0, thread)
        _work(state_address, control, thread)
        if not thread:
            return


@cache
def compiled_step() -> Any:
    return entry_point(_thread_main, "void(int64, int64, int64, int64)")


class StepThreads:
    """The threads that run steps on one STATE record, which must outlive them."""

    def __init__(self, state_address: int, count: int) -> None:
        self._thread_main = compiled_step()
        self._control = aligned_zeros(_SHARES + count * _SHARE_WORDS, np.int64)
        self._addresses = (state_address, r.address_of(self._control))
        self._wait_end, self._wake_end = os.pipe()
        os.set_blocking(self._wake_end, False)  # a full pipe already holds enough wake-ups
        self._helpers = [
            threading.Thread(
                target=self._thread_main,
                args=(*self._addresses, thread, self._wait_end),
                name="kernel",
                daemon=True,
            )
            for thread in range(1, count)
        ]
        for thread in self._helpers:
            thread.start()

    def run(self) -> None:
        if self._control[_STOPPED]:
            raise RuntimeError("the decoder is closed")
        self._thread_main(*self._addresses, 0, self._wake_end)

    def close(self) -> None:
        if self._control[_STOPPED]:
            return
        self._control[_STOPPED] = 1
        os.close(self._wake_end)
        for thread in self._helpers:
            thread.join()
        os.close(self._wait_end)
