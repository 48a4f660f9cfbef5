"""Shared by the tests of accounting, tenants and replicas: a stepped engine and a flaky ledger."""

import asyncio
import functools
import json
import time
from collections import Counter
from dataclasses import dataclass, replace

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from model_runtime.context import ContextPolicy
from model_runtime.errors import InvalidRequest
from model_runtime.request import Delta, Finish, GenerationRequest, Share
from model_runtime.settings import Settings
from model_runtime.status import EngineStatus, SlotStatus, TenantWork
from serve_app.accounting.ledger import Ledger
from serve_app.tenants.keys import hash_key


def asynchronous(test):
    """Run on uvloop, as Ray Serve does."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        uvloop.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


async def until(condition):
    """Poll a plain or async condition, and give its value."""
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        await asyncio.sleep(0.005)


async def pass_turns(count):
    """Let the event loop run the other tasks this many times."""
    for _ in range(count):
        await asyncio.sleep(0)


def tenants_text(**tenants):
    """A tenants file in which each tenant's key is `key-NAME`."""
    entries = {name: {"keys": [hash_key(f"key-{name}")], **entry} for name, entry in tenants.items()}
    return json.dumps({"tenants": entries}, indent=1)


def bearer(tenant):
    return {"authorization": f"Bearer key-{tenant}"}


def total(text, name, **labels):
    """The sum of a metric's matching series, by Prometheus' own parser; None if there is none."""
    text = text.decode() if isinstance(text, bytes) else text
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"slotwise_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def make_request(request_id="r", *, share=None, prompt=10, max_tokens=5, n=1, **fields):
    return GenerationRequest(
        request_id=request_id,
        prompt=tuple(range(3, 3 + prompt)),
        settings=fields.pop("settings", Settings(n=n, ignore_eos=True)),
        context=fields.pop("context", ContextPolicy(64, 4, 8)),
        seed=1,
        max_tokens=max_tokens,
        deadline=fields.pop("deadline", time.time() + 600),
        share=share or Share("acme"),
        **fields,
    )


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


class FlakyLedger:
    """`state` is up, refusing, hanging, or mute (it acts on a call, and the answer is lost)."""

    def __init__(self, **options):
        self.ledger = Ledger(**options)
        self.state = "up"
        self.calls = Counter()

    def __getattr__(self, method):
        async def call(*args):
            self.calls[method] += 1
            while self.state == "hanging":
                await asyncio.sleep(0.01)
            if self.state == "refusing":
                raise ConnectionError
            result = await getattr(self.ledger, method)(*args)
            if self.state == "mute":
                raise ConnectionError
            return result

        return call


@dataclass
class _Choice:
    request: GenerationRequest
    index: int
    sink: object
    tokens: int


class SteppedEngine:
    """Gives each open choice one token for each call of `step`."""

    window = 64

    def __init__(self):
        self.open = []
        self.work = {}
        self.refusal = None

    def check(self, request):
        if isinstance(self.refusal, InvalidRequest):
            raise self.refusal

    def submit(self, request, sink):
        if self.refusal:
            raise self.refusal
        starts = {each.choice: len(each.tokens) for each in request.resume}
        for index, tokens in (starts or dict.fromkeys(range(request.settings.n), 0)).items():
            self.open.append(_Choice(request, index, sink, tokens))

    def step(self, times=1):
        for _ in range(times):
            for choice in list(self.open):
                tenant = choice.request.share.tenant
                work = self.work.get(tenant, TenantWork())
                prompt = len(choice.request.prompt) if choice.tokens == choice.index == 0 else 0
                self.work[tenant] = TenantWork(work.prompt_tokens + prompt, 0, work.output_tokens + 1)
                choice.tokens += 1
                choice.sink(Delta(choice.index, f"{choice.tokens} ", (choice.tokens,)))
                if choice.tokens == choice.request.max_tokens:
                    self.end(choice, "max_tokens")

    def end(self, choice, reason, **fields):
        self.open.remove(choice)
        finish = Finish(reason=reason, prompt_tokens=len(choice.request.prompt), output_tokens=choice.tokens)
        choice.sink(Delta(choice.index, finish=replace(finish, **fields)))

    def cancel(self, request_id):
        for choice in [each for each in self.open if each.request.request_id == request_id]:
            self.end(choice, "cancelled")

    def close(self):
        for choice in list(self.open):
            self.end(choice, "error", replica_failed=True)

    def status(self):
        slots = tuple(
            SlotStatus(
                each.request.request_id, each.request.share.tenant, "decode", 64, 10, each.tokens, 0, 0, 0, 0
            )
            for each in self.open
        )
        return EngineStatus(
            num_slots=max(8, len(slots)),
            slots=slots,
            waiting={},
            free_blocks=100 - len(slots),
            cached_blocks=0,
            used_blocks=len(slots),
            step_age_s=0.0,
            work=dict(self.work),
            preemptions=0,
            sampler_faults=0,
        )
