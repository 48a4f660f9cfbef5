"""Counts the requests that hold no slot, and refuses more than can be served."""

import threading
from collections import Counter

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT, GenerationRequest


class WaitingCounter:
    """Thread-safe, so that a request can be refused without waiting for the engine's thread.

    Flex requests are counted apart, so that they take no other request's place.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_tenant: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
        self._total: Counter[bool] = Counter()

    def enter(self, request: GenerationRequest, *, returning: bool = False) -> None:
        """A request that is `returning` has lost its slot, and is never refused."""
        tenant, by_tenant = request.share.tenant, self._by_tenant[request.flex]
        with self._lock:
            if not returning and by_tenant[tenant] >= MAX_WAITING_PER_TENANT:
                raise Overloaded("tenant")
            if not returning and self._total[request.flex] >= MAX_WAITING:
                raise Overloaded("replica")
            by_tenant[tenant] += 1
            self._total[request.flex] += 1

    def leave(self, request: GenerationRequest) -> None:
        tenant, by_tenant = request.share.tenant, self._by_tenant[request.flex]
        with self._lock:
            self._total[request.flex] -= 1
            by_tenant[tenant] -= 1
            if not by_tenant[tenant]:
                del by_tenant[tenant]

    def by_tenant(self, *, flex: bool = False) -> dict[str, int]:
        with self._lock:
            return dict(self._by_tenant[flex])
