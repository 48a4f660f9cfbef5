"""Counts the requests that hold no slot, and refuses more than can be served."""

import threading
from collections import Counter

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT


class WaitingCounter:
    """Thread-safe, so that a request can be refused without waiting for the engine's thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_tenant: Counter[str] = Counter()
        self._total = 0

    def enter(self, tenant: str, *, returning: bool = False) -> None:
        """A request that is `returning` has lost its slot, and is never refused."""
        with self._lock:
            if not returning and self._by_tenant[tenant] >= MAX_WAITING_PER_TENANT:
                raise Overloaded("tenant")
            if not returning and self._total >= MAX_WAITING:
                raise Overloaded("replica")
            self._by_tenant[tenant] += 1
            self._total += 1

    def leave(self, tenant: str) -> None:
        with self._lock:
            self._total -= 1
            self._by_tenant[tenant] -= 1
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]

    def by_tenant(self) -> dict[str, int]:
        with self._lock:
            return dict(self._by_tenant)
