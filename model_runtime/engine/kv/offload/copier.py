"""The thread that copies blocks and states between the pools and the tiers, so that no step waits for one."""

import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from model_runtime.engine.host_pool import lower_thread_priority
from model_runtime.engine.kv.block_pool import BlockPool
from model_runtime.engine.kv.offload.tiers import Name, Tier
from model_runtime.request import Share
from model_runtime.status import CacheTier
from slotwise_kernels.backend import Decoder

logger = logging.getLogger(__name__)

_NICENESS = 5  # on a CPU it shares the cores with the model
_FIRST_BYTES_PER_S = 500e6  # until a load has been timed
_CLOSE_S = 3.0  # for the copies that are still due


class Entry(NamedTuple):
    """A block or a state in a pool."""

    pool: BlockPool
    block: int
    name: Name
    version: int  # the pool's, for this entry. If that has moved on, the entry holds something else.


@dataclass(eq=False)
class Load:
    """Entries to fill. The engine's thread holds them until this comes out of `Copier.finished`."""

    missing: deque[Entry]
    filled: list[Entry] = field(default_factory=list)
    by_tier: Counter[CacheTier] = field(default_factory=Counter)
    abandoned: bool = False


class Copier:
    """Loads go first and take turns, an entry at a time. So do the tenants whose entries are to be saved."""

    def __init__(self, decoder: Decoder, tiers: Sequence[Tier]) -> None:
        """`tiers` come fastest first."""
        self.tiers, self._decoder = tiers, decoder
        self.wake: Callable[[], None] = lambda: None  # called when a load has finished
        self.finished: queue.SimpleQueue[Load] = queue.SimpleQueue()
        self.bytes_per_s = _FIRST_BYTES_PER_S  # of loads
        self.busy_since: float | None = None  # when its current copy began
        self._changed = threading.Condition()
        self._loads: deque[Load] = deque()
        self._saves: dict[str, dict[tuple[BlockPool, int], tuple[Entry, Share]]] = {}  # by tenant
        self._drops: deque[tuple[str, Future[None]]] = deque()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kv-offload", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return self.busy_since is None and not (self._loads or self._saves or self._drops)

    def holds(self, name: Name) -> bool:
        return any(name in tier for tier in self.tiers)

    def load(self, load: Load) -> None:
        with self._changed:
            self._loads.append(load)
            self._changed.notify()

    def save(self, owner: Share, entries: Iterable[Entry]) -> None:
        """They are not held meanwhile, so one that is evicted before its turn is not saved."""
        due = {(entry.pool, entry.block): (entry, owner) for entry in entries}
        if due:
            with self._changed:
                self._saves.setdefault(owner.tenant, {}).update(due)
                self._changed.notify()

    def drop(self, tenant: str, done: Future[None]) -> None:
        with self._changed:
            self._saves.pop(tenant, None)
            self._drops.append((tenant, done))
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(_CLOSE_S)
        with self._changed:
            self._saves.clear()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        lower_thread_priority(_NICENESS)
        while work := self._next_work():
            try:
                work()
            except Exception:
                logger.exception("A block could not be copied to or from the cache's lower tiers")
        for tier in self.tiers:
            tier.close()

    def _next_work(self) -> Callable[[], None] | None:
        with self._changed:
            self.busy_since = None
            self._changed.wait_for(lambda: self._drops or self._loads or self._saves or self._closing)
            self.busy_since = time.monotonic()
            if self._drops:
                return partial(self._drop, *self._drops.popleft())
            if self._loads:
                return partial(self._load_one, self._loads.popleft())
            if not self._saves:
                return None
            due = self._saves.pop(tenant := next(iter(self._saves)))
            save = due.pop(next(iter(due)))
            if due:
                self._saves[tenant] = due
            return partial(self._save, *save)

    def _load_one(self, load: Load) -> None:
        """It goes on after a miss, so that all damaged copies are found at once, and are then saved anew."""
        try:
            if not load.abandoned:
                self._fill(load.missing.popleft(), load)
        finally:
            if load.missing and not load.abandoned:
                self.load(load)
            else:
                self.finished.put(load)
                self.wake()

    def _fill(self, entry: Entry, load: Load) -> None:
        began = time.perf_counter()
        for tier in self.tiers:
            if (content := tier.get(entry.name, entry.pool.entry_bytes)) is not None:
                self._decoder.write_entry(entry.pool.parts, entry.block, content)
                load.filled.append(entry)
                load.by_tier[tier.kind] += 1
                rate = len(content) / max(time.perf_counter() - began, 1e-9)
                self.bytes_per_s += 0.05 * (rate - self.bytes_per_s)
                return

    def _save(self, entry: Entry, owner: Share) -> None:
        lacking = [tier for tier in self.tiers if not tier.touch(entry.name, owner)]
        if lacking and entry.pool.versions[entry.block] == entry.version:
            content = self._decoder.read_entry(entry.pool.parts, entry.block)
            # A step may have written to it meanwhile.
            if entry.pool.versions[entry.block] == entry.version:
                for tier in lacking:
                    tier.put(entry.name, owner, content)

    def _drop(self, tenant: str, done: Future[None]) -> None:
        try:
            for tier in self.tiers:
                tier.drop(tenant)
        except OSError as error:
            done.set_exception(error)
        else:
            done.set_result(None)
