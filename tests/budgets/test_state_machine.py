"""Requests, crashes, lost answers and late records in any order, on the real tables of both databases."""

import itertools
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from serve_app.accounting.budgets import Budget, KeyShare
from serve_app.accounting.meter import Meter
from serve_app.accounting.store import holds
from serve_app.accounting.store.usage_writes import store_records
from serve_app.accounting.usage import Usage
from serve_app.config.price import Price

PRICE = Price(prompt=Decimal("0.7"), cached=Decimal("0.1"), output=Decimal("2.3"))
NOON = datetime(2031, 5, 14, 12, tzinfo=UTC).timestamp()
_numbers = itertools.count()
picks = st.integers(0, 1000)


@dataclass(eq=False)
class Request:
    id: str
    share: KeyShare
    prompt: int
    most_output: int
    failovers: int = 0
    cached: int | None = None  # these two as the client has received them
    received: int = 0
    records: list = field(default_factory=list)

    def usage(self, cached, output, **fields):
        computed = self.prompt - cached if output else 0
        cached = cached if output else 0
        return Usage(
            time=datetime.fromtimestamp(NOON, UTC),
            request_id=self.id,
            tenant=self.share.tenant,
            key_name=None,
            key_id=self.share.key_id,
            model="m",
            replica=None,
            prompt_tokens=computed,
            cached_tokens=cached,
            output_tokens=output,
            cost=PRICE.cost(computed, cached, output),
            stop_reason="eos",
            **fields,
        )

    def taken(self, budget):
        """The larger of what the client got and what the best record says."""
        best = [max(self.records, key=lambda usage: usage.rank)] if self.records else []
        usages = [self.usage(self.cached or 0, self.received), *best]
        return max(
            each.cost if budget.is_money else each.prompt_tokens + each.output_tokens for each in usages
        )


@dataclass(eq=False)
class Try:
    request: Request
    meter: Meter
    failovers: int
    earlier: int
    running: bool = False

    @property
    def has_client(self):
        return self.failovers == self.request.failovers


class Budgets(RuleBasedStateMachine):
    def __init__(self, database, seen):
        super().__init__()
        self.database, self.seen, self.now = database, seen, NOON
        self.tenant = tenant = f"t{next(_numbers)}"
        day = Budget("tokens_per_day", Decimal(700), tenant)
        self.budgets = {
            f"{tenant}-free": (day,),
            f"{tenant}-tokens": (Budget("tokens_per_month", Decimal(250), tenant, f"{tenant}-tokens"), day),
            f"{tenant}-money": (Budget("spend_per_month", Decimal("0.0004"), tenant, f"{tenant}-money"), day),
        }
        self.requests, self.tries, self.spool, self.late_asks = [], [], [], []
        self.orphaned = False

    def commit(self, *asks):
        with self.database.transaction(write=True) as connection:
            return holds.reserve(connection, asks, self.now)

    def begin_try(self, request):
        meter = Meter(
            request.id,
            request.share,
            PRICE,
            self.now + 600,
            prompt_tokens=request.prompt,
            most_output=request.most_output - request.received,
            cached_tokens=request.cached,
            earlier_output=request.received,
            failovers=request.failovers,
        )
        self.tries.append(attempt := Try(request, meter, request.failovers, request.received))
        self.ask_for(attempt)

    def ask_for(self, attempt):
        meter = attempt.meter
        (grant,) = self.commit(meter.ask(self.now))
        if meter.accept(grant):
            attempt.running = True
        elif not attempt.running:
            self.seen.add(step := meter.after_refusal(grant, patient=False))
            if step == "ask again":
                self.ask_for(attempt)

    def write(self, request, usage):
        request.records.append(usage)
        self.spool.append(usage)

    def end(self, attempt):
        meter, request = attempt.meter, attempt.request
        self.tries.remove(attempt)
        self.deliver(attempt)
        usage = request.usage(
            meter.cached_tokens or 0, attempt.earlier + meter.drawn, failovers=attempt.failovers
        )
        self.write(request, usage)
        if meter.scarce:
            self.commit(meter.last_ask(usage))

    def deliver(self, attempt):
        if attempt.has_client and attempt.meter.drawn:
            attempt.request.cached = attempt.meter.cached_tokens
            attempt.request.received = attempt.earlier + attempt.meter.drawn

    def pick(self, number):
        return self.tries[number % len(self.tries)]

    @rule(key=st.integers(0, 2), prompt=st.sampled_from([1, 30, 200]), most=st.sampled_from([1, 40, 5000]))
    def arrive(self, key, prompt, most):
        key_id = list(self.budgets)[key]
        share = KeyShare(self.tenant, key_id=key_id, budgets=self.budgets[key_id])
        self.requests.append(request := Request(f"r{next(_numbers)}", share, prompt, most))
        self.begin_try(request)

    @precondition(lambda self: self.tries)
    @rule(
        number=picks, hit=st.sampled_from([0, 0.5, 1]), rounds=st.sampled_from([1, 2, 12]), sent=st.booleans()
    )
    def draw(self, number, hit, rounds, sent):
        attempt = self.pick(number)
        meter, prompt = attempt.meter, attempt.request.prompt
        for _ in range(rounds):
            if attempt.running and meter.allowed > meter.drawn:
                if meter.cached_tokens is None:
                    meter.cached_tokens = max(int(hit * (prompt - 1)), prompt - meter.prompt_allowance)
                meter.drawn = meter.allowed
            self.ask_for(attempt)
        if sent:
            self.deliver(attempt)

    @precondition(lambda self: self.tries)
    @rule(number=picks)
    def ask_times_out(self, number):
        if (attempt := self.pick(number)).running:
            self.late_asks.append(attempt.meter.ask(self.now))

    @precondition(lambda self: self.late_asks)
    @rule()
    def late_asks_are_committed(self):
        self.commit(*self.late_asks)
        self.late_asks.clear()

    @precondition(lambda self: self.tries)
    @rule(number=picks)
    def finish(self, number):
        self.end(self.pick(number))

    @precondition(lambda self: self.tries)
    @rule(
        number=picks,
        replica=st.sampled_from(["killed", "killed with its disk", "frozen"]),
        ingress=st.sampled_from(["resumes", "resumes", "gives up", "killed"]),
    )
    def lose_replica(self, number, replica, ingress):
        attempt = self.pick(number)
        request = attempt.request
        if not attempt.has_client:
            return
        so_far = request.usage(request.cached or 0, request.received, failovers=request.failovers)
        if replica != "frozen":
            self.tries.remove(attempt)
        if replica == "killed":  # its note lags behind what it had sent
            self.write(request, replace(so_far, output_tokens=so_far.output_tokens // 2, complete=False))
        request.failovers += 1
        if ingress == "resumes":
            self.begin_try(request)
        elif ingress == "gives up":
            self.write(request, replace(so_far, failovers=request.failovers))
        self.orphaned |= ingress == "killed" and replica != "frozen"

    @precondition(lambda self: self.spool)
    @rule(number=picks, again=st.booleans())
    def store(self, number, again):
        usage = self.spool[number % len(self.spool)]
        with self.database.transaction(write=True) as connection:
            store_records(connection, [usage])
        if not again:
            self.spool.remove(usage)

    @rule()
    def time_passes(self):
        self.now += 700

    def taken(self, budget):
        return sum(request.taken(budget) for request in self.requests if budget in request.share.budgets)

    @invariant()
    def no_budget_is_overdrawn(self):
        for budget in {budget for budgets in self.budgets.values() for budget in budgets}:
            assert self.taken(budget) <= budget.limit

    def teardown(self):
        """Once all has ended, what is left can be used, but for less than one more request."""
        while self.tries:
            self.finish(0)
        while self.spool:
            self.store(0, again=False)
        self.arrive(0, 1, 5000)
        meter = self.tries[0].meter
        while meter.allowed > meter.drawn:
            self.draw(0, 0, 1, sent=True)
        self.finish(0)
        self.no_budget_is_overdrawn()
        if not self.orphaned:
            self.seen.add("used up")
            (day,) = self.budgets[f"{self.tenant}-free"]
            assert self.taken(day) >= day.limit - 1


def test_no_order_of_events_overdraws_a_budget_or_wastes_it(database):
    seen = set()
    options = settings(max_examples=12, stateful_step_count=40)
    run_state_machine_as_test(lambda: Budgets(database, seen), settings=options)
    assert "used up" in seen


def test_a_refused_request_waits_for_a_hold_then_tries_the_cache_then_gives_up(database):
    machine = Budgets(database, seen := set())
    machine.arrive(1, 200, 1)  # of the key's 250 tokens
    machine.arrive(1, 200, 1)
    assert seen == {"wait"}
    machine.draw(0, hit=0, rounds=1, sent=True)
    for step in ("ask again", "give up"):
        while machine.tries:
            machine.finish(0)
        while machine.spool:
            machine.store(0, again=False)
        seen.clear()
        machine.arrive(1, 200, 5000)
        assert seen == {step}
        machine.draw(0, hit=0, rounds=12, sent=True)
        machine.no_budget_is_overdrawn()
