"""Speed under requests that arrive on their own schedule, with and without schemas and penalties."""

import itertools
import math
import random
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.gpu_check.checks import Row, met_if
from benchmarks.gpu_check.client import (
    PENALTIES,
    Answer,
    has_grammars,
    make_request,
    random_prompt,
    schema_settings,
    wait_for,
)
from benchmarks.gpu_check.costs import Costs
from benchmarks.gpu_check.timing import cublas_flops
from model_runtime.engine.engine import Engine
from slotwise_kernels.gpu.language import INTERPRETED

ALLOWED_LOSS = 0.15
_THROUGHPUT = "throughput"
_SUBMITTING_THREADS = 4  # `Engine.submit` compiles the schema, which must not delay the next arrival


@dataclass(frozen=True, slots=True)
class Workload:
    """The default rate keeps a Hopper GPU in Llama-3-8B's prompts for about half of the time."""

    requests: int = 120
    requests_per_s: float = 20.0
    prompt_tokens: tuple[int, int] = (100, 4000)  # log-uniform, the system prompt included
    output_tokens: tuple[int, int] = (64, 256)  # uniform
    system_prompt_tokens: tuple[int, ...] = (64, 256, 512, 1024)  # cut to half of a shorter prompt
    featured_every: int = 4  # one request in so many has a schema or penalties, in turn


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    prompt: list[int]
    output_tokens: int
    settings: dict[str, Any]


def arrivals(workload: Workload, vocab_size: int, featured: bool) -> list[Arrival]:
    """A Poisson process. `featured` changes the settings and nothing else."""
    chance = random.Random(0)
    systems = [
        random_prompt(count, vocab_size, chance.getrandbits(32)) for count in workload.system_prompt_tokens
    ]
    schema = schema_settings(workload.output_tokens[1]) if has_grammars() else PENALTIES
    features = itertools.cycle((schema, PENALTIES))
    planned, at_s = [], 0.0
    for index in range(workload.requests):
        length = round(math.exp(chance.uniform(*map(math.log, workload.prompt_tokens))))
        system = chance.choice(systems)[: length // 2]
        prompt = system + random_prompt(length - len(system), vocab_size, chance.getrandbits(32))
        settings = next(features) if featured and not index % workload.featured_every else {}
        planned.append(Arrival(at_s, prompt, chance.randint(*workload.output_tokens), settings))
        at_s += chance.expovariate(workload.requests_per_s)
    return planned


def compare(engine: Engine, costs: Costs, workload: Workload) -> Iterator[Row]:
    vocab_size = costs.spec.vocab_size
    if not INTERPRETED:  # the first schema starts the grammar library
        warm_up = replace(workload, requests=2, featured_every=1, output_tokens=(8, 8))
        _send(engine, arrivals(warm_up, vocab_size, featured=True))
    plain = _figures(_send(engine, arrivals(workload, vocab_size, featured=False)), costs)
    for row in plain:
        yield replace(row, name=f"plain, {row.name}")

    features = "schemas and penalties" if has_grammars() else "penalties alone (llguidance is not installed)"
    featured = _figures(_send(engine, arrivals(workload, vocab_size, featured=True)), costs)
    for row, baseline in zip(featured, plain, strict=True):
        assert row.value is not None and baseline.value is not None
        change = row.value / baseline.value - 1
        yield replace(
            row,
            name=f"{features}, {row.name}",
            status=met_if((-change if row.name == _THROUGHPUT else change) <= ALLOWED_LOSS),
            target=f"within {ALLOWED_LOSS:.0%} of plain",
            note="; ".join(filter(None, (f"{change:+.1%} against plain", row.note))),
        )


def _send(engine: Engine, planned: list[Arrival]) -> list[Answer]:
    """A request's time counts from when it was due, so a late sender cannot hide a stall."""
    shared = {"cache_prompt": True, "cache_salt": uuid.uuid4().hex}  # no run finds another's prompts cached
    requests = [
        make_request(engine, arrival.prompt, arrival.output_tokens, seed, **shared, **arrival.settings)
        for seed, arrival in enumerate(planned)
    ]
    started = time.perf_counter()
    answers = [
        Answer(request, started + arrival.at_s) for request, arrival in zip(requests, planned, strict=True)
    ]
    with ThreadPoolExecutor(_SUBMITTING_THREADS) as senders:
        submissions = []
        for answer in answers:
            time.sleep(max(answer.sent_at - time.perf_counter(), 0))
            submissions.append(senders.submit(engine.submit, answer.request, answer.receive))
    for submission in submissions:
        submission.result()
    wait_for(engine, answers)
    return answers


def _figures(answers: list[Answer], costs: Costs) -> list[Row]:
    seconds = max(answer.token_times[-1] for answer in answers) - answers[0].sent_at
    finishes = [answer.finish for answer in answers if answer.finish is not None]
    outputs = sum(finish.output_tokens for finish in finishes)
    prompts = sum(finish.prompt_tokens for finish in finishes)
    cached = sum(finish.cached_tokens for finish in finishes)
    flops = sum(
        costs.flops(
            finish.cached_tokens, finish.prompt_tokens + finish.output_tokens - 1, finish.output_tokens
        )
        for finish in finishes
    )
    rows = [
        Row(
            _THROUGHPUT,
            value=outputs / seconds,
            unit="output tokens/s",
            share=flops / seconds / cublas_flops(),
            limit="cuBLAS",
            note=f"{len(answers)} requests in {seconds:.1f} s; {prompts:,} tokens in ({cached:,} cached) "
            f"and {outputs:,} out",
        )
    ]
    waits = {
        "first token": np.array([answer.token_times[0] - answer.sent_at for answer in answers]),
        "between tokens": np.concatenate([np.diff(answer.token_times) for answer in answers]),
    }
    for (name, waits_s), percentile in itertools.product(waits.items(), (50, 99)):
        rows.append(
            Row(f"{name} p{percentile}", value=1e3 * float(np.percentile(waits_s, percentile)), unit="ms")
        )
    return rows
