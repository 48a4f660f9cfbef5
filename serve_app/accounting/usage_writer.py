"""Carry one process's usage records to the database, by way of its spool file."""

import asyncio
import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from serve_app.accounting import spool
from serve_app.accounting.leftovers import spool_folder
from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.accounting.store.usage_writes import MAX_BATCH, store_records
from serve_app.accounting.usage import Usage
from serve_app.observability.metrics import Destination

logger = logging.getLogger(__name__)

GAP_S = 0.25  # between transactions, so that a busy replica stores many records in each
RETRY_S = 1.0
MAX_IN_MEMORY = 5000  # more than these wait on disk alone
MAX_WITHOUT_SPOOL = 100_000  # if the disk fails too; beyond that the oldest go
_REWRITE_BYTES = 1024 * 1024


@dataclass(slots=True)
class _Note:
    """What the spool says of an open request."""

    so_far: Callable[[], Usage]
    deadline: float
    tokens: int = -1
    line: bytes = b""


class UsageWriter:
    """Used from one event loop. The spool file always holds the notes and the records that are in memory."""

    def __init__(self, database: Database, on_failure: Callable[[Destination], None]) -> None:
        self._database, self._on_failure = database, on_failure
        self._folder = spool_folder(database)
        self._file: spool.SpoolFile | None = None
        self._file_is_behind = False  # a write to it has failed
        self._rewrite_at_bytes = _REWRITE_BYTES
        self._unstored: deque[Usage] = deque(maxlen=MAX_WITHOUT_SPOOL)
        self._storing: list[Usage] = []  # the batch that is on its way, or has to be tried again
        self._notes: dict[int, _Note] = {}
        self._numbers = itertools.count()
        self._due = asyncio.Event()

    def add(self, usage: Usage) -> None:
        if len(self._unstored) == MAX_WITHOUT_SPOOL:
            logger.error("The record of %s is lost to the database", self._unstored[0].request_id)
        self._unstored.append(usage)
        self._append(spool.record_line(usage))
        self._due.set()

    @contextlib.contextmanager
    def noting(self, so_far: Callable[[], Usage], deadline: float) -> Iterator[None]:
        number = next(self._numbers)
        self._notes[number] = _Note(so_far, deadline)
        self._append(self._updated_note(number))
        try:
            yield
        finally:
            del self._notes[number]
            self._append(spool.withdrawal_line(number))

    def update_spool(self) -> None:
        """Note the open requests' progress, and drop from the file what the database has. Call it often."""
        if lines := b"".join(map(self._updated_note, self._notes)):
            self._append(lines)
        with self._spool_errors():
            if len(self._unstored) > MAX_IN_MEMORY:
                spool.SpoolFile(self._folder, b"".join(map(spool.record_line, self._unstored))).abandon()
                self._unstored.clear()
                self._rewrite()
            elif self._file_is_behind or (self._file and self._file.size_bytes > self._rewrite_at_bytes):
                self._rewrite()
            elif self._file and self._file.size_bytes and self._is_idle:
                self._file.clear()

    async def keep_storing(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            if await self._store_all():
                await asyncio.sleep(GAP_S)
            else:
                await asyncio.sleep(RETRY_S)
                self._due.set()

    async def close(self) -> None:
        """Try once more, after `keep_storing` has ended. What remains is left for another process."""
        await self._store_all()
        self.update_spool()
        if file := self._file:
            self._file = None
            with self._spool_errors():
                file.delete() if self._is_idle else file.abandon()

    @property
    def _is_idle(self) -> bool:
        return not (self._notes or self._unstored or self._storing)

    async def _store_all(self) -> bool:
        """Store the records that are waiting now. False if the database failed."""
        for _ in range(bool(self._storing) + -(-len(self._unstored) // MAX_BATCH)):
            if not self._storing:
                self._storing = [self._unstored.popleft() for _ in range(min(MAX_BATCH, len(self._unstored)))]
            try:
                await self._database.write(partial(store_records, usages=self._storing))
            except Exception as error:
                unexpected = not isinstance(error, DatabaseUnavailable)
                logger.error("Usage records wait in %s: %s", self._folder, error, exc_info=unexpected)
                self._on_failure("database")
                return False
            self._storing = []
        return True

    def _updated_note(self, number: int) -> bytes:
        """The note's new line, or nothing if its request has not advanced."""
        note = self._notes[number]
        usage = note.so_far()
        if (tokens := usage.prompt_tokens + usage.output_tokens) == note.tokens:
            return b""
        note.tokens, note.line = tokens, spool.note_line(number, note.deadline, usage)
        return note.line

    def _append(self, lines: bytes) -> None:
        with self._spool_errors():
            if self._file:
                self._file.append(lines)
            elif not self._file_is_behind:  # after a failure, only `update_spool` tries again
                self._rewrite()

    def _rewrite(self) -> None:
        """Replace the file by one that holds only what is in memory."""
        lines = [note.line for note in self._notes.values()]
        lines += map(spool.record_line, (*self._storing, *self._unstored))
        old, self._file = self._file, spool.SpoolFile(self._folder, b"".join(lines))
        self._file_is_behind, self._rewrite_at_bytes = False, _REWRITE_BYTES + 2 * self._file.size_bytes
        if old:
            old.delete()

    @contextlib.contextmanager
    def _spool_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._file_is_behind = True
            logger.error("Usage records wait in memory, not in %s: %s", self._folder, error.strerror)
            self._on_failure("spool")
