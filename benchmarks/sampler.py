"""The CPU sampler against PyTorch's sort-based one, and what long chains and schemas cost an engine.

python -m benchmarks.sampler [--no-engine] [--rounds N]
"""

import argparse
import json
import queue
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from model_runtime.context import ContextPolicy
from model_runtime.engine.engine import Engine
from model_runtime.options import RuntimeOptions
from model_runtime.request import GenerationRequest
from model_runtime.sampling.state import SamplerFactory
from model_runtime.settings import Grammar, Settings
from model_runtime.startup.build import start_engine
from slotwise_kernels.cpu.sampler.fused import CpuSampler
from slotwise_kernels.sampling import Drawn
from tests.resources import SMOL
from tests.sampling.support import EVERY_STAGE_ON, first_draw, request, vocabulary

ROWS = 16
USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}
CHAINS = {
    "top_p 0.95": {"top_p": 0.95},
    "temperature, top_k, top_p": USUAL,
    "the same with 5 logprobs": USUAL | {"top_logprobs": 5},
    "greedy": {"temperature": 0},
    "no filter": {},
    "every stage": EVERY_STAGE_ON,
    "top_p at temperature 100": {"top_p": 0.95, "temperature": 100},
    "tfs_z alone": {"tfs_z": 0.95},
}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "member": {"type": "boolean"}},
    "required": ["name", "age", "member"],
    "additionalProperties": False,
}
WORKLOADS = {
    "usual": USUAL,
    "every stage": USUAL | EVERY_STAGE_ON,
    "JSON schema": USUAL
    | {"grammar": Grammar("json_schema", json.dumps({"type": "array", "items": _PERSON, "minItems": 64}))},
}


def real_looking_logits(vocab_size: int) -> np.ndarray:
    """A Gaussian bulk under a Zipf head, from rows that are sure of a token to rows that spread widely."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (ROWS, vocab_size)).astype(np.float32)
    for row, exponent in zip(logits, np.geomspace(4, 1.2, ROWS), strict=True):
        head = rng.choice(vocab_size, 2000, replace=False)
        row[head] = np.maximum(row[head], 12 + exponent * (4 - np.log(np.arange(1, 2001))))
    return logits


def sort_based_top_p(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    probabilities, tokens = logits.softmax(-1).sort(descending=True)
    probabilities[probabilities.cumsum(-1) - probabilities >= top_p] = 0
    return tokens.gather(-1, torch.multinomial(probabilities, 1))


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def compare_kernels(vocab_size: int) -> None:
    logits, sampler = real_looking_logits(vocab_size), CpuSampler(vocab_size, threads=1)
    sorting = median_seconds(partial(sort_based_top_p, torch.from_numpy(logits), 0.95), 5) / ROWS
    print(f"\n{vocab_size:,} logits, one thread. PyTorch's sort-based top_p: {sorting * 1e6:,.0f} us a row")
    for name, settings in CHAINS.items():
        draws = [first_draw(vocab_size, prompt=range(128), seed=row, **settings) for row in range(ROWS)]
        fused = median_seconds(partial(sampler.sample, logits, draws), 25) / ROWS
        kept = sorted(drawn.candidates for drawn in sampler.sample(logits, draws))
        print(
            f"  {name:26} {fused * 1e6:6,.0f} us {sorting / fused:5.0f}x  keeps {kept[0]:,} to {kept[-1]:,}"
        )


def time_python() -> None:
    print("\nPython's work for a draw, after 100 and after 4,000 tokens")
    factory, rng = SamplerFactory(vocabulary(49_152)), random.Random(0)
    for name in ("usual", "every stage"):
        sampler, times = factory.prepare(request(range(128), **WORKLOADS[name])).choice(0), []
        for _ in range(4100):
            drawn = Drawn(int(49_151 ** rng.random()))
            started = time.perf_counter()
            sampler.draws()
            sampler.accept(drawn)
            times.append(time.perf_counter() - started)
        early, late = (statistics.median(times[start : start + 100]) * 1e6 for start in (100, 4000))
        print(f"  {name:26} {early:6.1f} us {late:6.1f} us")


def sixteen(engine: Engine, settings: dict, rng: random.Random) -> float:
    """Output tokens a second: 16 requests at once, of 128 tokens in and 128 out."""
    deltas = queue.SimpleQueue()
    started = time.perf_counter()
    for index in range(ROWS):
        asked = GenerationRequest(
            request_id=f"{started}-{index}",
            prompt=tuple(rng.choices(range(100, 40_000), k=128)),
            settings=Settings(**settings),
            context=ContextPolicy(2048, 4, 255),
            seed=index,
            max_tokens=128,
            deadline=time.time() + 600,
        )
        engine.submit(asked, lambda delta: delta.finish and deltas.put(delta.finish))
    finishes = [deltas.get() for _ in range(ROWS)]
    assert all(finish.output_tokens == 128 for finish in finishes), finishes
    return ROWS * 128 / (time.perf_counter() - started)


def compare_workloads(rounds: int) -> None:
    # Drafts would favour the schema, whose output repeats itself.
    engine = start_engine(RuntimeOptions(model=SMOL, kernels="cpu", ctx_size=2048, speculation=False))
    rng, rates = random.Random(0), {name: [] for name in WORKLOADS}
    try:
        sixteen(engine, WORKLOADS["JSON schema"], rng)
        for _ in range(rounds):
            for name, settings in WORKLOADS.items():
                rates[name].append(sixteen(engine, settings, rng))
    finally:
        engine.close()
    print(f"\nSixteen requests at once, without HTTP: {engine.description}")
    for name, measured in rates.items():
        rate = statistics.median(measured)
        print(f"  {name:26} {rate:6.0f} tokens/s  costs {1 - rate / statistics.median(rates['usual']):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-engine", action="store_true", help="leave out the part that needs a model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for vocab_size in (49_152, 151_936):
        compare_kernels(vocab_size)
    time_python()
    if not arguments.no_engine:
        compare_workloads(arguments.rounds)


if __name__ == "__main__":
    main()
