"""Starts and ends requests inside the engine, from their arrival to each choice's last delta."""

import heapq
import itertools
import logging

from model_runtime.engine.adapters import AdapterStore
from model_runtime.engine.allowance import limit_prompt_charge
from model_runtime.engine.fairness import Queues
from model_runtime.engine.kv.cache import KvCache
from model_runtime.engine.kv.keys import cache_root
from model_runtime.engine.output import Output
from model_runtime.engine.pictures import SequencePictures
from model_runtime.engine.sequence import Ending, Job, Sequence, sampler_failure
from model_runtime.engine.slots import Slots
from model_runtime.request import Delta
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.layers.spec import PictureSpec

logger = logging.getLogger(__name__)


class Jobs:
    """The open jobs. Every choice ends here, so that its slot, blocks and adapter are freed exactly once."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        cache: KvCache,
        queues: Queues,
        slots: Slots,
        adapters: AdapterStore,
        pictures: PictureSpec | None = None,
    ) -> None:
        self._vocabulary, self._cache, self._queues, self._slots = vocabulary, cache, queues, slots
        self._adapters, self._pictures = adapters, pictures
        self.open: dict[Job, int] = {}  # each job's serial number
        self._by_serial: dict[int, Job] = {}
        self._by_id: dict[str, list[Job]] = {}
        self._deadlines: list[tuple[float, int]] = []  # a heap of (Unix time, serial); some have ended
        self._serials = itertools.count()

    @property
    def next_deadline(self) -> float | None:
        return self._deadlines[0][0] if self.open else None

    def add(self, job: Job) -> None:
        serial = self.open[job] = next(self._serials)
        self._by_serial[serial] = job
        self._by_id.setdefault(job.request.request_id, []).append(job)
        if len(self._deadlines) > 2 * len(self.open) + 64:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self._by_serial)
        heapq.heappush(self._deadlines, (job.request.deadline, serial))
        if self._adapters.acquire(job):
            self._begin(job)

    def cancel(self, request_id: str) -> None:
        for job in list(self._by_id.get(request_id, ())):
            self.end_job(job, Ending("cancelled"))

    def allow(self, request_id: str, more_tokens: int, *, close: bool) -> None:
        for job in list(self._by_id.get(request_id, ())):
            if job.tokens_left is not None:
                job.tokens_left += more_tokens
                job.allowance_closed = close
                self.end_if_spent(job)

    def end_if_spent(self, job: Job) -> None:
        if job.allowance_closed and not job.tokens_left:
            self.end_job(job, Ending("budget"))

    def expire(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            if job := self._by_serial.get(heapq.heappop(self._deadlines)[1]):
                self.end_job(job, Ending("timeout"))

    def load_adapters(self) -> None:
        for job, error in self._adapters.advance():
            if error is None:
                self._begin(job)
            else:
                self.end_job(job, Ending("error", error))

    def admitted(self, sequence: Sequence) -> None:
        if not sequence.is_first:
            self.start_next_choice(sequence.job, after=sequence)

    def start_next_choice(self, job: Job, after: Sequence | None) -> None:
        """Queue the job's next choice, unless another has been started since `after`."""
        while job.unstarted and job.newest is after:
            request, resume = job.request, job.unstarted[0]
            queue = self._queues[request.flex]
            output = Output(request, self._vocabulary, resume)
            table = self._cache.table(request, output.tokens, job.cache_root)
            try:
                sequence = Sequence(job, queue.tenant(request.share), resume, output, table)
            except Exception as error:
                self.end_job(job, Ending("error", sampler_failure(error)))
                return
            if request.pictures and self._pictures:
                sequence.pictures = SequencePictures(request.pictures, self._pictures, request.context)
            job.unstarted.popleft()
            job.sequences[sequence] = None
            if output.ended:  # it was complete when its replica died
                self._end(sequence, Ending(output.ended))
            elif sequence.is_first and not limit_prompt_charge(sequence, self._slots.cached_position):
                self.end_job(job, Ending("budget"))
            else:
                job.newest = sequence
                queue.enqueue(sequence, front=after is not None)

    def end_sequence(self, sequence: Sequence, ending: Ending) -> None:
        self._end(sequence, ending)
        self.end_if_spent(sequence.job)
        self.start_next_choice(sequence.job, after=sequence)

    def end_job(self, job: Job, ending: Ending) -> None:
        while job.sequences:
            self._end(next(iter(job.sequences)), ending)
        while job.unstarted:
            delta = job.unstarted_delta(job.unstarted.popleft(), ending)
            self._close_if_done(job)
            self.send(job, delta)

    def send(self, job: Job, delta: Delta) -> None:
        try:
            job.sink(delta)
        except Exception:
            logger.exception("Request %s is cancelled, since its sink failed", job.request.request_id)
            job.sink = lambda delta: None
            self.end_job(job, Ending("cancelled"))

    def _begin(self, job: Job) -> None:
        job.cache_root = cache_root(job.request, self._adapters.digest(job.request.adapter))
        self.start_next_choice(job, after=None)

    def _end(self, sequence: Sequence, ending: Ending) -> None:
        job = sequence.job
        sequence.ended = True
        self._slots.release(sequence)
        del job.sequences[sequence]
        self._close_if_done(job)
        self.send(job, sequence.last_delta(ending))

    def _close_if_done(self, job: Job) -> None:
        job.update_waiting()
        if job.is_open:
            return
        job.newest = None  # breaks a reference cycle, so that its memory is freed at once
        del self._by_serial[self.open.pop(job)]
        same_id = self._by_id[job.request.request_id]
        same_id.remove(job)
        if not same_id:
            del self._by_id[job.request.request_id]
        self._adapters.release(job)
