"""The host's part of a step: a few words for each chunk, in one array that reaches the device in one copy.

The device expands them (`layout.py`). A launch's grid depends on the `StepShape` alone, so one CUDA graph
serves every step of that shape, whatever its contexts, shifts and adapters.
"""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.batch import NO_STATE, PICTURE_FIELDS, Chunk, join_pictures, state_slots
from slotwise_kernels.gpu.language import ceil_div, next_power_of_2

# The array is int32: a header, the adapter tiles, the tokens, the chunks, and the tables' new entries. With
# recurrent layers, each token's state slot and then each chunk's state source come before the tokens.
# The table of `batch.ChunkPictures` follows those, if the step has one.
HEADER_WORDS = 4  # the number of chunks, and padding to 16 bytes
# An adapter tile is int64: the address of the adapter's directory (`lora.py`), then its tokens, or -1.
ADAPTER_TILE_TOKENS = 16
ADAPTER_TILE_WORDS = 2 * (1 + ADAPTER_TILE_TOKENS)
# A chunk's words. The last chunk is the padding, whose TABLE is -1.
(
    FIRST_TOKEN,  # its place among the step's tokens
    LENGTH,
    START,
    FIRST_OUTPUT,  # its place among the step's outputs
    NUM_OUTPUTS,
    N_KEEP,
    DROPPED,
    GAP_BLOCKS,
    GROUP,
    NEIGHBOURS,
    TABLE,  # where its block table starts among the device's tables
    TABLE_KNOWN,  # how many entries the device has already
    TABLE_LENGTH,
    FIRST_NEW,  # where the others start among the step's new entries; those of a sliding table follow
    CHUNK_WORDS,
) = range(15)

DECODE_CHUNK_TOKENS = 16  # a token and its drafts; a longer chunk takes the prefill tile
TABLE_ENTRIES = 2**22  # on the device: for about 50 million tokens of context
_MOST_DECODE_TOKENS = 512  # a larger step has one shape, with prefill, whatever its chunks
_FEWEST_ADAPTERS = 8  # that a step with adapters has tiles for


class StepShape(NamedTuple):
    """All that the launches of a step depend on."""

    tokens: int  # with padding
    prefill: bool = False  # whether attention also launches its prefill tile
    self_extend: bool = False
    adapter_tiles: int = 0
    recurrent: bool = False
    pictures: bool = False

    @property
    def states_at(self) -> int:
        """Where the state slots start in the packed array."""
        return HEADER_WORDS + self.adapter_tiles * ADAPTER_TILE_WORDS

    @property
    def state_words(self) -> int:
        """The room for the state slots, and again for the sources, in multiples of 16 bytes."""
        return ceil_div(self.tokens + 1, 4) * 4 if self.recurrent else 0

    @property
    def pictures_at(self) -> int:
        return self.states_at + 2 * self.state_words

    @property
    def picture_words(self) -> int:
        return ceil_div(self.tokens * PICTURE_FIELDS, 4) * 4 if self.pictures else 0

    @property
    def tokens_at(self) -> int:
        return self.pictures_at + self.picture_words


class StepContents(NamedTuple):
    """What a model's steps hold, beyond what all need."""

    one_tile: bool = False  # attention has no separate tile for prefill
    sliding: bool = False  # a second block table for each chunk, at the same place of a second array
    recurrent: bool = False


class PackedStep(NamedTuple):
    shape: StepShape
    outputs: int
    table_entries: int  # that the device needs room for; only a step of huge contexts exceeds TABLE_ENTRIES
    data: "array[int]"
    embeddings: NDArray[np.float32] | None = None


@dataclass(slots=True)
class _Table:
    """A block table's place on the device."""

    at: int
    room: int
    known: int = 0


def bucket_sizes(most_tokens: int) -> tuple[int, ...]:
    """The sizes that steps are padded to: finely spaced while padding is a large share of the step."""
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 32), 512]
    while sizes[-1] < most_tokens:
        sizes.append(sizes[-1] + next_power_of_2(sizes[-1] + 1) // 16)
    return (*(size for size in sizes if size < most_tokens), most_tokens)


class StepPacker:
    """Keeps track of the block tables on the device, so every packed step must be launched, in order."""

    def __init__(self, buckets: Sequence[int], contents: StepContents) -> None:
        self._buckets = buckets
        self._one_tile, self._sliding, self._recurrent = contents
        self._tables: dict[int, _Table] = {}
        self._tables_end = 0

    def plain_shapes(self) -> list[StepShape]:
        """Every shape without adapters, Self-Extend and pictures, largest first."""
        shapes = (self._shape(tokens, longest) for tokens in self._buckets for longest in (1, tokens))
        return sorted(set(shapes), reverse=True)

    def pack(self, chunks: Sequence[Chunk], adapter_addresses: Mapping[str, int]) -> PackedStep:
        packed = self._pack(chunks, adapter_addresses)
        if packed.table_entries > TABLE_ENTRIES:
            # The tables of ended sequences are reclaimed all at once, by sending the others again.
            self._forget_tables()
            packed = self._pack(chunks, adapter_addresses)
            if packed.table_entries > TABLE_ENTRIES:
                self._forget_tables()
        return packed

    def pack_padding(self, shape: StepShape) -> "array[int]":
        """A step that is all padding, and so writes no key and no state."""
        data = array("i", [1, *[0] * (shape.states_at - 1), *[NO_STATE] * (2 * shape.state_words)])
        return data + array(
            "i", [*[0] * (shape.picture_words + shape.tokens), *_padding_chunk(0, shape.tokens, 0)]
        )

    def _pack(self, chunks: Sequence[Chunk], adapter_addresses: Mapping[str, int]) -> PackedStep:
        tokens: list[int] = []
        words: list[int] = []
        new_entries: list[int] = []
        adapter_tokens: dict[str, list[int]] = {}
        outputs, longest, self_extend, pictures, find_table = 0, 1, False, False, self._tables.get
        for chunk in chunks:
            first, length, blocks = len(tokens), len(chunk.token_ids), chunk.blocks
            table, table_length = find_table(chunk.table_id), len(blocks)
            if self._sliding:  # both tables reach to the chunk's last token
                table_length = min(table_length, len(chunk.table(sliding=True)))
            if table is None or table_length > table.room:
                table = self._place_table(chunk.table_id, table_length)
            words += (
                first,
                length,
                chunk.start,
                outputs,
                chunk.num_outputs,
                chunk.n_keep,
                chunk.dropped,
                chunk.gap_blocks,
                chunk.group,
                chunk.neighbours,
                table.at,
                table.known,
                table_length,
                len(new_entries),
            )
            tokens += chunk.token_ids
            outputs += chunk.num_outputs
            if table_length > table.known:
                new_entries += blocks[table.known : table_length]
                if self._sliding:
                    new_entries += chunk.table(sliding=True)[table.known : table_length]
                table.known = table_length
            if length > longest:
                longest = length
            if chunk.group > 1:
                self_extend = True
            if chunk.pictures is not None:
                pictures = True
            if chunk.adapter is not None:
                adapter_tokens.setdefault(chunk.adapter, []).extend(range(first, first + length))

        shape = self._shape(len(tokens), longest, self_extend, len(adapter_tokens))
        padding = shape.tokens - len(tokens)
        words += _padding_chunk(len(tokens), padding, outputs)
        data = array("i", (len(chunks) + 1, 0, 0, 0))
        if adapter_tokens:
            data.frombytes(_adapter_tiles(adapter_tokens, adapter_addresses, shape.adapter_tiles))
        if self._recurrent:
            for entries in state_slots(chunks), [chunk.state_source for chunk in chunks]:
                data.fromlist(entries + [NO_STATE] * (shape.state_words - len(entries)))
        embeddings = None
        if pictures and (joined := join_pictures(chunks, padding)):
            shape, embeddings = shape._replace(pictures=True), joined.embeddings
            data.frombytes(joined.table.tobytes().ljust(4 * shape.picture_words, b"\0"))
        for section in tokens, [0] * padding, words, new_entries:
            data.fromlist(section)
        return PackedStep(shape, outputs, self._tables_end, data, embeddings)

    def _shape(self, tokens: int, longest: int, self_extend: bool = False, adapters: int = 0) -> StepShape:
        tokens = self._buckets[bisect_left(self._buckets, tokens)]
        prefill = not self._one_tile and (longest > DECODE_CHUNK_TOKENS or tokens > _MOST_DECODE_TOKENS)
        tiles = 0
        if adapters:  # each may end with a tile that holds a single token
            tiles = tokens // ADAPTER_TILE_TOKENS + next_power_of_2(max(adapters, _FEWEST_ADAPTERS))
        return StepShape(tokens, prefill, self_extend, min(tiles, tokens), self._recurrent)

    def _place_table(self, table_id: int, length: int) -> _Table:
        table = _Table(self._tables_end, length + length // 4 + 64 if table_id else length)
        self._tables_end += table.room
        if table_id:
            self._tables[table_id] = table
        return table

    def _forget_tables(self) -> None:
        self._tables.clear()
        self._tables_end = 0


def readdress_adapters(step: PackedStep, addresses: Mapping[int, int]) -> None:
    """Make another rank's step use this one's adapters."""
    with memoryview(step.data)[HEADER_WORDS : step.shape.states_at].cast("B").cast("q") as tiles:
        for at in range(0, len(tiles), ADAPTER_TILE_WORDS // 2):
            tiles[at] = tiles[at] and addresses[tiles[at]]


def _padding_chunk(first_token: int, length: int, first_output: int) -> list[int]:
    words = [0] * CHUNK_WORDS
    words[FIRST_TOKEN], words[LENGTH], words[FIRST_OUTPUT] = first_token, length, first_output
    words[GROUP], words[TABLE] = 1, -1
    return words


def _adapter_tiles(
    adapter_tokens: Mapping[str, list[int]], addresses: Mapping[str, int], count: int
) -> bytes:
    size, tiles = ADAPTER_TILE_TOKENS, array("q")
    for name, tokens in adapter_tokens.items():
        for first in range(0, len(tokens), size):
            tiles.fromlist([addresses[name], *(tokens[first : first + size] + [-1] * size)[:size]])
    return tiles.tobytes().ljust(4 * count * ADAPTER_TILE_WORDS, b"\0")
