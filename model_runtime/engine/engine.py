"""One model's engine: a thread that steps, and the calls that other threads may make."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial

from model_runtime.engine.core import EngineCore
from model_runtime.engine.sequence import Ending, Job, Sink
from model_runtime.engine.validation import validate
from model_runtime.engine.waiting import WaitingCounter
from model_runtime.errors import EngineStopped
from model_runtime.parallel.decoder import GroupDecoder
from model_runtime.request import GenerationRequest
from model_runtime.sampling.state import SamplerFactory
from model_runtime.status import EngineStatus

logger = logging.getLogger(__name__)

CLOSE_TIMEOUT_S = 5.0
# Deadlines are in wall-clock time, which can jump.
LONGEST_SLEEP_S = 1.0

# A job to add, a call to make on the engine's thread, or None, which only wakes that thread.
Message = Job | Callable[[], None] | None


class Engine:
    """Every method is safe on any thread, and none waits for a step."""

    def __init__(self, core: EngineCore) -> None:
        self.window = core.config.window
        self.description = core.config.description
        self._core = core
        self._samplers = SamplerFactory(core.vocabulary)
        self._waiting_counter = WaitingCounter()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._inbox_lock = threading.Lock()  # no job enters the inbox once `_stopped` is set
        self._stopped: str | None = None
        self._failure: str | None = None
        self._advanced_at: float | None = None  # None while idle
        core.adapters.wake = core.draws.wake = lambda: self._inbox.put(None)
        if core.encoder:
            core.encoder.wake = core.draws.wake
        if core.offloading:
            core.offloading.copier.wake = core.draws.wake
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check(self, request: GenerationRequest) -> None:
        """Raise InvalidRequest if `submit` would. It queues nothing, but blocks as `submit` does."""
        validate(request, self._core.config, self._core.vocabulary.size, self._core.adapters.sources)
        self._samplers.prepare(request)

    def submit(self, request: GenerationRequest, sink: Sink) -> None:
        """Accept a request, or raise InvalidRequest, Overloaded or EngineStopped.

        May block briefly, to compile a grammar. `sink` is called on the engine's thread, and must not block.
        Each choice ends with a delta that has a `finish`, whatever happens.
        """
        validate(request, self._core.config, self._core.vocabulary.size, self._core.adapters.sources)
        self._waiting_counter.enter(request)
        try:
            job = Job(request, self._samplers.prepare(request), sink, self._waiting_counter)
            with self._inbox_lock:
                if self._stopped is not None:
                    raise EngineStopped(self._stopped)
                self._inbox.put(job)
        except BaseException:
            self._waiting_counter.leave(request)
            raise

    def cancel(self, request_id: str) -> None:
        """End a request after the current step. An unknown id is ignored."""
        if self._stopped is None:
            self._inbox.put(partial(self._core.jobs.cancel, request_id))

    def allow(self, request_id: str, more_tokens: int, *, close: bool = False) -> None:
        """Add to the `allowance` of a submitted request. An unknown id is ignored.

        A request whose allowance is spent sits steps out. After `close` it ends instead, with "budget".
        """
        if self._stopped is None:
            self._inbox.put(partial(self._core.jobs.allow, request_id, more_tokens, close=close))

    def drop_cache(self, tenant: str) -> Future[None]:
        """Forget a tenant's cached blocks in every tier.

        The future never completes if the engine has stopped.
        """
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it
        self._inbox.put(partial(self._core.drop_cache, tenant, done))
        return done

    def set_adapters(self, sources: Mapping[str, str]) -> None:
        """Offer these adapters from now on. Requests that have begun keep their weights."""
        adapters = self._core.adapters
        before, adapters.sources = adapters.sources, dict(sources)
        if stale := [name for name in before if before[name] != sources.get(name)]:
            self._inbox.put(partial(adapters.forget, stale))

    def status(self) -> EngineStatus:
        """Takes no lock, so it works while a step is stalled. Its figures may come from different steps."""
        core, advanced_at = self._core, self._advanced_at
        free, cached = core.pool.num_free, core.pool.num_cached
        has_work = bool(core.jobs.open) or not self._inbox.empty()
        used = max(core.pool.num_blocks - free - cached, 0)
        lost_rank = core.decoder.failure if isinstance(core.decoder, GroupDecoder) else None
        running = list(core.slots.running.copy())
        holding = [*running, *core.slots.paused.copy()]
        # Sequences share blocks, so this counts too few as flex work's, rather than too many.
        others_blocks = sum(len(sequence.table.blocks) for sequence in holding if not sequence.flex)
        return EngineStatus(
            num_slots=core.config.num_slots,
            slots=tuple(sequence.status() for sequence in running),
            waiting=self._waiting_counter.by_tenant(),
            free_blocks=free,
            cached_blocks=cached,
            used_blocks=used,
            flex_slots=sum(sequence.flex for sequence in running),
            flex_blocks=max(used - others_blocks, 0) if any(each.flex for each in holding) else 0,
            step_age_s=0.0 if advanced_at is None or not has_work else time.monotonic() - advanced_at,
            work=core.queues.work(),
            preemptions=core.slots.preemptions,
            sampler_faults=core.guard.faults,
            busy_s=core.busy_s,
            hit_blocks={
                "pool": core.slots.pool_hit_blocks,
                **(core.offloading.hit_blocks if core.offloading else {}),
            },
            cold_reads=core.slots.cold_reads,
            cold_tokens=core.slots.cold_tokens,
            failure=lost_rank or self._failure,
            ranks=core.config.ranks,
            short_of_blocks=core.slots.short_of_blocks is not None,
        )

    def close(self) -> None:
        """Cancel all requests and end the threads. It waits CLOSE_TIMEOUT_S at most for a stalled step."""
        self._stop("the engine is closed")
        self._inbox.put(None)
        self._thread.join(CLOSE_TIMEOUT_S)

    def _stop(self, reason: str) -> None:
        with self._inbox_lock:
            self._stopped = self._stopped or reason

    def _run(self) -> None:
        try:
            while self._stopped is None:
                self._advanced_at = time.monotonic()
                self._read_inbox()
                if not self._core.step():
                    self._sleep()
            self._read_inbox()
            for job in list(self._core.jobs.open):
                self._core.jobs.end_job(job, Ending("cancelled"))
            self._advanced_at = None
        except BaseException as error:
            logger.exception("The engine has failed")
            self._fail(f"the engine has failed: {type(error).__name__}: {error}")
        finally:
            self._core.close()

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._handle(self._inbox.get())

    def _sleep(self) -> None:
        self._advanced_at = None
        deadline = self._core.jobs.next_deadline
        timeout = None if deadline is None else min(max(deadline - time.time(), 0), LONGEST_SLEEP_S)
        with contextlib.suppress(queue.Empty):
            self._handle(self._inbox.get(timeout=timeout))

    def _handle(self, message: Message) -> None:
        if isinstance(message, Job):
            self._core.jobs.add(message)
        elif message is not None:
            message()

    def _fail(self, failure: str) -> None:
        """End every open request. The pool and the queues may be inconsistent, so they are left alone."""
        self._failure = failure
        self._stop(failure)
        unread = [self._inbox.get() for _ in range(self._inbox.qsize())]
        for job in [*self._core.jobs.open, *(message for message in unread if isinstance(message, Job))]:
            with contextlib.suppress(Exception):
                job.abandon(Ending("error", "the engine has failed", replica_failed=True))
