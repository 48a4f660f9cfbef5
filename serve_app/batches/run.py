"""Run one batch under a lease: read its lines, have them answered, and record each result once."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

from model_runtime.errors import InvalidRequest
from serve_app.accounting.store.turns import TenantTurns
from serve_app.accounting.waiting import wait_at_most
from serve_app.batches import results
from serve_app.batches.files import FileStore, storage_bytes
from serve_app.batches.lines import Line, LineSplitter
from serve_app.batches.outages import patiently
from serve_app.batches.pace import Pace
from serve_app.batches.requests import LineRequest, read_request
from serve_app.batches.results import Result, Stop
from serve_app.batches.rows import now
from serve_app.batches.store import Batch, BatchStore
from serve_app.http.endpoint import Endpoint
from serve_app.http.internal import Response, call
from serve_app.tenants.access import RequestDenied
from serve_app.tenants.caller import Caller

T = TypeVar("T")

RECORD_S = 0.25  # results that arrive within this time share a transaction
RENEW_S = 1.0  # the longest time between looks at the database, which also tell of a cancellation

_MAX_BYTES_IN_FLIGHT = 4 * 2**20  # of lines that run and results not yet stored; one line may pass it alone
_MAX_RESULTS_PER_WRITE = 500
_MAX_RETRY_S = 30.0
_GRACE_S = 60  # a line's deadline is past the batch's, so that it fails as expired and is not cut short
_CANCELLED = Stop("cancelled", "batch_cancelled", "The batch was cancelled before this request was answered.")
_EXPIRED = Stop("expired", "batch_expired", "The batch expired before this request was answered.")
_FULL = Stop("failed", "storage_full", "Your files have reached their storage limit.", interrupts=False)


class BatchRun:
    """`window` tells how many lines may run at once, which changes with the replicas and other batches."""

    def __init__(
        self, batch: Batch, turns: TenantTurns, endpoint: Endpoint, window: Callable[[float], int]
    ) -> None:
        self._batch, self._endpoint, self._app, self._window = batch, endpoint, endpoint.app, window
        self._store, self._files = BatchStore(turns), FileStore(turns)
        self._caller: Caller | None = None
        self._stop: Stop | None = None
        self._pace = Pace()
        self._answering: set[asyncio.Task[Response | None]] = set()
        self._results: list[Result] = []  # not yet stored
        self._num_running = self._bytes_in_flight = 0
        self._all_answered = asyncio.Event()
        self._was_cut_short = False
        self._progress = asyncio.Event()  # set whenever the next line may have become able to start

    @property
    def weight(self) -> float:
        return self._caller.limits.weight if self._caller else 0.0

    async def run(self) -> None:
        """Returns when the batch has ended. Raises LeaseLost, perhaps in an ExceptionGroup."""
        self._check(self._batch)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._record_results())
            await self._answer_lines()
            self._all_answered.set()
        await patiently(partial(self._store.end, self._batch, self._stop if self._was_cut_short else None))

    async def _answer_lines(self) -> None:
        answered = await patiently(partial(self._store.answered_lines, self._batch))
        line_of_id: dict[str, int] = {}
        async with asyncio.TaskGroup() as tasks:
            # Answered lines are read too, since a later line may repeat their id.
            async for line in self._lines():
                request = await self._in_thread(partial(read_request, line.text, self._batch.endpoint))
                custom_id, error = request.custom_id, request.error
                if custom_id and (first := line_of_id.setdefault(custom_id, line.number)) != line.number:
                    error = InvalidRequest(
                        f"Its `custom_id` is that of line {first}.", "custom_id", "duplicate_custom_id"
                    )
                if line.number in answered:
                    continue
                await self._until(lambda: self._bytes_in_flight < _MAX_BYTES_IN_FLIGHT)
                if error:
                    code = error.code or "invalid_request"
                    self._add(results.not_run(line.number, custom_id, code, error.message, error.param))
                else:
                    await self._wait_for_turn()
                    self._num_running += 1
                    self._bytes_in_flight += len(request.body)
                    tasks.create_task(self._run_line(line.number, request))

    async def _lines(self) -> AsyncIterator[Line]:
        splitter = LineSplitter()
        async for part in self._files.content(self._batch.tenant, self._batch.input_file_id, patient=True):
            for line in await self._in_thread(partial(splitter.feed, part)):
                yield line
        for line in splitter.finish():
            yield line

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await self._app.workers.run(self._batch.tenant, work)

    async def _wait_for_turn(self) -> None:
        await self._until(lambda: bool(self._stop or self._caller))
        await self._until(lambda: bool(self._stop) or self._num_running < self._window(self.weight))
        while self._caller and not self._stop:
            wait_s = self._pace.wait_s(self._caller.quotas.values(), time.monotonic(), self._num_running)
            if wait_s <= 0:
                break
            await asyncio.sleep(min(wait_s, RECORD_S))
        self._pace.start(time.monotonic())

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._progress.clear()
            await self._progress.wait()

    async def _run_line(self, line: int, request: LineRequest) -> None:
        answering = asyncio.create_task(self._answer(request))
        self._answering.add(answering)
        try:
            await asyncio.wait([answering])
        finally:
            self._answering.discard(answering)
            answering.cancel()
        if not answering.cancelled() and (response := answering.result()):
            result = results.answered(line, request.custom_id, response)
            self._pace.count(result.tokens.get("input_tokens", 0) + result.tokens.get("output_tokens", 0))
        else:
            assert self._stop is not None
            self._was_cut_short = True
            result = results.not_run(line, request.custom_id, self._stop.code, self._stop.message)
        self._num_running -= 1
        self._bytes_in_flight -= len(request.body)
        self._add(result)

    async def _answer(self, request: LineRequest) -> Response | None:
        """Try until the request is answered, or refused for a reason that waiting does not cure."""
        wait_s = 0.0
        while self._caller and not self._stop:
            response = await call(
                self._endpoint,
                self._caller,
                request.body,
                deadline=self._batch.expires_at + _GRACE_S,
                client_request_id=request.custom_id,
            )
            error = response.error
            if error.get("code") == "insufficient_quota":
                self._stop_with(Stop("failed", error["code"], error["message"], interrupts=False))
            elif response.status not in (429, 503):
                return response
            else:
                wait_s = min(max(float(response.headers[b"retry-after"]), 2 * wait_s), _MAX_RETRY_S)
                await asyncio.sleep(wait_s)
        return None

    def _add(self, result: Result) -> None:
        self._results.append(result)
        self._bytes_in_flight += len(result.text)
        self._progress.set()

    async def _record_results(self) -> None:
        renewed_at = time.monotonic()
        while self._results or not self._all_answered.is_set():
            full = (
                self._bytes_in_flight >= _MAX_BYTES_IN_FLIGHT or len(self._results) >= _MAX_RESULTS_PER_WRITE
            )
            if not (self._results and full):
                await wait_at_most(self._all_answered, RECORD_S)
            if self._results or time.monotonic() - renewed_at >= RENEW_S:
                await patiently(self._record)  # meanwhile the results wait, and hold back new lines
                renewed_at = time.monotonic()

    async def _record(self) -> None:
        some = self._results[:_MAX_RESULTS_PER_WRITE]
        limit = storage_bytes(self._app.config, self._caller)
        batch, full = await self._store.record(self._batch, some, limit)
        del self._results[: len(some)]
        self._bytes_in_flight -= sum(len(result.text) for result in some)
        if full:
            self._stop_with(_FULL)
        self._check(batch)

    def _check(self, batch: Batch) -> None:
        """Stop if the batch was cancelled or has expired, or if its key is no longer valid."""
        if batch.cancelling_at:
            self._stop_with(_CANCELLED)
        elif batch.expires_at <= now():
            self._stop_with(_EXPIRED)
        try:
            self._caller = self._app.access_control.caller_for(batch.key_id, batch.tenant)
        except RequestDenied as denial:
            if denial.status != 503:  # which says only that the keys cannot be read now
                self._stop_with(Stop("failed", denial.code, denial.message))
        self._progress.set()

    def _stop_with(self, stop: Stop) -> None:
        self._stop = self._stop or stop
        self._progress.set()
        if stop.interrupts:
            for answering in self._answering:
                answering.cancel()
