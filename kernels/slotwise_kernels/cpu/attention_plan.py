"""Cut a step's attention into tasks, for one kind of layer."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.batch import (
    BLOCK_TOKENS,
    REGION_END,
    REGION_NEAR,
    REGION_START,
    Chunk,
    cache_slots,
    lay_out_as_lists,
)
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.attention import PARTIAL_EXTRA
from slotwise_kernels.cpu.pools import HeadShape, Pool
from slotwise_kernels.cpu.rotary import ROTATIONS_PER_ROW
from slotwise_kernels.layers.spec import AttentionKind

_TASKS_PER_THREAD = 4  # a tile larger than a thread's share divided by this is split by segment


class AttentionPlanner:
    def __init__(
        self, kind: AttentionKind, shape: HeadShape, pool: Pool, max_tokens: int, threads: int
    ) -> None:
        self._kind, self._shape, self._pool, self._threads = kind, shape, pool, threads
        self._frequencies = np.array(kind.frequencies, np.float64)
        self._rotations = np.zeros((max_tokens, ROTATIONS_PER_ROW, 2, len(kind.frequencies)), np.float32)
        self._constants = (
            *shape,
            r.address_of(self._frequencies),
            len(kind.frequencies),
            r.address_of(self._rotations),
            kind.query_period,
        )
        self._near_table = lru_cache(maxsize=4096)(self._compute_near_table)

    def plan(self, chunks: Sequence[Chunk], arrays: r.StepArrays) -> tuple[tuple[float, ...], int]:
        """The step's KIND record, which points into `arrays`, and the bytes of its partial results."""
        window, shape = self._kind.window, self._shape
        keys = [chunk.start + len(chunk.token_ids) - chunk.dropped for chunk in chunks]
        if window:
            keys = [min(count, window) for count in keys]
        work = sum(count * len(chunk.token_ids) for count, chunk in zip(keys, chunks, strict=True))
        largest_task = work * shape.num_kv_heads // (_TASKS_PER_THREAD * self._threads)

        key_positions: list[int] = []
        regions: list[int] = []
        tiles: list[int] = []
        first_part = [0]
        for chunk, count in zip(chunks, keys, strict=True):
            first, num_rows = len(key_positions), len(chunk.token_ids)
            positions, rows = lay_out_as_lists(chunk, window)
            key_positions += positions
            regions += chain.from_iterable(rows)
            near_tables = self._near_tables(chunk, rows, arrays) if chunk.group > 1 else 0
            table = (arrays.add(chunk.table(window > 0)), near_tables, chunk.kept_blocks, chunk.gap_blocks)
            segments = [(-1, 0)]
            if self._threads > 1 and num_rows <= r.QUERY_ROWS and count * num_rows > largest_task:
                segments = [
                    (region, segment)
                    for region, span in enumerate(_spans(rows))
                    for segment in _covering(span, r.SEGMENT_TOKENS)
                ]
            # Later rows see more keys, and the longest tasks should start first.
            for row in reversed(range(0, num_rows, r.QUERY_ROWS)):
                for part, segment in enumerate(segments):
                    tiles += (first + row, min(r.QUERY_ROWS, num_rows - row), *table, *segment, part)
            step = len(segments)
            first_part += range(first_part[-1] + step, first_part[-1] + step * num_rows + 1, step)

        return (
            self._pool.address,
            self._pool.entry_bytes,
            *self._constants,
            arrays.add(cache_slots(chunks, window > 0)),
            arrays.add(key_positions),
            arrays.add(regions),
            arrays.add(tiles),
            8 * len(tiles) // r.TILE_BYTES,
            arrays.add(first_part),
            self._kind.amplitude,
            self._kind.query_growth,
        ), first_part[-1] * shape.num_heads * 4 * (shape.padded_value_dim + PARTIAL_EXTRA)

    def _near_tables(self, chunk: Chunk, rows: list[list[int]], arrays: r.StepArrays) -> int:
        """A list parallel to the block table: for each block with near keys, its table for `ungroup_keys`."""
        addresses = [0] * len(chunk.blocks)
        for span, near in zip(_spans(rows), rows[0][REGION_NEAR::4], strict=True):
            for number in _covering(span, BLOCK_TOKENS) if near else ():
                addresses[chunk.table_index(number)] = arrays.hold(self._near_table(chunk.group, number))
        return arrays.add(addresses)

    def _compute_near_table(self, group: int, block_number: int) -> NDArray[np.float32]:
        positions = block_number * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)
        angles = np.outer(self._frequencies, positions - positions // group)
        return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _spans(rows: list[list[int]]) -> list[tuple[int, int]]:
    """Each region's range over a whole chunk. Bounds only grow, so the first and last rows give it."""
    return list(zip(rows[0][REGION_START::4], rows[-1][REGION_END::4], strict=True))


def _covering(span: tuple[int, int], size: int) -> range:
    start, end = span
    return range(start // size, (end - 1) // size + 1) if start < end else range(0)
