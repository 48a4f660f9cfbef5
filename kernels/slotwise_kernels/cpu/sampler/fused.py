"""The fused CPU sampler: one task for each row, which runs that row's whole chain without sorting."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import int64  # casting arguments to it keeps Numba from compiling a helper once for each type
from numpy.typing import NDArray

from slotwise_kernels import sampling_table as table
from slotwise_kernels.cpu.jit import helper, inline, task_function
from slotwise_kernels.cpu.sampler import stages
from slotwise_kernels.cpu.sampler.candidates import (
    BUFFERS,
    BY_LOGIT,
    CANDIDATES,
    CHUNK,
    HOLE,
    LOWEST,
    candidates_at,
    compact,
    compute_weights,
    floor_for,
    highest,
    keep_best,
    load_row,
    sort_logits,
    split,
    token_at,
)
from slotwise_kernels.cpu.simd import float32_at, float64_at, int32_at, int64_at
from slotwise_kernels.sampling import DRAW_PURPOSE, MIROSTAT_SAMPLE, TEMPERATURE_LIMIT, Draw, Drawn, Kind

# The task's argument is the address of these int64. Strides count bytes.
_TABLE, _LOGITS, _LOGITS_STRIDE, _RESULTS, _RESULTS_STRIDE, _WORKSPACES, _WORKSPACE_STRIDE = range(7)
_ALIGNMENT = 128  # also the room for a workspace's CANDIDATES record
_Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class CpuSampler:
    """A step calls `prepare`, the function at `address` as (argument, row, thread), and `collect`."""

    def __init__(self, vocab_size: int, threads: int) -> None:
        self.vocab_size = vocab_size
        self.address: int = compiled_sampler().address
        self._run = _Task(self.address)
        buffer_bytes = -(-4 * (vocab_size + CHUNK) // _ALIGNMENT) * _ALIGNMENT
        stride = _ALIGNMENT + len(BUFFERS) * buffer_bytes
        self._memory = np.zeros(threads * stride + _ALIGNMENT, np.uint8)
        base = self._memory.ctypes.data
        first = -base % _ALIGNMENT
        for start in range(first, first + threads * stride, stride):
            record = self._memory[start : start + CANDIDATES.itemsize].view(CANDIDATES)
            record["vocab"] = vocab_size
            for index, name in enumerate(BUFFERS):
                record[name] = base + start + _ALIGNMENT + index * buffer_bytes
        self._argument = (ctypes.c_int64 * 7)(0, 0, 0, 0, 0, base + first, stride)
        self._results = np.zeros((0, table.TOP))
        self._draws: Sequence[Draw] = ()
        self._in_use: object = None  # keeps alive the memory that the argument points to

    def prepare(self, logits: NDArray[np.float32], draws: Sequence[Draw]) -> int:
        """Returns the argument. `logits` [rows, vocab] need not be written yet, and is only ever read."""
        assert logits.dtype == np.float32 and len(logits) >= len(draws)
        self._draws = draws
        if draws:
            assert logits.shape[1] == self.vocab_size and (logits.strides[1] == 4 or self.vocab_size == 1)
            packed, columns = table.pack_draws(draws)
            if len(self._results) < len(draws) or self._results.shape[1] != columns:
                self._results = np.zeros((len(draws), columns))
                self._argument[_RESULTS : _RESULTS_STRIDE + 1] = [self._results.ctypes.data, 8 * columns]
            address = ctypes.addressof(ctypes.c_char.from_buffer(packed))
            self._argument[: _LOGITS_STRIDE + 1] = [address, logits.ctypes.data, logits.strides[0]]
            self._in_use = packed, logits
        return ctypes.addressof(self._argument)

    def collect(self) -> list[Drawn]:
        return table.unpack_results(self._results[: len(self._draws)], self._draws)

    def sample(self, logits: NDArray[np.float32], draws: Sequence[Draw]) -> list[Drawn]:
        """Prepare, run and collect, on the calling thread."""
        argument = self.prepare(logits, draws)
        for row in range(len(draws)):
            self._run(argument, row, 0)
        return self.collect()


@cache
def compiled_sampler() -> Any:
    return task_function(_sample_row)


def _sample_row(argument: int, row_index: int, thread: int) -> None:
    given = int64_at(argument)
    base = given[_TABLE]
    row_address = base + 4 * table.ROW_WORDS * row_index
    row = int32_at(row_address)
    chain = int32_at(base + row[table.CHAIN])
    source = given[_LOGITS] + row_index * given[_LOGITS_STRIDE]
    result = float64_at(given[_RESULTS] + row_index * given[_RESULTS_STRIDE])
    c = candidates_at(given[_WORKSPACES] + thread * given[_WORKSPACE_STRIDE])

    token = int64(row[table.SCORED])
    scoring = token >= 0
    if not load_row(c, source, base + row[table.MASK] if row[table.MASK] and not scoring else 0):
        result[table.TOKEN] = table.TOKEN_NOT_FINITE
        return
    if not scoring:
        stages.edit(c, base + row[table.BIAS], int64(row[table.BIAS + 1]), 1.0, -1.0, 0.0)
    if c.alive == 0:
        result[table.TOKEN] = table.TOKEN_NONE_LEFT
        return

    result[table.CANDIDATES] = 0
    if not scoring:
        for stage in range(chain[table.NUM_STAGES]):
            if c.alive > 1:
                parameters = float64_at(base + row[table.CHAIN] + 4 * table.CHAIN_WORDS + 32 * stage)
                _apply(c, parameters, int64(chain[table.MIN_KEEP]), base, row_address)
        compute_weights(c)
        index = stages.pick(c, stages.uniform(row, int64(DRAW_PURPOSE)))
        token = token_at(c, index)
        result[table.CANDIDATES] = c.alive
        result[table.FINAL_LOGPROB] = result[table.LOGPROB] = _logprob(c, float32_at(c.logits)[index])
    result[table.TOKEN] = token

    if chain[table.TOP_LOGPROBS] >= 0:
        if scoring or not chain[table.POST_SAMPLING]:
            load_row(c, source, int64(0))
            compute_weights(c)
            result[table.LOGPROB] = _logprob(c, float32_at(source)[token])
        _list_likeliest(c, int64(chain[table.TOP_LOGPROBS]), result)


@inline
def _logprob(c: Any, logit: Any) -> Any:
    return (np.float64(logit) - c.top) * c.scale - math.log(c.total)


@inline
def _list_likeliest(c: Any, count: int, result: Any) -> None:
    listed = 0
    if count:
        keep_best(c, BY_LOGIT, 0.0, count)
        for index in range(c.length):
            logit = float32_at(c.logits)[index]
            if logit > HOLE:
                result[table.TOP + 2 * listed] = token_at(c, index)
                result[table.TOP + 2 * listed + 1] = _logprob(c, logit)
                listed += 1
    result[table.LISTED] = listed


@helper
def _apply(c: Any, parameters: Any, min_keep: int, base: int, row_address: int) -> None:
    """Run one stage. A filter states what it keeps: all from a `floor` up, or the best by mass and count."""
    kind, first, second, third = int(parameters[0]), parameters[1], parameters[2], parameters[3]
    row, mu = int32_at(row_address), float64_at(row_address + 4 * table.MU)[0]
    floor, centre, mass, count = HOLE, BY_LOGIT, 0.0, c.alive

    if kind == Kind.PENALTIES:
        stages.edit(c, base + row[table.SEEN], int64(row[table.SEEN + 1]), first, second, third)
    elif kind == Kind.DRY:
        stages.edit(c, base + row[table.REPEATS], int64(row[table.REPEATS + 1]), 1.0, 1.0, 0.0)
    elif kind == Kind.TEMPERATURE:
        if second > 0:
            compute_weights(c)
            first = stages.dynamic_temperature(c, first, second, third)
        if first * TEMPERATURE_LIMIT < c.scale:
            count = 1
        else:
            c.scale = max(c.scale / first, 1 / TEMPERATURE_LIMIT)
    elif kind == Kind.TOP_N_SIGMA:
        top, bottom = highest(c, BY_LOGIT), split(c, BY_LOGIT, LOWEST)[2]
        floor, count = stages.floor_at(top, -first * stages.deviation(c, top, bottom)), 1
    elif kind == Kind.TOP_K:
        count = int(min(first, c.alive))
    elif kind == Kind.TFS_Z:
        sort_logits(c, LOWEST)
        count = stages.tail_free_count(c, first, min_keep)
    elif kind == Kind.TYP_P:
        compute_weights(c)
        centre, count = np.float32(c.top + c.mean_gap), min_keep
        mass = np.nextafter(first * c.total, math.inf)  # to be exceeded, not just reached
    elif kind == Kind.TOP_P:
        compute_weights(c)
        mass, count = first * c.total, min_keep
    elif kind == Kind.MIN_P:
        floor, count = stages.floor_at(highest(c, BY_LOGIT), math.log(first) / c.scale), min_keep
    elif kind == Kind.XTC:
        if stages.uniform(row, int(third)) < first:
            compute_weights(c)
            threshold = stages.floor_at(c.top, math.log(second * c.total) / c.scale)
            _, reaching, lowest, _ = split(c, BY_LOGIT, threshold)
            if reaching > 1 and c.alive - (reaching - 1) >= min_keep:
                stages.exclude_top(c, lowest)
    elif kind == Kind.MIROSTAT_1:
        sort_logits(c, floor_for(c, int64(MIROSTAT_SAMPLE)))
        count = stages.mirostat_count(c, mu)
    elif kind == Kind.MIROSTAT_2:
        compute_weights(c)
        floor, count = stages.floor_at(c.top, (math.log(c.total) - mu * math.log(2.0)) / c.scale), 1

    if floor > HOLE and split(c, BY_LOGIT, floor)[1] >= count:
        compact(c, BY_LOGIT, floor)
    else:
        keep_best(c, centre, mass, count)
