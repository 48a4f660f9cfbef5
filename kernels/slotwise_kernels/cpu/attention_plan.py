"""Cut a step's attention into tasks, for one kind of layer."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.batch import BLOCK_TOKENS, REGION_END, REGION_NEAR, REGION_START, Chunk, lay_out
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.rotary import ROTATIONS_PER_ROW
from slotwise_kernels.spec import AttentionKind

_TASKS_PER_THREAD = 4  # a tile larger than a thread's share divided by this is split by segment


class AttentionPlanner:
    def __init__(self, kind: AttentionKind, max_tokens: int, num_kv_heads: int, threads: int) -> None:
        self._kind, self._num_kv_heads, self._threads = kind, num_kv_heads, threads
        self._frequencies = np.array(kind.frequencies, np.float64)
        self._rotations = np.zeros((max_tokens, ROTATIONS_PER_ROW, 2, len(kind.frequencies)), np.float32)
        self._constants = (
            r.address_of(self._frequencies),
            len(kind.frequencies),
            r.address_of(self._rotations),
        )
        self._near_table = lru_cache(maxsize=4096)(self._compute_near_table)
        self._held: list[NDArray[Any]] = []  # what the latest record points into

    def plan(self, chunks: Sequence[Chunk], tables: Sequence[int]) -> tuple[tuple[float, ...], int]:
        """The step's KIND record, and how many partial results it needs. `tables` are addresses."""
        layout = lay_out(chunks, self._kind)
        self._held = []
        keys = [chunk.start + len(chunk.token_ids) - chunk.dropped for chunk in chunks]
        work = sum(count * len(chunk.token_ids) for count, chunk in zip(keys, chunks, strict=True))
        largest_task = work * self._num_kv_heads // (_TASKS_PER_THREAD * self._threads)

        tiles: list[tuple[int, ...]] = []
        first_part = [0]
        for chunk, table, count in zip(chunks, tables, keys, strict=True):
            first, num_rows = len(first_part) - 1, len(chunk.token_ids)
            ends = layout.regions[first], layout.regions[first + num_rows - 1]
            near_tables = self._near_tables(chunk, *ends) if chunk.group > 1 else 0
            place = (table, near_tables, chunk.kept_blocks, chunk.gap_blocks)
            segments = [(-1, 0)]
            if self._threads > 1 and num_rows <= r.QUERY_ROWS and count * num_rows > largest_task:
                segments = [
                    (region, segment)
                    for region, span in enumerate(_spans(*ends))
                    for segment in _covering(span, r.SEGMENT_TOKENS)
                ]
            # Later rows see more keys, and the longest tasks should start first.
            for row in reversed(range(0, num_rows, r.QUERY_ROWS)):
                rows = (first + row, min(r.QUERY_ROWS, num_rows - row))
                tiles += [(*rows, *place, *segment, part) for part, segment in enumerate(segments)]
            step = len(segments)
            first_part += range(first_part[-1] + step, first_part[-1] + step * num_rows + 1, step)

        return (
            *self._constants,
            self._hold(layout.key_positions),
            self._hold(layout.regions),
            self._hold(np.array(tiles, np.int64)),
            len(tiles),
            self._hold(np.array(first_part, np.int64)),
            self._kind.amplitude,
        ), first_part[-1]

    def _hold(self, array: NDArray[Any]) -> int:
        self._held.append(array)
        return r.address_of(array)

    def _near_tables(self, chunk: Chunk, first: NDArray[np.int64], last: NDArray[np.int64]) -> int:
        """Beside the block table: for each block with near keys, the address of its correction."""
        addresses = np.zeros(len(chunk.blocks), np.int64)
        for span, near in zip(_spans(first, last), first[:, REGION_NEAR], strict=True):
            for number in _covering(span, BLOCK_TOKENS) if near else ():
                addresses[chunk.table_index(number)] = self._hold(self._near_table(chunk.group, number))
        return self._hold(addresses)

    def _compute_near_table(self, group: int, block_number: int) -> NDArray[np.float32]:
        positions = block_number * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)
        angles = np.outer(self._frequencies, positions - positions // group)
        return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _spans(first: NDArray[np.int64], last: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Each region's reach over a chunk, from its first and last rows: no bound falls as rows go on."""
    return list(zip(first[:, REGION_START].tolist(), last[:, REGION_END].tolist(), strict=True))


def _covering(span: tuple[int, int], size: int) -> range:
    start, end = span
    return range(start // size, (end - 1) // size + 1) if start < end else range(0)
