"""Hold prompts back so that a tenant's token bucket is never overdrawn by more than one of them.

Tokens are charged after the work. So a prompt that starts reserves the most that it can cost, and the next
one starts only if a token would be left even then. Reservations are known only to this ingress.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING_PER_TENANT
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker, LedgerDown
from serve_app.accounting.waiting import wait_at_most
from serve_app.tenants.access import RequestDenied
from serve_app.tenants.caller import Caller

_FRESH_S = 1.0  # how long the ledger's level of a bucket is trusted, if it shows room


@dataclass(slots=True)
class _Account:
    """A copy of one token bucket, and the reservations against it."""

    spent: float = 0.0
    drained_at: float = 0.0
    read_at: float = -math.inf
    settled: int = 0  # all that has been charged through this gate
    reserved: Counter[bool] = field(default_factory=Counter)  # by whether the work is flex

    def left(self, limit: int, now: float) -> float:
        self.spent = max(0.0, self.spent - (now - self.drained_at) * limit / 60)
        self.drained_at = now
        return limit - self.spent

    def held(self, flex: bool) -> int:
        """Flex work can be queued for long, so it holds back only other flex work."""
        return self.reserved.total() if flex else self.reserved[False]


@dataclass(frozen=True, slots=True)
class Reservation:
    count: int  # of the prompts that may start
    settle: Callable[[int], None]  # call it once when they have ended, with the tokens that they cost


class TokenGate:
    def __init__(self, breaker: LedgerCircuitBreaker, clock: Callable[[], float] = time.monotonic) -> None:
        self._breaker, self._clock = breaker, clock
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._queues: defaultdict[tuple[object, ...], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._settled: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)  # by tenant
        self._waiting: Counter[str] = Counter()

    async def refuse_if_late(self, caller: Caller, costs: Sequence[int], timeout_s: float) -> None:
        """Raises RequestDenied if the buckets cannot let the last of these prompts start in time."""
        limits, needed = token_limits(caller), sum(costs[:-1]) + 1
        if all(needed <= limit * timeout_s / 60 for limit in limits.values()):
            return
        await self._read_ledger(limits)
        for name, limit in limits.items():
            wait_s = (needed - self._accounts[name].left(limit, self._clock())) * 60 / limit
            if wait_s > timeout_s:
                message = (
                    f"These {len(costs)} prompts may take {sum(costs)} tokens, which at {limit} tokens a "
                    f"minute cannot end within {timeout_s:g} s. Send fewer at once, or ask for less output."
                )
                fits_later = needed <= limit * (1 + timeout_s / 60)
                raise _denied(caller, message, wait_s - timeout_s if fits_later else None)

    async def reserve(self, caller: Caller, costs: Sequence[int], *, begun: bool, flex: bool) -> Reservation:
        """Wait until the first of these prompts may start, and reserve for as many as may.

        Unless its request has `begun`, an empty bucket raises RequestDenied, as it does on arrival.
        """
        limits, tenant = token_limits(caller), caller.tenant
        if not begun and self._waiting[tenant] >= MAX_WAITING_PER_TENANT:
            raise Overloaded("tenant")
        self._waiting[tenant] += 1
        try:
            async with self._queues[flex, *limits]:
                await self._wait_for_room(caller, limits, begun, flex)
                return self._take(tenant, limits, costs, flex)
        finally:
            self._waiting[tenant] -= 1

    async def _wait_for_room(self, caller: Caller, limits: dict[str, int], begun: bool, flex: bool) -> None:
        accounts = {name: self._accounts[name] for name in limits}
        is_fresh = all(self._clock() - account.read_at < _FRESH_S for account in accounts.values())
        if is_fresh and self._room(limits, flex) >= 1:
            return
        while True:
            settled = self._settled[caller.tenant]
            await self._read_ledger(limits)
            wait_s = 0.0
            for name, limit in limits.items():
                lacking = 1 - accounts[name].left(limit, self._clock())
                if lacking > 0 and not begun:
                    retry_s = math.ceil(lacking * 60 / limit)
                    message = f"The limit of {limit} tokens a minute is used up. Try again in {retry_s} s."
                    raise _denied(caller, message, retry_s)
                wait_s = max(wait_s, (lacking + accounts[name].held(flex)) * 60 / limit)
            if not wait_s:
                return
            await wait_at_most(settled, min(max(wait_s, 0.01), _FRESH_S))

    def _room(self, limits: dict[str, int], flex: bool) -> float:
        now, accounts = self._clock(), self._accounts
        return min(
            accounts[name].left(limit, now) - accounts[name].held(flex) for name, limit in limits.items()
        )

    def _take(self, tenant: str, limits: dict[str, int], costs: Sequence[int], flex: bool) -> Reservation:
        room, count, reserved = self._room(limits, flex), 1, costs[0]
        while count < len(costs) and room - reserved >= 1:
            count, reserved = count + 1, reserved + costs[count]
        for name in limits:
            self._accounts[name].reserved[flex] += reserved

        def settle(tokens: int) -> None:
            for name, limit in limits.items():
                account = self._accounts[name]
                account.left(limit, self._clock())
                account.reserved[flex] -= reserved
                account.spent += tokens
                account.settled += tokens
            if event := self._settled.pop(tenant, None):
                event.set()

        return Reservation(count, settle)

    async def _read_ledger(self, limits: dict[str, int]) -> None:
        """While the ledger is down, the copies stand."""
        accounts = [self._accounts[name] for name in limits]
        before = [account.settled for account in accounts]
        with contextlib.suppress(LedgerDown):
            levels = await self._breaker.call_if_up(lambda ledger: ledger.spent_tokens(list(limits)))
            for account, spent, settled in zip(accounts, levels, before, strict=True):
                account.spent = spent + account.settled - settled  # the answer may lack the newest charges
                account.drained_at = account.read_at = self._clock()


def token_limits(caller: Caller) -> dict[str, int]:
    """The caller's `tokens_per_minute`, by account. Without any, it has no need of the gate."""
    return {name: quota.tokens_per_minute for name, quota in caller.quotas.items() if quota.tokens_per_minute}


def _denied(caller: Caller, message: str, retry_s: float | None) -> RequestDenied:
    headers = {"Retry-After": str(math.ceil(retry_s or 60))}
    if retry_s is None:
        headers["x-should-retry"] = "false"  # OpenAI's clients heed this
    return RequestDenied(429, message, "tokens", "rate_limit_exceeded", "token_quota", headers, caller.tenant)
