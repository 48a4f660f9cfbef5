"""Carry tokens from the engine's thread to the event loop.

For a token, the engine's thread only appends to a queue. One timer on the loop flushes all streams together;
the loop is woken out of turn only for a first token, for a request's end, and when the timer had stopped.
"""

import asyncio
import time
from collections import deque
from itertools import chain

from model_runtime.request import Delta

# With this many streams, batches go out half as often, since each costs about a millisecond of CPU.
_MANY_STREAMS = 8
# Fewer streams than this share the batches that so many would get, so a lone one sees tokens as they come.
_FEW_STREAMS = 5


class Outbox:
    """The deltas of one request, on their way out. Only `put` may be called from another thread."""

    def __init__(self, flusher: "Flusher", choices: int, stream: bool) -> None:
        self.stream = stream
        self.unfinished = choices
        self.first_token_at: float | None = None  # on the monotonic clock
        self.deltas: deque[Delta] = deque()
        self.due = asyncio.Event()  # a batch should go out
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._flusher = flusher

    def put(self, delta: Delta) -> None:
        """Take a delta from the engine's thread."""
        first = self.first_token_at is None and bool(delta.tokens)
        if first:
            self.first_token_at = time.monotonic()
        self.deltas.append(delta)
        if delta.finish:
            self.unfinished -= 1
        if not self.unfinished or (self.stream and (first or self._flusher.stopped)):
            self._flusher.wake(self)

    def take(self) -> list[Delta]:
        return [self.deltas.popleft() for _ in range(len(self.deltas))]


class Flusher:
    """Tells each outbox when its batch is due."""

    def __init__(self, interval_s: float) -> None:
        self.stopped = True
        self._interval_s = interval_s
        self._loop = asyncio.get_running_loop()
        self._streams: set[Outbox] = set()
        self._urgent: deque[Outbox] = deque()
        self._waking = False

    def open(self, choices: int, *, stream: bool) -> Outbox:
        outbox = Outbox(self, choices, stream)
        if stream:
            self._streams.add(outbox)
        return outbox

    def close(self, outbox: Outbox) -> None:
        self._streams.discard(outbox)

    def wake(self, outbox: Outbox) -> None:
        """Wake the event loop from the engine's thread. The calls of one step share one wake-up."""
        self._urgent.append(outbox)
        if not self._waking and not self._loop.is_closed():
            self._waking = True
            self._loop.call_soon_threadsafe(self._on_wake)

    def _on_wake(self) -> None:
        self._waking = False
        while self._urgent:
            outbox = self._urgent.popleft()
            if outbox.unfinished:
                outbox.due.set()
            elif not outbox.ended.done():
                outbox.ended.set_result(None)
        if self.stopped and self._interval_s and self._streams:
            self.stopped = False
            self._start_timer()

    def _start_timer(self) -> None:
        count = len(self._streams)
        stretch = 2 if count >= _MANY_STREAMS else min(max(count, 1) / _FEW_STREAMS, 1)
        self._loop.call_later(stretch * self._interval_s, self._on_timer)

    def _on_timer(self) -> None:
        # Set first, so that a delta which the scan below misses wakes the loop itself.
        self.stopped = True
        for outbox in self._streams:
            if outbox.deltas:
                outbox.due.set()
                self.stopped = False
        if not self.stopped:
            self._start_timer()


def coalesce(deltas: list[Delta]) -> list[Delta]:
    """One delta for each choice, which is much cheaper to send on than one for each token."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.choice, []).append(delta)
    return [parts[0] if len(parts) == 1 else _join(parts) for parts in by_choice.values()]


def _join(parts: list[Delta]) -> Delta:
    return Delta(
        parts[0].choice,
        text="".join([part.text for part in parts]),
        tokens=tuple(chain.from_iterable([part.tokens for part in parts])),
        logprobs=tuple(chain.from_iterable([part.logprobs for part in parts])),
        prompt_logprobs=tuple(chain.from_iterable([part.prompt_logprobs for part in parts])),
        mirostat_mu=next(
            (part.mirostat_mu for part in reversed(parts) if part.mirostat_mu is not None), None
        ),
        finish=parts[-1].finish,
        cached_tokens=parts[-1].cached_tokens,
    )
