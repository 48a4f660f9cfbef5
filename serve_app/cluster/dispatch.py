"""Whether Ray has sent a call to a replica yet: what the router knows, and the caller needs.

A response tells only when a replica has accepted the call, which a frozen or vanished one never does.
"""

import time
from collections.abc import Callable
from contextvars import Context, ContextVar


class Dispatch:
    """One call's. Ray may take a call back from a replica that it finds dead, and send it again."""

    def __init__(self) -> None:
        self.sent_at: float | None = None  # on the monotonic clock; None while it waits for a replica
        self.distrust_replica: Callable[[], None] = lambda: None

    def waiting(self) -> None:
        self.sent_at = None

    def sent(self, distrust_replica: Callable[[], None]) -> None:
        self.sent_at, self.distrust_replica = time.monotonic(), distrust_replica

    @property
    def age_s(self) -> float:
        return 0.0 if self.sent_at is None else time.monotonic() - self.sent_at

    def context(self) -> Context:
        """To make the call in. The task in which Ray routes it inherits the context."""
        context = Context()
        context.run(_current.set, self)
        return context


_current: ContextVar[Dispatch] = ContextVar("dispatch")


def current_dispatch() -> Dispatch:
    """That of the call which is being routed, or a spare one if nobody follows the call."""
    return _current.get(None) or Dispatch()
