"""Lets the router tell a caller when its call was sent, so that the caller can time a silent replica."""

import time
from collections.abc import Callable
from contextvars import Context, ContextVar


class Dispatch:
    """The state of one call. It can wait more than once, since Ray reroutes calls from a dead replica."""

    def __init__(self) -> None:
        self.sent_at: float | None = None  # on the monotonic clock; None while it waits for a replica
        self.mark_unavailable: Callable[[], None] = lambda: None

    def waiting(self) -> None:
        self.sent_at = None

    def sent(self, mark_unavailable: Callable[[], None]) -> None:
        self.sent_at, self.mark_unavailable = time.monotonic(), mark_unavailable

    @property
    def age_s(self) -> float:
        return 0.0 if self.sent_at is None else time.monotonic() - self.sent_at

    def context(self) -> Context:
        """The context to make the call in. Ray's routing task inherits it, and so finds this object."""
        context = Context()
        context.run(_current.set, self)
        return context


_current: ContextVar[Dispatch] = ContextVar("dispatch")


def current_dispatch() -> Dispatch:
    """The state of the call that is being routed, or a throwaway if its caller tracks none."""
    return _current.get(None) or Dispatch()
