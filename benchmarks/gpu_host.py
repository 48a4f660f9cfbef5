"""What the host does for a GPU step, measured without a GPU: its time, overlap, graph replays and launches.

python -m benchmarks.gpu_host

The engine and the GPU decoder are the real ones, over `tests/gpu/stub_device.py`. Times are the engine
thread's processor time for all of `EngineCore.step`. They leave out the stub, and so also what Triton and
CUDA take to launch a kernel, replay a graph or start a copy.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from model_runtime.settings import Grammar
from tests.engine.rig import Rig
from tests.gpu.stub_device import StubDevice, prompt, stub_engine

STREAMS, PROMPT_TOKENS = (1, 64, 256), (100, 4000)
ROUNDS, ROUND_STEPS = 9, 64
PLAIN: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95, "top_logprobs": None, "ignore_eos": False}
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
# Each makes a draw depend on the token before it.
STATEFUL: dict[str, dict[str, Any]] = {
    "a penalty": {"repeat_penalty": 1.1, "frequency_penalty": 0.2},
    "DRY": {"dry_multiplier": 0.8},
    "Mirostat": {"mirostat": 2},
    "bad_words": {"bad_words": ("delve", "tapestry")},
}
if find_spec("llguidance"):
    STATEFUL["a grammar"] = {"grammar": Grammar("json_schema", json.dumps(SCHEMA))}


def host_ms(rig: Rig, device: StubDevice, steps: int) -> float:
    """The mean for each launched step. A call of `step` that only waits for the last one launches none."""
    device.reset_counts()
    started = time.thread_time()
    rig.step(steps)
    return (time.thread_time() - started - device.own_s) / device.steps * 1e3


def submit(rig: Rig, seed: int, prompt_tokens: int, **fields: Any) -> None:
    rig.submit(prompt(seed, prompt_tokens), seed=seed, **PLAIN | fields)
    next(reversed(rig.core.jobs.open)).sink = lambda delta: None


def stateful_settings(number: int) -> dict[str, Any]:
    """A quarter of the requests use each."""
    chosen = [fields for index, fields in enumerate(STATEFUL.values()) if (number + index) % 4 == 0]
    return {name: value for fields in chosen for name, value in fields.items()}


def decode_ms(streams: int, prompt_tokens: int, speculation: bool = True, mixed: bool = False) -> float:
    """The host's time for a step in which every stream decodes: the median of several rounds' means."""
    with stub_engine(streams, speculation) as (core, device):
        rig = Rig(core, checked=False)
        for seed in range(streams):
            submit(rig, seed, prompt_tokens, max_tokens=-1, **stateful_settings(seed) if mixed else {})
        rig.run_until(lambda: sum(bool(s.output.num_tokens) for s in core.slots.running) == streams)
        rig.step(ROUND_STEPS)
        median = statistics.median(host_ms(rig, device, ROUND_STEPS) for _ in range(ROUNDS))
        assert len(core.slots.running) == streams, "a stream has ended"
        return median


class TorchLaunches(TorchDispatchMode):
    """Counts the PyTorch operations that would launch a kernel. Copies are not among them."""

    _NO_KERNEL = ("empty", "new_empty", "empty_like", "copy_", "_to_copy", "lift_fresh", "_unsafe_view")

    def __init__(self, device: StubDevice) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and name not in self._NO_KERNEL:
            self._device.launcher(f"torch.{name}")()
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class TrafficCounts:
    steps: int
    overlapped_steps: int
    prompt_steps: int  # with a chunk of over 32 tokens
    graph_steps: int
    most_launches: Counter[str]  # beside the graph, in the step that replayed one and launched the most


def count_traffic(streams: int, steps: int) -> TrafficCounts:
    """Requests with prompts of 100 to 4,000 tokens and `stateful_settings`; one arrives as another ends."""
    rng, arrivals, most = random.Random(0), 0, Counter[str]()
    with stub_engine(streams) as (core, device), TorchLaunches(device):
        rig = Rig(core, checked=False)
        while device.steps < steps:
            while len(core.jobs.open) < streams:
                fields = stateful_settings(arrivals) | {"max_tokens": rng.randint(50, 500)}
                submit(rig, arrivals, rng.randint(*PROMPT_TOKENS), **fields)
                arrivals += 1
            replays = device.replays
            device.launches.clear()
            rig.step()
            if device.replays > replays > 0:  # the first step also creates what the kernels keep
                most = max(most, device.launches.copy(), key=Counter.total)
    return TrafficCounts(device.steps, device.overlapped_steps, device.prompt_steps, device.replays, most)


def report_times() -> None:
    print(f"{'Host ms a step, by streams':<58}" + "".join(f"{streams:>8}" for streams in STREAMS))
    for (speculation, mixed), tokens in product([(True, False), (False, False), (True, True)], PROMPT_TOKENS):
        label = f"prompts of {tokens:,}" + ", no speculation" * (not speculation) + ", mixed samplers" * mixed
        times = [decode_ms(streams, tokens, speculation, mixed) for streams in STREAMS]
        print(f"  {label:<56}" + "".join(f"{ms:>8.2f}" for ms in times), flush=True)


def report_counts() -> None:
    print(f"With arrivals, and a quarter of the requests using each of: {', '.join(STATEFUL)}")
    for streams in STREAMS[1:]:
        counts = count_traffic(streams, 2000)
        launches = ", ".join(f"{count} {name}" for name, count in counts.most_launches.items())
        print(
            f"  {streams} streams, {counts.steps:,} steps, {counts.prompt_steps:,} with a prompt: "
            f"{counts.overlapped_steps / counts.steps:.1%} overlap, "
            f"{counts.graph_steps / counts.steps:.1%} replay a graph\n"
            f"    at most {counts.most_launches.total()} launches beside the graph: {launches}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("times", "counts"))
    only = parser.parse_args().only
    if only != "counts":
        report_times()
    if only != "times":
        report_counts()


if __name__ == "__main__":
    main()
