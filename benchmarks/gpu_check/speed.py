"""Stage 3: speed, each figure with its share of a limit that the same process measures.

The targets are for Llama-3-8B in bf16 on an H100.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from benchmarks.gpu_check import closed_loop, open_loop, peer, sampler_speed
from benchmarks.gpu_check.checks import Check, Options, Row, met_if
from benchmarks.gpu_check.client import random_core, release_memory
from benchmarks.gpu_check.costs import Costs
from benchmarks.gpu_check.models import LLAMA, MIXTURE, QWEN, TINY, random_checkpoint, transformers_model
from benchmarks.gpu_check.timing import cublas_flops, memory_bytes_per_s
from model_runtime.engine.engine import Engine

ONE_STREAM_SHARE, PREFILL_SHARE = 0.80, 0.55
TARGET_STREAMS, TARGET_TOKENS_PER_S = 64, 8000
SPEEDUPS = {"fp8": 1.6, "int4": 2.3}  # over bf16, for one stream
_LOGIT_DEVIATIONS = {"peaked": 4.0, "flat": 1.0}
_POOL = {"kv_tokens": 147_456}  # enough that no request is preempted


@dataclass(frozen=True, slots=True)
class Setup:
    """One start of an engine, and what is measured on it."""

    model: str
    variant: str
    options: dict[str, Any]  # of `RuntimeOptions`
    layers: int | None = None
    streams: tuple[int, ...] = (1, 64)
    prompt_tokens: int = 64
    output_tokens: int = 128
    prefills: tuple[tuple[int, int], ...] = ((8, 2048),)  # prompts, and the tokens of each
    workloads: tuple[open_loop.Workload, ...] = ()
    has_targets: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}{f'-{self.layers}-layers' if self.layers else ''}/{self.variant}"


_SETUPS = (
    Setup(
        LLAMA,
        "bf16",
        _POOL,
        streams=(1, 64, 256),
        output_tokens=256,
        prefills=((8, 2048), (2, 8000)),
        # At the first rate the arrivals set the throughput. At the second the GPU does, and a queue forms.
        workloads=(open_loop.Workload(), open_loop.Workload(requests_per_s=80.0)),
        has_targets=True,
    ),
    Setup(QWEN, "bf16", {}, streams=(1, 64, 256)),  # its pool takes the free memory, as a server's does
    Setup(MIXTURE, "bf16", _POOL, layers=8, streams=(1, 64, 256)),
    Setup(LLAMA, "int8", _POOL | {"weights": "int8"}),
    Setup(LLAMA, "fp8", _POOL | {"weights": "fp8"}),
    Setup(LLAMA, "int4", _POOL | {"weights": "int4"}),
    Setup(LLAMA, "fp8-cache", _POOL | {"kv_cache_dtype": "fp8"}, prompt_tokens=1024),
    Setup(LLAMA, "deterministic", _POOL | {"deterministic": True}),
    Setup(LLAMA, "no-graphs", _POOL | {"cuda_graphs": False}, output_tokens=48),
)
_PEERS = tuple(Setup(model, "transformers", {}, output_tokens=48) for model in (LLAMA, QWEN))
_TINY = Setup(
    TINY,
    "bf16",
    {"ctx_size": 64, "kv_tokens": 256, "slots": 2, "step_tokens": 32},
    streams=(1,),
    prompt_tokens=2,
    output_tokens=3,
    prefills=((1, 8),),
    workloads=(open_loop.Workload(2, 100.0, (4, 8), (2, 2), (2,), featured_every=1),),
    has_targets=True,
)


@dataclass
class _Bench:
    """Keeps the latest engine, so that the checks of one setup share a start."""

    _setup: Setup | None = None
    _engine: Engine | None = None
    _start_s: float = 0.0
    _step_s: dict[tuple[str, int], float] = field(default_factory=dict)  # in bf16, by model and streams

    def start(self, setup: Setup) -> Iterator[Row]:
        description = self._engine_for(setup).description
        yield Row("start", value=self._start_s, unit="s", note=description)

    def decode(self, setup: Setup) -> Iterator[Row]:
        engine, costs = self._engine_for(setup), _costs(setup)
        for streams in setup.streams:
            row = closed_loop.decode(engine, costs, streams, setup.prompt_tokens, setup.output_tokens)
            if setup.variant == "bf16":
                self._step_s[setup.model, streams] = row.details["step_s"]
            if setup.has_targets and streams == 1:
                row = _with_target(row, ONE_STREAM_SHARE)
            elif setup.has_targets and streams == TARGET_STREAMS:
                met = streams / row.details["step_s"] >= TARGET_TOKENS_PER_S
                row = replace(row, status=met_if(met), target=f"{TARGET_TOKENS_PER_S:,} on an H100")
            elif (
                setup.variant in SPEEDUPS and streams == 1 and (plain_s := self._step_s.get((setup.model, 1)))
            ):
                speedup, least = plain_s / row.details["step_s"], SPEEDUPS[setup.variant]
                note = f"{speedup:.2f} times bf16; {row.note}"
                row = replace(row, status=met_if(speedup >= least), target=f"{least} times bf16", note=note)
            yield row

    def prefill(self, setup: Setup) -> Iterator[Row]:
        for prompts, tokens in setup.prefills:
            row = closed_loop.prefill(self._engine_for(setup), _costs(setup), prompts, tokens)
            yield _with_target(row, PREFILL_SHARE) if setup.has_targets else row

    def traffic(self, workload: open_loop.Workload, setup: Setup) -> Iterator[Row]:
        return open_loop.compare(self._engine_for(setup), _costs(setup), workload)

    def transformers(self, setup: Setup) -> Iterator[Row]:
        self._close()
        model = transformers_model(setup.model, setup.layers, torch.bfloat16)
        for streams in setup.streams:
            row = peer.decode(model, _costs(setup), streams, setup.prompt_tokens, setup.output_tokens)
            if ours := self._step_s.get((setup.model, streams)):
                row = replace(
                    row, note=f"Slotwise is {row.details['step_s'] / ours:.1f} times as fast; {row.note}"
                )
            yield row

    def _engine_for(self, setup: Setup) -> Engine:
        if setup is not self._setup or (self._engine and self._engine.status().failure):
            self._close()
            self._setup, started = setup, time.perf_counter()
            self._engine = Engine(random_core(random_checkpoint(setup.model, setup.layers), **setup.options))
            self._start_s = time.perf_counter() - started
        if self._engine is None:
            raise RuntimeError("the engine did not start for the check before this one")
        return self._engine

    def _close(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._setup = self._engine = None
        release_memory()
        memory_bytes_per_s(), cublas_flops()  # measured once, while no pool holds the memory


def checks(options: Options) -> Iterator[Check]:
    for check in _checks(options):
        yield Check(check.name, partial(_without_verdicts, check)) if options.tiny else check


def _without_verdicts(check: Check) -> Iterator[Row]:
    """A tiny model can neither meet a target nor miss it."""
    return (replace(row, status="measured", target="") for row in check.run())


def _checks(options: Options) -> Iterator[Check]:
    bench = _Bench()
    yield Check("limits", _limits)
    for name, deviation in _LOGIT_DEVIATIONS.items():
        rows, vocab_size = (1, 64) if options.tiny else (64, 128_256)
        yield Check(f"sampler/{name}", partial(sampler_speed.compare, rows, vocab_size, deviation))
    for setup in (_TINY,) if options.tiny else _SETUPS:
        parts: dict[str, Callable[[Setup], Iterable[Row]]] = {
            "start": bench.start,
            "decode": bench.decode,
            "prefill": bench.prefill,
        }
        for workload in setup.workloads:
            parts[f"open-loop/{workload.requests_per_s:g}-a-second"] = partial(bench.traffic, workload)
        yield from (Check(f"{setup.name}/{part}", partial(run, setup)) for part, run in parts.items())
    for setup in (replace(_TINY, variant="transformers"),) if options.tiny else _PEERS:
        yield Check(f"{setup.name}/decode", partial(bench.transformers, setup))


def _limits() -> Iterator[Row]:
    yield Row("memory", value=memory_bytes_per_s() / 1e9, unit="GB/s", note="a copy: bytes read and written")
    yield Row("cuBLAS", value=cublas_flops() / 1e12, unit="TFLOP/s", note="a square bf16 product")


def _costs(setup: Setup) -> Costs:
    spec, options = random_checkpoint(setup.model, setup.layers).spec, setup.options
    return Costs(spec, options.get("weights", "bf16"), small_cache="kv_cache_dtype" in options)


def _with_target(row: Row, share: float) -> Row:
    assert row.share is not None
    return replace(row, status=met_if(row.share >= share), target=f"{share:.0%} of the limit")
