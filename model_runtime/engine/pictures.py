"""What a sequence's pictures mean for its chunks: their embeddings, their positions and what they see."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from model_runtime.context import ContextPolicy
from model_runtime.request import Picture
from slotwise_kernels.batch import AHEAD, EMBEDDING, KEPT_TURN, PICTURE_FIELDS, Chunk, ChunkPictures
from slotwise_kernels.layers.spec import PictureSpec

Embeddings = NDArray[np.float32]  # [rows, levels, hidden]


class SequencePictures:
    """It holds the embeddings of one picture at a time: the next that the sequence has to read."""

    def __init__(self, pictures: tuple[Picture, ...], spec: PictureSpec, policy: ContextPolicy) -> None:
        self._pictures, self._spec, self._policy = pictures, spec, policy
        self._ends = [picture.end for picture in pictures]
        # With axes, a picture moves the rotary position on by its longer side, and not by its tokens.
        saved = (each.rows - max(each.grid) if each.grid else 0 for each in pictures)
        self._saved = list(accumulate(saved, initial=0))
        self.held: tuple[Picture, Embeddings] | None = None
        self.awaited: Picture | None = None  # the tower is at work on it

    def next_from(self, position: int) -> Picture | None:
        index = bisect_right(self._ends, position)
        return self._pictures[index] if index < len(self._pictures) else None

    def lacking(self, position: int) -> Picture | None:
        """The next picture, unless its embeddings are here."""
        picture = self.next_from(position)
        return None if self.held and self.held[0] is picture else picture

    def readable(self, start: int) -> int | None:
        """The end of what can be read from `start` with the embeddings at hand; None for all the rest."""
        picture = self.next_from(start)
        if picture and not self.lacking(start):
            picture = self.next_from(picture.end)
        return max(picture.start, start) if picture else None

    def fit(self, start: int, end: int, furthest: int) -> int:
        """Where a step that would end at `end` does. Tokens that see each other must share a step."""
        if (readable := self.readable(start)) is not None:
            end = min(end, readable)
        picture = self.next_from(end)
        if not self._spec.both_ways or picture is None or end <= max(picture.start, start):
            return end
        together = self._seen_until(picture, end - 1)
        if together <= max(end, furthest):
            return together
        policy = self._policy
        last_shift = policy.next_shift(end - 1) - policy.n_discard if end > policy.n_ctx else 0
        return max(picture.start, start, last_shift)

    def describe(self, chunk: Chunk) -> None:
        start, end = chunk.start, chunk.start + len(chunk.token_ids)
        picture, saved = self.next_from(start), self._saved[bisect_right(self._ends, start)]
        if picture and picture.start >= end:
            picture = None
        if picture is None and not saved:
            chunk.pictures = None
            return
        table = np.zeros((end - start, PICTURE_FIELDS), np.int32)
        table[:, :KEPT_TURN], table[:, EMBEDDING] = -saved, -1
        table[:, KEPT_TURN] = self._saved_before(chunk.n_keep + chunk.dropped) - self._saved_before(
            chunk.n_keep
        )
        chunk.pictures = ChunkPictures(
            table, self._fill(picture, start, table) if picture else None, self._spec.both_ways
        )

    def _fill(self, picture: Picture, start: int, table: NDArray[np.int32]) -> Embeddings:
        assert self.held and self.held[0] is picture
        positions = np.concatenate([np.arange(run.start, run.stop) for run in picture.runs])
        first, last = np.searchsorted(positions, (start, start + len(table)))
        own, numbers = positions[first:last] - start, np.arange(first, last)
        table[own, EMBEDDING] = numbers - first
        if self._spec.both_ways:
            table[own, AHEAD] = self._seen_until(picture, start) - 1 - positions[first:last]
        if picture.grid:
            axes = np.stack([0 * numbers, *divmod(numbers, picture.grid[1])], 1)
            table[own, :KEPT_TURN] += axes - numbers[:, None]
            table[picture.end - start :, :KEPT_TURN] -= picture.rows - max(picture.grid)
        embeddings = self.held[1][first:last]
        if start + len(table) >= picture.end:
            self.held = None
        return embeddings

    def _seen_until(self, picture: Picture, position: int) -> int:
        """A chunk never spans a shift, so a shift also cuts a picture in two."""
        return min(picture.end, self._policy.next_shift(position))

    def _saved_before(self, position: int) -> int:
        """By how much the rotary position lags at `position`. Within a picture it stands still."""
        picture = self.next_from(position)
        within = max(position - picture.start, 0) if picture and picture.grid else 0
        return self._saved[bisect_right(self._ends, position)] + within
