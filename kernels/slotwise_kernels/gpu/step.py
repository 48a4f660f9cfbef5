"""A step as the kernels read it: one array of int64, which reaches the device in one copy.

Planning happens here, on the host, so that a launch's grid depends on the `StepShape` alone and one
CUDA graph serves every step of that shape, whatever its contexts, shifts and adapters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.batch import MAX_REGIONS, Chunk, cache_slots, lay_out, output_rows
from slotwise_kernels.spec import DecoderSpec

# An attention work item: first row, end row, start of the block table, kept blocks, gap blocks,
# Self-Extend's group, split, splits. Row r is token r // s with the (r % s)-th of the s query heads
# that share a kv head.
ITEM_FIELDS = 8
MAX_SPLITS = 32
# An adapter tile: the address of the adapter's directory (`lora.py`), then its tokens, or -1.
ADAPTER_TILE_TOKENS = 16

_SHORT_CHUNK_TOKENS = 32  # a decode step, with any drafts
_SHORT_ROWS, _LONG_ROWS = 16, 64
_SPLIT_PROGRAMS = 512  # what splitting may add: about four for each of an H100's multiprocessors
_LEAST_SPLIT_KEYS = 128

Integers = NDArray[np.int64]


class StepShape(NamedTuple):
    """All that the launches of a step depend on."""

    tokens: int
    items: int
    item_rows: int
    partials: int  # results of splits, for each head
    adapter_tiles: int


class PackedStep(NamedTuple):
    shape: StepShape
    padded: bool  # to a bucket, whose steps all have one of two shapes: with adapters or without
    outputs: int
    data: Integers


@dataclass(frozen=True, slots=True)
class GpuStep:
    """Flat views of a packed step. A padding token has slot -1 and empty regions."""

    shape: StepShape
    token_ids: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    output_rows: Tensor  # [tokens], of which the first `PackedStep.outputs` count
    token_splits: Tensor  # [tokens, 2]: its first partial, and how many it has; with 1, none is stored
    items: Tensor  # [items, ITEM_FIELDS]
    adapter_tiles: Tensor  # [adapter_tiles, 1 + ADAPTER_TILE_TOKENS]
    key_positions: tuple[Tensor, ...]  # for each kind, [tokens]
    regions: tuple[Tensor, ...]  # for each kind, [tokens, MAX_REGIONS, 4]
    tables: Tensor  # the chunks' block tables end to end; last, since their length is not in the shape


def bucket_sizes(most_tokens: int) -> tuple[int, ...]:
    """Finely spaced while padding is a large share of the step."""
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, most_tokens, 32))
    return (*(size for size in sizes if size < most_tokens), most_tokens)


class StepPacker:
    def __init__(
        self, spec: DecoderSpec, dtype: torch.dtype, buckets: Sequence[int] = (), deterministic: bool = False
    ) -> None:
        self._kinds, self._buckets = spec.kinds, buckets
        self._sharing = spec.num_heads // spec.num_kv_heads
        # A deterministic row needs the same tile and the same order of keys in every step.
        self._spare_items = 0 if deterministic else max(_SPLIT_PROGRAMS // spec.num_kv_heads, 1)
        self._long_rows = _LONG_ROWS if spec.head_dim <= 128 else _LONG_ROWS // 2  # or registers overflow
        if dtype == torch.float32:
            self._long_rows = _SHORT_ROWS
        self._short_rows = self._long_rows if deterministic else _SHORT_ROWS

    def pack(self, chunks: Sequence[Chunk], adapter_addresses: Mapping[str, int]) -> PackedStep:
        lengths = [len(chunk.token_ids) for chunk in chunks]
        tokens, short = sum(lengths), max(lengths) <= _SHORT_CHUNK_TOKENS
        bucket = next((size for size in self._buckets if size >= tokens), None) if short else None
        item_rows = self._short_rows if short else self._long_rows
        items, token_splits, partials = self._plan_attention(chunks, (bucket or tokens) - tokens, item_rows)
        tiles = _adapter_tiles(chunks, adapter_addresses)
        shape = StepShape(tokens, len(items), item_rows, partials, len(tiles))
        if bucket:
            shape = self._bucket_shape(bucket, adapters=len(tiles) > 0)

        layouts = [lay_out(chunks, kind) for kind in self._kinds]
        outputs = output_rows(chunks)
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        slots = np.full(shape.tokens, -1)
        slots[:tokens] = cache_slots(chunks)
        sections: list[Integers | list[int]] = [
            token_ids,
            slots,
            outputs,
            token_splits,
            items,
            tiles,
            *(layout.key_positions for layout in layouts),
            *(layout.regions for layout in layouts),
        ]
        sizes = self._section_sizes(shape)
        table_entries = sum(len(chunk.blocks) for chunk in chunks)
        data = np.zeros(sum(sizes) + table_entries, np.int64)
        start = 0
        for section, size in zip(sections, sizes, strict=True):
            values = np.ravel(section)
            data[start : start + size][: len(values)] = values
            start += size
        data[start:] = np.fromiter(
            chain.from_iterable(chunk.blocks for chunk in chunks), np.int64, table_entries
        )
        return PackedStep(shape, bucket is not None, len(outputs), data)

    def unpack(self, shape: StepShape, data: Tensor) -> GpuStep:
        sizes, kinds = self._section_sizes(shape), len(self._kinds)
        token_ids, slots, outputs, splits, items, tiles, *rest = data.split([*sizes, len(data) - sum(sizes)])
        positions, regions, tables = tuple(rest[:kinds]), tuple(rest[kinds:-1]), rest[-1]
        token_ids = token_ids[: shape.tokens]
        return GpuStep(shape, token_ids, slots, outputs, splits, items, tiles, positions, regions, tables)

    def _section_sizes(self, shape: StepShape) -> list[int]:
        tokens, kinds = shape.tokens, len(self._kinds)
        sizes = [tokens, tokens, tokens, 2 * tokens, shape.items * ITEM_FIELDS]
        sizes.append(shape.adapter_tiles * (1 + ADAPTER_TILE_TOKENS))
        sizes += [tokens] * kinds + [tokens * MAX_REGIONS * 4] * kinds
        # Triton would compile another variant for a pointer that is no multiple of 16 bytes.
        return [size + size % 2 for size in sizes]

    def _bucket_shape(self, tokens: int, adapters: bool) -> StepShape:
        rows, spare = self._short_rows, self._spare_items
        items = tokens * -(-self._sharing // rows) + min(spare, tokens * self._sharing * (MAX_SPLITS - 1))
        # A tile in s > 1 splits takes s - 1 spare items, so such tiles have at most 2 * spare in all.
        partials = min(tokens * MAX_SPLITS, 2 * spare * -(-rows // self._sharing))
        return StepShape(tokens, items, rows, partials, tokens if adapters else 0)

    def _plan_attention(
        self, chunks: Sequence[Chunk], padding: int, item_rows: int
    ) -> tuple[Integers, Integers, int]:
        """Cut chunks into tiles of rows, and long contexts into splits of about equal work.

        Returns the items, `GpuStep.token_splits`, and the number of partials.
        """
        described = [
            (len(c.token_ids), c.start - c.dropped, len(c.blocks), c.kept_blocks, c.gap_blocks, c.group)
            for c in chunks
        ]
        described.append((padding, -padding, 0, 0, 0, 1))  # sees no key, and so comes out as zeros
        lengths, earlier, table_lengths, kept_blocks, gap_blocks, groups = np.array(described, np.int64).T
        keys, rows = earlier + lengths, lengths * self._sharing
        tiles = -(-rows // item_rows)
        splits = np.ones_like(tiles)
        if self._spare_items:
            split_keys = max(-(-int(tiles @ keys) // self._spare_items), _LEAST_SPLIT_KEYS)
            splits = np.clip(-(-keys // split_keys), 1, MAX_SPLITS)

        counts = tiles * splits
        owner = np.repeat(np.arange(len(counts)), counts)
        tile, split = np.divmod(np.arange(len(owner)) - _starts(counts)[owner], splits[owner])
        first_row = _starts(rows)[owner] + tile * item_rows
        end_row = np.minimum(first_row + item_rows, np.cumsum(rows)[owner])
        shared = [column[owner] for column in (_starts(table_lengths), kept_blocks, gap_blocks, groups)]
        items = np.stack([first_row, end_row, *shared, split, splits[owner]], axis=1)
        longest_first = np.argsort(-(keys // splits)[owner], kind="stable")

        token_splits = np.repeat(splits, lengths)
        partials = np.where(token_splits > 1, token_splits, 0)
        return items[longest_first], np.stack([_starts(partials), token_splits], axis=1), int(partials.sum())


def _starts(counts: Integers) -> Integers:
    return np.cumsum(counts) - counts


def _adapter_tiles(chunks: Sequence[Chunk], addresses: Mapping[str, int]) -> Integers:
    users: dict[str, list[int]] = {}
    end = 0
    for chunk in chunks:
        start, end = end, end + len(chunk.token_ids)
        if chunk.adapter is not None:
            users.setdefault(chunk.adapter, []).extend(range(start, end))
    size = ADAPTER_TILE_TOKENS
    tiles = [
        [addresses[name], *(tokens[first : first + size] + [-1] * size)[:size]]
        for name, tokens in users.items()
        for first in range(0, len(tokens), size)
    ]
    return np.array(tiles, np.int64)
