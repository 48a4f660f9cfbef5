"""Lets the router tell a caller where its call was sent, so that the caller can watch that replica."""

from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Protocol

from serve_app.cluster.placement import Candidate


class Router(Protocol):
    """What a caller may ask of the router. `PrefixRouter` is one."""

    def answering(self) -> list[Candidate]:
        """The replicas that take calls, with their load."""

    def distrust(self, replica: str) -> None:
        """Send the replica no more calls until it answers a probe."""


@dataclass(eq=False, slots=True)
class Dispatch:
    """The state of one call. It can wait more than once, since Ray reroutes calls from a dead replica."""

    router: Router | None = None
    replica: str | None = None  # None while the call waits for one
    accepted: bool = False  # the replica has taken the call up

    def context(self) -> Context:
        """The context to make the call in. Ray's routing task inherits it, and so finds this object."""
        context = Context()
        context.run(_current.set, self)
        return context


_current: ContextVar[Dispatch] = ContextVar("dispatch")


def current_dispatch() -> Dispatch:
    """The state of the call that is being routed, or a throwaway if its caller tracks none."""
    return _current.get(None) or Dispatch()
