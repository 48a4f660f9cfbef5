"""Expands a packed step on the device: block tables, cache slots, regions and attention's work items.

It computes what `batch.lay_out` and `batch.cache_slots` define. A program takes one chunk.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels import batch
from slotwise_kernels.gpu import step as packing
from slotwise_kernels.gpu.language import ceil_div, kernel
from slotwise_kernels.gpu.step import StepContents, StepShape
from slotwise_kernels.gpu.tiles import AttentionTile, Tiles
from slotwise_kernels.layers.ops import PictureTensors
from slotwise_kernels.layers.spec import DecoderSpec, RecurrentState

BLOCK_TOKENS, MAX_REGIONS, REGION_FIELDS = map(tl.constexpr, (batch.BLOCK_TOKENS, batch.MAX_REGIONS, 4))
REGION_START, REGION_END, REGION_QUERY_POSITION, REGION_NEAR = map(
    tl.constexpr, (batch.REGION_START, batch.REGION_END, batch.REGION_QUERY_POSITION, batch.REGION_NEAR)
)
# An attention work item is one tile of rows, with one split of their keys. Row r is token r // s with the
# (r % s)-th of the s query heads that share a kv head.
(
    ITEM_FIRST_ROW,
    ITEM_END_ROW,
    ITEM_TABLE,
    ITEM_KEPT_BLOCKS,
    ITEM_GAP_BLOCKS,
    ITEM_GROUP,
    ITEM_FIRST_REGION,  # the window's, unless the chunk comes after a shift
    ITEM_SPLIT,
    ITEM_SPLITS,
    ITEM_PARTIAL,  # token t stores this split's result at partial ITEM_PARTIAL + t * ITEM_SPLITS
    ITEM_WORDS,
) = map(tl.constexpr, range(11))
# A merge joins one token's splits.
MERGE_TOKEN, MERGE_PARTIAL, MERGE_SPLITS, MERGE_WORDS = map(tl.constexpr, range(4))
MAX_SPLITS = tl.constexpr(32)
# A list of items or merges starts with its length, padded to this many words.
LIST_HEADER = tl.constexpr(4)

_FIRST_TOKEN, _LENGTH, _START, _FIRST_OUTPUT, _NUM_OUTPUTS = map(
    tl.constexpr,
    (packing.FIRST_TOKEN, packing.LENGTH, packing.START, packing.FIRST_OUTPUT, packing.NUM_OUTPUTS),
)
_N_KEEP, _DROPPED, _GAP_BLOCKS, _GROUP, _NEIGHBOURS = map(
    tl.constexpr, (packing.N_KEEP, packing.DROPPED, packing.GAP_BLOCKS, packing.GROUP, packing.NEIGHBOURS)
)
_TABLE, _TABLE_KNOWN, _TABLE_LENGTH, _FIRST_NEW, _CHUNK_WORDS = map(
    tl.constexpr,
    (packing.TABLE, packing.TABLE_KNOWN, packing.TABLE_LENGTH, packing.FIRST_NEW, packing.CHUNK_WORDS),
)
# A split must be worth writing its result out and merging it, which costs more for more rows.
_LEAST_DECODE_SPLIT_KEYS, _LEAST_PREFILL_SPLIT_KEYS = tl.constexpr(128), tl.constexpr(1024)
_LANES = tl.constexpr(128)
# The grid of an attention launch is sized for this many chunks. With more, programs take several items.
_USUAL_DECODE_CHUNKS, _USUAL_PREFILL_CHUNKS = 256, 8


class AttentionPass(NamedTuple):
    """One launch of attention, for the chunks that take this tile."""

    tile: AttentionTile
    items: Tensor  # a list of work items, longest first
    grid_items: int


class AttentionWork(NamedTuple):
    """A step's work for the layers whose heads have one shape."""

    passes: tuple[AttentionPass, ...]
    merges: Tensor  # a list of merges
    partials: int  # the most results of splits, for each head


@dataclass(frozen=True, slots=True)
class GpuStep:
    """A step as the kernels read it, in int32. A padding token has slot -1 and empty regions."""

    shape: StepShape
    packed: Tensor  # see `step.py`
    token_ids: Tensor  # [tokens], with placeholders resolved
    slots: Tensor  # [pools, tokens], padded as the key positions are; a second pool is the sliding layers'
    output_rows: Tensor  # the step's outputs, and then zeros
    key_positions: Tensor  # [kinds, tokens], with rows padded to 16 bytes
    regions: Tensor  # [kinds, tokens, MAX_REGIONS, 4]
    tables: Tensor  # [pools, entries]: every sequence's block tables
    work: tuple[AttentionWork, ...]  # by kind
    adapter_tiles: Tensor  # int64 [adapter_tiles, 1 + ADAPTER_TILE_TOKENS]
    pictures: PictureTensors | None = None


@kernel()
def _store_regions(
    far: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    query: tl.tensor,
    window: tl.tensor,
    group: tl.tensor,
    neighbours: tl.tensor,
) -> None:
    """Cut the keys from `start` before `end` to the sliding window, and store their far and near region."""
    if window > 0:
        start = tl.minimum(tl.maximum(start, query - window + 1), end)
    border = tl.minimum(tl.maximum(start, query - neighbours + 1), end)
    extended, near = (group > 1).to(tl.int32), far + REGION_FIELDS
    tl.store(far + REGION_START, start, mask)
    tl.store(far + REGION_END, border, mask)
    tl.store(far + REGION_QUERY_POSITION, query // group + neighbours - neighbours // group, mask)
    tl.store(far + REGION_NEAR, 0, mask)
    tl.store(near + REGION_START, border * extended, mask)
    tl.store(near + REGION_END, end * extended, mask)
    tl.store(near + REGION_QUERY_POSITION, query, mask)
    tl.store(near + REGION_NEAR, extended, mask)


@kernel("tokens_at", "tokens", "outputs", "kinds", "positions_stride", "tables_stride")
def _tokens_kernel(
    token_ids: tl.tensor,
    slots: tl.tensor,
    output_rows: tl.tensor,
    key_positions: tl.tensor,
    regions: tl.tensor,
    tables: tl.tensor,
    packed: tl.tensor,
    drawn: tl.tensor,
    windows: tl.tensor,
    tokens_at: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    kinds: tl.tensor,
    positions_stride: tl.tensor,
    tables_stride: tl.tensor,
) -> None:
    """`tables_stride` leads to the sliding layers' tables, and is None for a model without such layers."""
    num_chunks, chunks = tl.load(packed), packed + tokens_at + tokens
    if tl.program_id(0) >= num_chunks:
        return
    chunk, lanes = chunks + tl.program_id(0) * _CHUNK_WORDS, tl.arange(0, _LANES)
    first_token, length = tl.load(chunk + _FIRST_TOKEN), tl.load(chunk + _LENGTH)
    start, n_keep = tl.load(chunk + _START), tl.load(chunk + _N_KEEP)
    dropped, gap_blocks = tl.load(chunk + _DROPPED), tl.load(chunk + _GAP_BLOCKS)
    group, neighbours = tl.load(chunk + _GROUP), tl.load(chunk + _NEIGHBOURS)
    first_output, num_outputs = tl.load(chunk + _FIRST_OUTPUT), tl.load(chunk + _NUM_OUTPUTS)
    real, table = (tl.load(chunk + _TABLE) >= 0).to(tl.int32), tables + tl.load(chunk + _TABLE)

    known, table_length = tl.load(chunk + _TABLE_KNOWN), tl.load(chunk + _TABLE_LENGTH)
    new_entries = chunks + num_chunks * _CHUNK_WORDS + tl.load(chunk + _FIRST_NEW) - known
    for first in range(known, table_length, _LANES):
        at = first + lanes
        tl.store(table + at, tl.load(new_entries + at, at < table_length), at < table_length)
        if tables_stride is not None:
            entries = tl.load(new_entries + (table_length - known) + at, at < table_length)
            tl.store(table + tables_stride + at, entries, at < table_length)
    tl.debug_barrier()

    count = tl.where(real != 0, num_outputs, outputs - first_output)
    for first in range(0, count, _LANES):
        at = first + lanes
        tl.store(output_rows + first_output + at, (first_token + length - count + at) * real, at < count)

    kept = tl.where(dropped > 0, n_keep, 0)  # before the first shift it is just the start of the window
    for first in range(0, length, _LANES):
        at = first + lanes
        inside, token, position = at < length, first_token + at, start + at
        given = tl.load(packed + tokens_at + token, inside, 0)
        resolved = tl.load(drawn + (-1 - given), given < 0, 0).to(tl.int32)
        tl.store(token_ids + token, tl.where(given < 0, resolved, given), inside)
        number = position // BLOCK_TOKENS
        index = tl.where(number < tl.cdiv(n_keep, BLOCK_TOKENS), number, number - gap_blocks)
        block = tl.load(table + index, at < length * real, 0)
        tl.store(slots + token, (block * BLOCK_TOKENS + position % BLOCK_TOKENS + 1) * real - 1, inside)
        if tables_stride is not None:
            block = tl.load(table + tables_stride + index, at < length * real, 0)
            slot = (block * BLOCK_TOKENS + position % BLOCK_TOKENS + 1) * real - 1
            tl.store(slots + positions_stride + token, slot, inside)
        for kind in range(kinds):
            window = tl.load(windows + kind)
            extended = (group > 1) & (window == 0)
            own_group, near = tl.where(extended, group, 1), tl.where(extended, neighbours, 0)
            tl.store(key_positions + kind * positions_stride + token, position // own_group, inside)
            region, zeros = regions + (kind * tokens + token) * (MAX_REGIONS * REGION_FIELDS), at * 0
            _store_regions(region, inside, zeros, zeros + kept, position - dropped, window, own_group, near)
            begin, end = zeros + kept + dropped, (position + 1) * real
            _store_regions(region + 2 * REGION_FIELDS, inside, begin, end, position, window, own_group, near)


@kernel()
def _measure(
    chunk: tl.tensor,
    exists: tl.tensor,
    longest_decode: tl.tensor,
    sharing: tl.tensor,
    decode_rows: tl.tensor,
    prefill_rows: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """A chunk's length and keys, whether it takes the prefill tile, and its number of tiles."""
    length = tl.load(chunk + _LENGTH, exists, 0)
    keys = tl.load(chunk + _START, exists, 0) - tl.load(chunk + _DROPPED, exists, 0) + length
    keys = tl.where(tl.load(chunk + _TABLE, exists, -1) < 0, 0, keys)
    prefill = length > longest_decode
    rows = tl.where(prefill, prefill_rows, decode_rows)
    return length, keys, prefill, (length * sharing + rows - 1) // rows


@kernel()
def _count_splits(
    keys: tl.tensor, prefill: tl.tensor, decode_split_keys: tl.tensor, prefill_split_keys: tl.tensor
) -> tl.tensor:
    split_keys = tl.where(prefill, prefill_split_keys, decode_split_keys)
    return tl.minimum(tl.maximum(keys - 1, 0) // split_keys + 1, MAX_SPLITS)


@kernel()
def _split_keys(work: tl.tensor, spare: tl.tensor, least: tl.tensor) -> tl.tensor:
    """The length of split that adds at most `spare` items. `work` sums each tile's keys."""
    keys = tl.maximum(tl.sum(work, 0) // tl.maximum(spare, 1) + 1, least)
    return tl.where(spare > 0, tl.minimum(keys, 2**31 - 1), 2**31 - 1).to(tl.int32)


@kernel(
    "chunks_at", "longest_decode", "sharing", "decode_rows", "prefill_rows", "decode_spare", "prefill_spare"
)
def _items_kernel(
    decode_items: tl.tensor,
    prefill_items: tl.tensor,
    merges: tl.tensor,
    packed: tl.tensor,
    chunks_at: tl.tensor,
    longest_decode: tl.tensor,
    sharing: tl.tensor,
    decode_rows: tl.tensor,
    prefill_rows: tl.tensor,
    decode_spare: tl.tensor,
    prefill_spare: tl.tensor,
) -> None:
    """Cut a chunk into tiles of rows, and a long context into splits of about equal work.

    Each program measures all chunks, to find where its own entries go in the lists.
    """
    num_chunks, chunks, index = tl.load(packed), packed + chunks_at, tl.program_id(0)
    if index >= num_chunks:
        return
    lanes = tl.arange(0, _LANES)
    decode_work, prefill_work = tl.full([_LANES], 0, tl.int64), tl.full([_LANES], 0, tl.int64)
    for first in range(0, num_chunks, _LANES):
        others = first + lanes
        _, spans, prefills, heights = _measure(
            chunks + others * _CHUNK_WORDS,
            others < num_chunks,
            longest_decode,
            sharing,
            decode_rows,
            prefill_rows,
        )
        decode_work += tl.where(prefills, 0, heights.to(tl.int64) * spans)
        prefill_work += tl.where(prefills, heights.to(tl.int64) * spans, 0)
    decode_keys = _split_keys(decode_work, decode_spare, _LEAST_DECODE_SPLIT_KEYS)
    prefill_keys = _split_keys(prefill_work, prefill_spare, _LEAST_PREFILL_SPLIT_KEYS)

    chunk = chunks + index * _CHUNK_WORDS
    length, keys, prefill, tiles = _measure(
        chunk, index >= 0, longest_decode, sharing, decode_rows, prefill_rows
    )
    splits = _count_splits(keys, prefill, decode_keys, prefill_keys)
    zeros = tl.full([_LANES], 0, tl.int32)
    all_decode, all_prefill, all_merges = zeros, zeros, zeros
    items_before, merges_before, partials_before = zeros, zeros, zeros
    for first in range(0, num_chunks, _LANES):
        others = first + lanes
        lengths, spans, prefills, heights = _measure(
            chunks + others * _CHUNK_WORDS,
            others < num_chunks,
            longest_decode,
            sharing,
            decode_rows,
            prefill_rows,
        )
        cuts = _count_splits(spans, prefills, decode_keys, prefill_keys)
        merged = tl.where(cuts > 1, lengths, 0)
        all_decode += tl.where(prefills, 0, heights * cuts)
        all_prefill += tl.where(prefills, heights * cuts, 0)
        all_merges += merged
        longer = spans // cuts - keys // splits
        ahead = (longer > 0) | ((longer == 0) & (others < index))
        items_before += tl.where(ahead & (prefills.to(tl.int32) == prefill.to(tl.int32)), heights * cuts, 0)
        merges_before += tl.where(others < index, merged, 0)
        partials_before += tl.where(others < index, merged * cuts, 0)
    if index == 0:
        tl.store(decode_items, tl.sum(all_decode, 0))
        tl.store(prefill_items, tl.sum(all_prefill, 0))
        tl.store(merges, tl.sum(all_merges, 0))

    first_token, first_partial = tl.load(chunk + _FIRST_TOKEN), tl.sum(partials_before, 0)
    items, rows = decode_items, tl.where(prefill, prefill_rows, decode_rows)
    if prefill:
        items = prefill_items
    items += LIST_HEADER + tl.sum(items_before, 0) * ITEM_WORDS
    for first in range(0, tiles * splits, _LANES):
        at = first + lanes
        item, inside = items + at * ITEM_WORDS, at < tiles * splits
        first_row = first_token * sharing + (tiles - 1 - at // splits) * rows  # the last sees most keys
        tl.store(item + ITEM_FIRST_ROW, first_row, inside)
        tl.store(item + ITEM_END_ROW, tl.minimum(first_row + rows, (first_token + length) * sharing), inside)
        tl.store(item + ITEM_TABLE, tl.load(chunk + _TABLE), inside)
        tl.store(item + ITEM_KEPT_BLOCKS, tl.cdiv(tl.load(chunk + _N_KEEP), BLOCK_TOKENS), inside)
        tl.store(item + ITEM_GAP_BLOCKS, tl.load(chunk + _GAP_BLOCKS), inside)
        tl.store(item + ITEM_GROUP, tl.load(chunk + _GROUP), inside)
        tl.store(item + ITEM_FIRST_REGION, tl.where(tl.load(chunk + _DROPPED) > 0, 0, 2), inside)
        tl.store(item + ITEM_SPLIT, at % splits, inside)
        tl.store(item + ITEM_SPLITS, splits, inside)
        tl.store(item + ITEM_PARTIAL, first_partial - first_token * splits + at % splits, inside)
    merges += LIST_HEADER + tl.sum(merges_before, 0) * MERGE_WORDS
    for first in range(0, tl.where(splits > 1, length, 0), _LANES):
        at = first + lanes
        tl.store(merges + at * MERGE_WORDS + MERGE_TOKEN, first_token + at, at < length)
        tl.store(merges + at * MERGE_WORDS + MERGE_PARTIAL, first_partial + at * splits, at < length)
        tl.store(merges + at * MERGE_WORDS + MERGE_SPLITS, splits, at < length)


class _Planner:
    """Lists attention's work for the layers whose heads have one shape."""

    def __init__(self, heads: int, kv_heads: int, head_dim: int, dtype: torch.dtype, tiles: Tiles) -> None:
        self._sharing = heads // kv_heads
        self._tiles = [tiles.attention(dtype, head_dim, prefill) for prefill in (False, True)]
        self._spare_items = [ceil_div(tile.programs, kv_heads) for tile in self._tiles]
        self.one_tile = self._tiles[0] == self._tiles[1]

    def plan(self, shape: StepShape, packed: Tensor) -> AttentionWork:
        tokens = shape.tokens
        passes = [self._new_pass(tokens, prefill, packed) for prefill in (False, True)]
        # A tile in s > 1 splits takes s - 1 spare items, so such tiles have at most 2 * spare splits in all.
        partials = sum(
            2 * spare * ceil_div(tile.rows, self._sharing)
            for tile, spare in zip(self._tiles[: 1 + shape.prefill], self._spare_items, strict=False)
        )
        merges = packed.new_empty(LIST_HEADER.value + tokens * MERGE_WORDS.value)
        _items_kernel[(tokens + 1,)](
            passes[0].items,
            passes[1].items,
            merges,
            packed,
            shape.tokens_at + tokens,
            packing.DECODE_CHUNK_TOKENS if shape.prefill else tokens,
            self._sharing,
            *(tile.rows for tile in self._tiles),
            *self._spare_items,
        )
        return AttentionWork(
            tuple(passes[: 1 + shape.prefill]), merges, min(partials, tokens * MAX_SPLITS.value)
        )

    def _new_pass(self, tokens: int, prefill: bool, like: Tensor) -> AttentionPass:
        tile = self._tiles[prefill]
        tiles = tokens * ceil_div(self._sharing, tile.rows)
        spare = min(self._spare_items[prefill], tiles * (MAX_SPLITS.value - 1))
        usual = _USUAL_DECODE_CHUNKS
        if prefill:
            usual = tokens * self._sharing // tile.rows + _USUAL_PREFILL_CHUNKS
        items = like.new_empty(LIST_HEADER.value + (tiles + spare) * ITEM_WORDS.value)
        return AttentionPass(tile, items, min(tiles, usual) + spare)


class StepLayout:
    """Expands steps for one model."""

    def __init__(
        self, spec: DecoderSpec, dtype: torch.dtype, tiles: Tiles, max_outputs: int, device: torch.device
    ) -> None:
        self.max_outputs, self.dtype, self._device = max_outputs, dtype, device
        self._spec, self.embeddings = spec, torch.empty(0)
        self._windows = torch.tensor([kind.window for kind in spec.kinds], dtype=torch.int32, device=device)
        shapes = {
            mixer.kind: (mixer.num_heads, of.num_kv_heads, of.value_dim) for mixer, of in spec.attention
        }
        self._head_shapes = [shapes[kind] for kind in range(len(spec.kinds))]
        self._planners = {shape: _Planner(*shape, dtype, tiles) for shape in self._head_shapes}
        self.contents = StepContents(
            one_tile=all(planner.one_tile for planner in self._planners.values()),
            sliding=any(kind.window for kind in spec.kinds),
            recurrent=any(isinstance(layer.cache, RecurrentState) for layer in spec.layers),
        )
        # Where the sampler leaves its tokens for the next step's placeholders.
        self.drawn = torch.zeros(max_outputs, dtype=torch.int64, device=device)

    def reserve_embeddings(self, max_tokens: int) -> None:
        """Make `embeddings`, which a step's pictures are copied to before it runs."""
        if (pictures := self._spec.pictures) and not len(self.embeddings):
            shape = max_tokens, pictures.levels, self._spec.hidden_size
            self.embeddings = torch.zeros(shape, device=self._device)

    def new_tables(self, entries: int) -> Tensor:
        """Room for `GpuStep.tables`."""
        return torch.empty(
            1 + self.contents.sliding, _aligned(entries), dtype=torch.int32, device=self._device
        )

    def expand(self, shape: StepShape, packed: Tensor, tables: Tensor) -> GpuStep:
        """Also brings `tables` up to date."""
        tokens, kinds, new = shape.tokens, len(self._windows), packed.new_empty
        token_ids, output_rows = new(tokens), new(min(tokens, self.max_outputs))
        slots, key_positions = new(len(tables), _aligned(tokens)), new(kinds, _aligned(tokens))
        regions = new(kinds, tokens, batch.MAX_REGIONS, 4)
        _tokens_kernel[(tokens + 1,)](
            token_ids,
            slots,
            output_rows,
            key_positions,
            regions,
            tables,
            packed,
            self.drawn,
            self._windows,
            shape.tokens_at,
            tokens,
            len(output_rows),
            kinds,
            key_positions.stride(0),
            tables.stride(0) if self.contents.sliding else None,
        )
        pictures = self._expand_pictures(shape, packed, regions) if shape.pictures else None
        work = {heads: planner.plan(shape, packed) for heads, planner in self._planners.items()}
        return GpuStep(
            shape,
            packed,
            token_ids,
            slots,
            output_rows,
            key_positions,
            regions,
            tables,
            tuple(work[heads] for heads in self._head_shapes),
            packed[packing.HEADER_WORDS : shape.states_at].view(torch.int64),
            pictures,
        )

    def _expand_pictures(self, shape: StepShape, packed: Tensor, regions: Tensor) -> PictureTensors:
        assert self._spec.pictures
        table = packed[shape.pictures_at :][: shape.tokens * batch.PICTURE_FIELDS].view(shape.tokens, -1)
        for own, kind in zip(regions, self._spec.kinds, strict=True):
            if batch.sees_ahead(self._spec.pictures.both_ways, kind.window):
                own[:, batch.WINDOW_REGION, batch.REGION_END] += table[:, batch.AHEAD]
        return PictureTensors(table, self.embeddings)


def _aligned(words: int) -> int:
    """Triton would compile another variant for a row that does not start at a multiple of 16 bytes."""
    return ceil_div(words, 4) * 4
