"""Share an ingress's processor time between tenants, by what they have used and by their weights."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

KEYLESS = ""  # the tenant of all requests without a valid key
REQUEST_S = 0.002  # about what a small request costs the event loop, with its connection and its log line
MAX_PAUSE_S = 1.0  # of `pace`, so that a flood without keys cannot make health probes time out

_BURST_S = 1.0  # a tenant may use this many seconds' worth of its share at once
_LINGER_S = 5.0  # how long a tenant counts as active after its last request
_LEAST_PART = 1 / 16  # of the whole share, however many tenants are busy and whatever they weigh
_MAX_DEBT_S = 30.0


class HostTime:
    """While another tenant is active, busy tenants together get `cores` of processor time.

    A tenant that is alone is never slowed. Otherwise each use moves its next turn further off, as in the
    generic cell rate algorithm. Any thread may call `charge` and `wait_s`.
    """

    def __init__(self, cores: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._cores, self._clock = cores, clock
        self._lock = threading.Lock()
        self._open: Counter[str] = Counter()
        self._last_ended: list[tuple[str, float]] = []  # the last two tenants to end a request, and when
        self._turns: dict[str, tuple[float, float]] = {}  # each busy tenant's next turn, and its weight

    @contextlib.contextmanager
    def active(self, tenant: str) -> Iterator[None]:
        """Around each request that has a key."""
        with self._lock:
            self._open[tenant] += 1
        try:
            yield
        finally:
            with self._lock:
                self._open[tenant] -= 1
                if not self._open[tenant]:
                    del self._open[tenant]
                others = [entry for entry in self._last_ended if entry[0] != tenant]
                self._last_ended = [*others[-1:], (tenant, self._clock())]

    def charge(self, tenant: str, weight: float, used_s: float) -> None:
        with self._lock:
            now = self._clock()
            if self._is_alone(tenant, now):
                return
            rested = now - _BURST_S
            self._turns = {name: entry for name, entry in self._turns.items() if entry[0] > rested}
            turn, _ = self._turns.pop(tenant, (rested, weight))
            part = weight / (weight + sum(other for _, other in self._turns.values()))
            turn += used_s / (self._cores * max(part, _LEAST_PART))
            self._turns[tenant] = (min(turn, now + _MAX_DEBT_S), weight)

    def wait_s(self, tenant: str) -> float:
        """How long until the tenant's next turn."""
        with self._lock:
            now = self._clock()
            if tenant not in self._turns or self._is_alone(tenant, now):
                return 0.0
            return max(0.0, self._turns[tenant][0] - now)

    async def pace(self, tenant: str, weight: float, cost_s: float) -> None:
        """Pay ahead for work on the event loop. Those who wait are then due one by one, and not together."""
        wait_s = self.wait_s(tenant)
        self.charge(tenant, weight, cost_s)
        await _pause(wait_s)

    async def wait_for_turn(self, tenant: str) -> None:
        """For work that costs the tenant nothing, but should not go ahead while it is over its share."""
        await _pause(self.wait_s(tenant))

    def _is_alone(self, tenant: str, now: float) -> bool:
        return len(self._open) == (tenant in self._open) and not any(
            name != tenant and now - ended < _LINGER_S for name, ended in self._last_ended
        )


async def _pause(wait_s: float) -> None:
    if wait_s:
        await asyncio.sleep(min(wait_s, MAX_PAUSE_S))
