"""One step's work as data, and the one definition of which keys each query sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 16
MAX_REGIONS = 4
NO_STATE = -1  # in place of an entry of the pool of recurrent states
# The last axis of `Layout.regions`.
REGION_START, REGION_END, REGION_QUERY_POSITION, REGION_NEAR = range(4)
WINDOW_REGION = 2  # the first that is not of the kept prefix
_WINDOW_END = 4 * WINDOW_REGION + REGION_END
# The blocks of layers without and with a sliding window, and the recurrent states.
PoolPart = Literal["full", "sliding", "states"]
# The last axis of `ChunkPictures.table`, after a field for each of the three axes of positions.
KEPT_TURN, AHEAD, EMBEDDING, PICTURE_FIELDS = range(3, 7)


class ChunkPictures(NamedTuple):
    """What pictures change for each token of a chunk, which has no Self-Extend if the first two apply.

    Each rotary pair of its key and its queries is turned further by the field of that pair's axis. Its query
    for the kept prefix is also turned by KEPT_TURN, since dropped pictures took fewer positions than tokens.
    It sees AHEAD more keys after its own. EMBEDDING is its row of `embeddings`, or -1.
    """

    table: NDArray[np.int32]  # [tokens, PICTURE_FIELDS]
    embeddings: NDArray[np.float32] | None  # [rows, levels, hidden]
    both_ways: str  # as in `PictureSpec`


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. It never spans a shift, so `dropped` holds for all of it.

    The key at position j lies at slot j % BLOCK_TOKENS of `blocks[table_index(j // BLOCK_TOKENS)]`:
    the table leaves out the `gap_blocks` freed blocks that follow the first `kept_blocks`.
    """

    # A token -1 - i stands for the i-th draw of the step before (only if `Decoder.overlaps`).
    token_ids: Sequence[int]
    start: int  # position of the first token
    blocks: Sequence[int]
    num_outputs: int = 0  # this many of the last tokens get logits and a draw
    n_keep: int = 0
    dropped: int = 0
    gap_blocks: int = 0
    group: int = 1  # Self-Extend's G
    neighbours: int = 0  # Self-Extend's w
    adapter: str | None = None
    # Lets a backend keep the table and read only its new entries: among all chunks with one id, `blocks`
    # only ever grows at its end. No two chunks of a step share an id. With 0, the table is read whole.
    table_id: int = 0
    # The sliding layers' table, into their own pool; None stands for `blocks`. It is indexed like `blocks`,
    # grows like it under one `table_id`, and reaches at least to the chunk's last token. An entry whose
    # keys no query of the chunk sees is some block of the pool, and may belong to another sequence.
    sliding_blocks: Sequence[int] | None = None
    # Recurrent layers start from the entry `state_source` of their pool, or with NO_STATE from zeros. For
    # each (i, entry) of `state_targets`, they store the state after the chunk's i-th token in that entry.
    # The i rise, and the last is the last token's. A target may be the source, so read that first; no other
    # chunk of the step uses a target. This is how states are saved, shared and taken back: none is copied.
    state_source: int = NO_STATE
    state_targets: Sequence[tuple[int, int]] = ()
    pictures: ChunkPictures | None = None

    @property
    def kept_blocks(self) -> int:
        return -(-self.n_keep // BLOCK_TOKENS)

    def table(self, sliding: bool) -> Sequence[int]:
        return self.sliding_blocks if sliding and self.sliding_blocks is not None else self.blocks

    def table_index(self, block_number: int) -> int:
        return block_number if block_number < self.kept_blocks else block_number - self.gap_blocks


class Layout(NamedTuple):
    """The positions of a step's tokens and the keys that each may see, for one kind of layer.

    A key is stored once, rotated at its `key_positions` entry. A query attends, under one softmax, to
    up to four ranges of positions [start, end), rotated for each at that region's query position.
    Self-Extend stores the key of position j rotated at j // group. In a near region it is rotated further by
    j - j // group, to its true position, without applying the amplitude again. Unused regions are empty.
    """

    key_positions: NDArray[np.int64]  # [tokens]
    regions: NDArray[np.int64]  # [tokens, MAX_REGIONS, 4]: kept far, kept near, window far, window near


def _geometry(chunk: Chunk, window: int) -> tuple[int, int, int, int]:
    """The kept and dropped tokens, and Self-Extend's G and w, for a layer with this sliding window."""
    extended = chunk.group > 1 and not window
    # Before the first shift the kept prefix is just the start of the window.
    kept = chunk.n_keep if chunk.dropped else 0
    return kept, chunk.dropped, chunk.group if extended else 1, chunk.neighbours if extended else 0


def _regions(
    position: Any, geometry: Sequence[Any], window: int | None, least: Any = min, most: Any = max
) -> list[Any]:
    """Apply the shift, the sliding window and Self-Extend: `Layout.regions` of one token, flattened.

    Given NumPy's `minimum` and `maximum`, it does the same for arrays of tokens.
    """
    kept, dropped, group, neighbours = geometry
    extended = group > 1
    fields: list[Any] = []
    for start, end, query in (0, kept, position - dropped), (kept + dropped, position + 1, position):
        if window:
            start = least(most(start, query - window + 1), end)
        border = least(most(start, query - neighbours + 1), end)
        far_query = query // group + neighbours - neighbours // group
        fields += (start, border, far_query, 0, border * extended, end * extended, query, extended)
    return fields


def lay_out(chunks: Sequence[Chunk], window: int) -> Layout:
    """The layout of every token of `chunks`, in order. `window` is the layer's sliding window, or 0."""
    lengths = [len(chunk.token_ids) for chunk in chunks]
    per_chunk, first_row = [], 0
    for chunk, length in zip(chunks, lengths, strict=True):
        per_chunk.append((chunk.start - first_row, *_geometry(chunk, window)))
        first_row += length
    offset, *geometry = np.repeat(np.array(per_chunk, np.int64), lengths, axis=0).T
    position = offset + np.arange(first_row)
    regions = np.empty((first_row, MAX_REGIONS * 4), np.int64)
    for index, field in enumerate(_regions(position, geometry, window, np.minimum, np.maximum)):
        regions[:, index] = field
    if any(chunk.pictures for chunk in chunks):
        regions[:, _WINDOW_END] += np.concatenate([_ahead(chunk, window) for chunk in chunks])
    return Layout(position // geometry[2], regions.reshape(first_row, MAX_REGIONS, 4))


def lay_out_as_lists(chunk: Chunk, window: int) -> tuple[list[int], list[list[int]]]:
    """One chunk's `Layout` as lists, each token's regions flattened."""
    geometry, positions = _geometry(chunk, window), range(chunk.start, chunk.start + len(chunk.token_ids))
    rows = [_regions(position, geometry, window) for position in positions]
    if chunk.pictures:
        for row, ahead in zip(rows, _ahead(chunk, window).tolist(), strict=True):
            row[_WINDOW_END] += ahead
    return [position // geometry[2] for position in positions], rows


def sees_ahead(both_ways: str, window: int) -> bool:
    return both_ways == "all" or (both_ways == "sliding" and window > 0)


def _ahead(chunk: Chunk, window: int) -> NDArray[np.int32]:
    if chunk.pictures and sees_ahead(chunk.pictures.both_ways, window):
        return chunk.pictures.table[:, AHEAD]
    return np.zeros(len(chunk.token_ids), np.int32)


def join_pictures(chunks: Sequence[Chunk], padding: int = 0) -> ChunkPictures | None:
    """One table for all tokens of a step, and so many more. None if no chunk has one."""
    if not (given := [chunk.pictures for chunk in chunks if chunk.pictures]):
        return None
    table = np.zeros((sum(len(chunk.token_ids) for chunk in chunks) + padding, PICTURE_FIELDS), np.int32)
    table[:, EMBEDDING] = -1
    embeddings: list[NDArray[np.float32]] = []
    first = 0
    for chunk in chunks:
        own, first = table[first : first + len(chunk.token_ids)], first + len(chunk.token_ids)
        if chunk.pictures:
            own[:] = chunk.pictures.table
            if chunk.pictures.embeddings is not None:
                own[own[:, EMBEDDING] >= 0, EMBEDDING] += sum(map(len, embeddings))
                embeddings.append(chunk.pictures.embeddings)
    joined = np.concatenate(embeddings) if any(map(len, embeddings)) else None
    return ChunkPictures(table, joined, given[0].both_ways)


def cache_slots(chunks: Sequence[Chunk], sliding: bool = False) -> list[int]:
    """Where each token's key and value go, in a full or a sliding layer: block id * BLOCK_TOKENS + slot."""
    return [
        table[chunk.table_index(position // BLOCK_TOKENS)] * BLOCK_TOKENS + position % BLOCK_TOKENS
        for chunk in chunks
        for table in [chunk.table(sliding)]
        for position in range(chunk.start, chunk.start + len(chunk.token_ids))
    ]


def state_slots(chunks: Sequence[Chunk]) -> list[int]:
    """For each token, the entry that takes the recurrent state after it, or NO_STATE."""
    slots: list[int] = []
    for chunk in chunks:
        first = len(slots)
        slots += [NO_STATE] * len(chunk.token_ids)
        for index, entry in chunk.state_targets:
            slots[first + index] = entry
    return slots


def output_rows(chunks: Sequence[Chunk]) -> list[int]:
    """The tokens that get logits, as indices into the step's tokens."""
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += len(chunk.token_ids)
        rows.extend(range(end - chunk.num_outputs, end))
    return rows
