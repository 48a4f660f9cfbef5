"""Loads adapters when requests need them, within a memory bound, while other requests go on."""

import hashlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from model_runtime.engine.host_pool import lower_thread_priority
from model_runtime.engine.sequence import Job
from model_runtime.errors import AdapterError
from slotwise_kernels.backend import BackendError, Decoder
from slotwise_kernels.layers.spec import Adapter

logger = logging.getLogger(__name__)

# Cycling through adapters keeps the reader busy, so it gets only a quarter of a core that the model wants.
_READER_NICENESS = 5


class Outcome(NamedTuple):
    """The result for a job that waited for its adapter. With no error, the job can start."""

    job: Job
    error: str | None


@dataclass(slots=True)
class _Resident:
    num_bytes: int
    digest: str
    users: set[Job] = field(default_factory=set)
    draining: bool = False  # it takes no new jobs, and is evicted once its current ones end


class _Read(NamedTuple):
    adapter: Adapter
    num_bytes: int
    digest: str


class AdapterStore:
    """Adapters are read one at a time, on a thread of their own. The tenants that wait for one take turns.

    All methods are for the engine's thread.
    """

    def __init__(
        self, decoder: Decoder, sources: Mapping[str, str], read: Callable[[str], Adapter], max_bytes: int
    ) -> None:
        """`read` is given a source. Any thread may replace `sources`."""
        self.sources = sources
        self._stale: set[str] = set()  # read from a source that they no longer have
        self.needs_update = False  # whether `advance` could do anything
        self.wake: Callable[[], None] = lambda: None  # called from the reading thread
        self._decoder, self._read, self._max_bytes = decoder, read, max_bytes
        self._resident: OrderedDict[str, _Resident] = OrderedDict()  # least recently used first
        self._waiting: dict[str, dict[Job, None]] = {}
        self._last_read_for: dict[str, int] = {}  # by tenant: the number of its latest read
        self._num_reads = 0
        self._reading: str | None = None
        self._result: _Read | AdapterError | None = None  # set by the reading thread

    @property
    def resident_bytes(self) -> int:
        return sum(resident.num_bytes for resident in self._resident.values())

    def digest(self, name: str | None) -> str:
        """A hash of a loaded adapter's weights, for the prefix cache: its files can change between loads."""
        return "" if name is None else self._resident[name].digest

    def acquire(self, job: Job) -> bool:
        """Whether the job can start now. If not, `advance` will return it."""
        name = job.request.adapter
        if name is None:
            return True
        resident = self._resident.get(name)
        if resident is None or resident.draining or name in self._stale:
            self._waiting.setdefault(name, {})[job] = None
            self.needs_update = True
            return False
        resident.users.add(job)
        self._resident.move_to_end(name)
        return True

    def release(self, job: Job) -> None:
        name = job.request.adapter
        if name is None:
            return
        if name in self._resident:
            self._resident[name].users.discard(job)
        if name in self._waiting:
            self._waiting[name].pop(job, None)
            if not self._waiting[name]:
                del self._waiting[name]
        if self._result is not None or name in self._stale:
            self.needs_update = True

    def forget(self, names: Collection[str]) -> None:
        """Each is evicted once its requests have ended, and later ones have it read again."""
        self._stale.update(names)
        self.needs_update = True

    def advance(self) -> list[Outcome]:
        """Install what has been read, if there is room, and read the next. No step may be in flight."""
        self.needs_update = False
        outcomes: list[Outcome] = []
        name, result = self._reading, self._result
        if name is not None and result is not None:
            error = result if isinstance(result, AdapterError) else None
            if isinstance(result, _Read) and name in self._waiting:
                if not self._make_room(result.num_bytes):
                    return outcomes
                error = self._install(name, result)
            if error is not None:
                logger.warning("Adapter %r cannot be used: %s", name, error)
                message = f"adapter {name!r} cannot be used: {error.reason}"
                outcomes += [Outcome(job, message) for job in self._waiting.pop(name, ())]
            self._reading = self._result = None
            for other, resident in self._resident.items():
                resident.draining = False
                if other in self._stale:
                    continue
                jobs = self._waiting.pop(other, {})
                resident.users.update(jobs)
                outcomes += [Outcome(job, None) for job in jobs]
        for stale in self._stale - {self._reading}:
            if stale not in self._resident or not self._resident[stale].users:
                self._stale.remove(stale)
                if stale in self._resident:
                    self._evict(stale)
        if self._reading is None and self._waiting.keys() - self._stale:
            self._reading = name = self._next_to_read()
            threading.Thread(
                target=self._read_in_thread, args=(name,), name="adapter-reader", daemon=True
            ).start()
        return outcomes

    def _next_to_read(self) -> str:
        def place_in_line(job: Job) -> tuple[bool, int]:
            return job.request.flex, self._last_read_for.get(job.request.share.tenant, 0)

        jobs = (job for name, jobs in self._waiting.items() if name not in self._stale for job in jobs)
        request = min(jobs, key=place_in_line).request
        self._num_reads += 1
        self._last_read_for[request.share.tenant] = self._num_reads
        assert request.adapter is not None
        return request.adapter

    def _make_room(self, num_bytes: int) -> bool:
        """Evict idle adapters. If that is not enough, drain busy ones, or this one might never load."""
        excess = self.resident_bytes + num_bytes - self._max_bytes
        for name in sorted(self._resident, key=lambda name: bool(self._resident[name].users)):
            if excess <= 0:
                break
            resident = self._resident[name]
            excess -= resident.num_bytes
            if resident.users:
                resident.draining = True
            else:
                self._evict(name)
        return self.resident_bytes + num_bytes <= self._max_bytes

    def _install(self, name: str, read: _Read) -> AdapterError | None:
        try:
            self._resident[name] = _Resident(self._decoder.add_adapter(name, read.adapter), read.digest)
        except BackendError as error:
            return AdapterError(str(error))
        return None

    def _evict(self, name: str) -> None:
        self._decoder.remove_adapter(name)
        del self._resident[name]

    def _read_in_thread(self, name: str) -> None:
        lower_thread_priority(_READER_NICENESS)
        result: _Read | AdapterError
        try:
            if (source := self.sources.get(name)) is None:
                raise AdapterError("it is no longer in the config")
            result = _measure(self._read(source))
            if result.num_bytes > self._max_bytes:
                size_mb = result.num_bytes / 2**20
                result = AdapterError(f"it takes {size_mb:.1f} MB, more than adapter_memory_mb allows")
            else:
                result = result._replace(adapter=self._decoder.prepare_adapter(result.adapter))
        except AdapterError as error:
            result = AdapterError(error.reason, str(error))  # without the traceback, which holds tensors
        except Exception as error:
            result = AdapterError("it could not be read; the server's log tells why", repr(error))
        self._result = result
        self.needs_update = True
        self.wake()


def _measure(adapter: Adapter) -> _Read:
    """Hash an adapter, and count its bytes as float32, the widest type in which a backend holds it."""
    digest, num_bytes = hashlib.sha256(), 0
    for name, pair in sorted(adapter.matrices.items()):
        digest.update(name.encode())
        for matrix in pair:
            values = matrix.float().contiguous().numpy()
            digest.update(values.data)
            num_bytes += values.nbytes
    return _Read(adapter, num_bytes, digest.hexdigest())
