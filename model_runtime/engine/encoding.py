"""Runs the vision tower beside the steps, in turns that tenants share, and remembers its results."""

import logging
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from model_runtime.engine.host_pool import HostPool
from model_runtime.engine.kv.fair_lru import FairLru
from model_runtime.engine.pictures import Embeddings
from model_runtime.engine.sequence import Sequence
from model_runtime.request import Picture

logger = logging.getLogger(__name__)

CACHE_BYTES = 256 * 2**20
PICTURES_PER_TENANT = 4  # at once, in the tower or waiting to be read; this bounds their memory
_QUICK_S = 1.0  # of processor time for one piece; a tenant with longer ones gets a low priority


class PictureTower(Protocol):
    def encode(
        self, data: bytes, options: Mapping[str, Any], is_wanted: Callable[[], bool]
    ) -> Iterator[Embeddings]: ...


class Piece(NamedTuple):
    """The outcome of one turn in the tower."""

    sequence: Sequence
    seconds: float
    finished: Embeddings | None = None
    error: str | None = None


class Encoder:
    """All public methods are for the engine's thread."""

    def __init__(self, tower: PictureTower) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.pool = HostPool("vision", threads_per_lane=1)
        self.encoded = 0  # pictures
        self._tower = tower
        self._pieces: queue.SimpleQueue[Piece] = queue.SimpleQueue()
        self._order = FairLru[tuple[str, str, bytes]]()
        self._cache: dict[tuple[str, str, bytes], Embeddings] = {}

    def can_read(self, sequence: Sequence) -> bool:
        """Whether a running sequence has a token to evaluate now. It also asks for its next picture."""
        own = sequence.pictures
        assert own is not None
        if (picture := own.lacking(sequence.launched)) and not own.awaited:
            own.held = None
            if (key := _key(sequence, picture)) in self._cache:
                self._order.touch(key, sequence.tenant.share)
                own.held = picture, self._cache[key]
            elif _count_busy(sequence.tenant.running) < PICTURES_PER_TENANT:
                own.awaited = picture
                self._submit(
                    sequence,
                    self._tower.encode(picture.data, picture.options, lambda: not sequence.ended),
                    [],
                )
        return own.readable(sequence.launched) != sequence.launched

    def collect(self) -> Iterator[Piece]:
        """Hand each finished picture to its sequence. The caller charges the time, and ends what failed."""
        while not self._pieces.empty():
            sequence, _, finished, _ = piece = self._pieces.get()
            own = sequence.pictures
            assert own and own.awaited
            picture = own.awaited
            if finished is not None:
                own.held, own.awaited = (picture, finished), None
                self.encoded += 1
                self._remember(sequence, picture, finished)
            yield piece

    def drop(self, tenant: str) -> None:
        for key in self._order.of_tenant(tenant):
            self._order.remove(key)
            del self._cache[key]

    def _remember(self, sequence: Sequence, picture: Picture, embeddings: Embeddings) -> None:
        if (key := _key(sequence, picture)) not in self._cache:
            self._cache[key] = embeddings
            self._order.add(key, sequence.tenant.share, embeddings.nbytes)
        while self._order.size > CACHE_BYTES:
            del self._cache[self._order.evict()]

    def _submit(self, sequence: Sequence, pieces: Iterator[Embeddings], done: list[Embeddings]) -> None:
        share = sequence.tenant.share
        work = partial(self._work, sequence, pieces, done)
        self.pool.submit(
            (share.tenant, sequence.flex), share.weight, sequence, work, 0 if sequence.flex else _QUICK_S
        )

    def _work(self, sequence: Sequence, pieces: Iterator[Embeddings], done: list[Embeddings]) -> None:
        """On a thread of the pool."""
        if sequence.ended:
            return
        assert sequence.pictures and sequence.pictures.awaited
        picture = sequence.pictures.awaited
        began, finished, error = time.perf_counter(), None, None
        try:
            done.append(next(pieces))
            if (rows := sum(map(len, done))) > picture.rows:
                raise ValueError(f"the tower gave {rows} embeddings for {picture.rows} tokens")
            finished = np.concatenate(done) if rows == picture.rows else None
        except Exception as failure:
            if not sequence.ended:
                logger.exception("A picture could not be encoded")
            error = f"the picture at {picture.place} could not be encoded: {type(failure).__name__}"
        self._pieces.put(Piece(sequence, time.perf_counter() - began, finished, error))
        if finished is None and error is None:
            self._submit(sequence, pieces, done)
        self.wake()


def _key(sequence: Sequence, picture: Picture) -> tuple[str, str, bytes]:
    return sequence.tenant.share.tenant, sequence.job.request.settings.cache_salt, picture.digest


def _count_busy(running: Iterable[Sequence]) -> int:
    return sum(bool(each.pictures and (each.pictures.awaited or each.pictures.held)) for each in running)
