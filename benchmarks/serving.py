"""Slotwise beside other servers: same weights, cores and client, taking turns in one run.

make bench ARGS="--peer 'llama.cpp=llama-server -m smol.gguf --port {port} -np {slots} -c {context}'"
"""

import argparse
import contextlib
import itertools
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import hardware
from benchmarks.chart import bar_chart
from benchmarks.contenders import generate_with_transformers, serving, slotwise_command
from benchmarks.workloads import WORKLOADS, Stream
from model_runtime.models.checkpoint import resolve
from model_runtime.models.loading import describe_checkpoint

BASELINE = "transformers generate"


@dataclass
class Results:
    streams: dict[str, list[list[Stream]]] = field(default_factory=lambda: defaultdict(list))  # by workload
    starts_s: list[float] = field(default_factory=list)
    memory_mb: list[tuple[float, float]] = field(default_factory=list)

    def rates(self, workload: str) -> list[float]:
        return [WORKLOADS[workload].tokens_per_s(streams) for streams in self.streams[workload]]


def run_round(target: str, workloads: list[str], turn: int, repeats: int, results: Results) -> None:
    def size(name: str) -> tuple[int, int]:
        return WORKLOADS[name].streams if "{slots}" in target else 1, WORKLOADS[name].window

    for (slots, window), names in itertools.groupby(sorted(workloads, key=size), size):
        with serving(target, slots, window) as server:
            for name, repeat in itertools.product(names, range(repeats)):
                workload = WORKLOADS[name]
                with contextlib.suppress(NotImplementedError):  # a peer without a context shift
                    results.streams[name].append(
                        workload.run(server.url, workload.bodies((name, turn, repeat)))
                    )
            if server.start_s and (memory := server.memory_mb()):
                results.starts_s.append(server.start_s)
                results.memory_mb.append(memory)


def _percentiles_ms(seconds: list[float]) -> str:
    return (
        " / ".join(f"{1000 * value:.0f}" for value in np.percentile(seconds, [50, 95, 99])) if seconds else ""
    )


def report(results: dict[str, Results], peers: list[str], limits: dict[str, float]) -> None:
    """`limits` has the most tokens a second for each workload."""
    speed = Table(
        "Workload", "Server", "Tokens/s", "Range", "To best peer", "Of limit", "First token, ms", "Gap, ms"
    )
    speed.caption = "Medians. Latencies are p50 / p95 / p99; a gap is between two events of a stream."
    for workload, limit in limits.items():
        able = {name: result for name, result in results.items() if result.streams[workload]}
        best = max(
            (statistics.median(able[peer].rates(workload)) for peer in peers if peer in able), default=np.nan
        )
        for name, result in able.items():
            rates, streams = result.rates(workload), list(itertools.chain(*result.streams[workload]))
            speed.add_row(
                workload,
                name,
                f"{statistics.median(rates):.1f}",
                f"{min(rates):.1f}-{max(rates):.1f}",
                f"{statistics.median(rates) / best:.2f}",
                f"{statistics.median(rates) / limit:.0%}",
                _percentiles_ms([stream.arrivals[0] - stream.sent_at for stream in streams]),
                _percentiles_ms([gap for stream in streams for gap in stream.gaps_s]),
            )
        speed.add_section()
    size = Table("Server", "Start to first answer, s", "Largest process, MB", "All processes, MB")
    for name, result in results.items():
        if result.starts_s:
            largest, total = np.max(result.memory_mb, axis=0)
            size.add_row(name, f"{statistics.median(result.starts_s):.1f}", f"{largest:.0f}", f"{total:.0f}")
    Console(width=160).print(speed, size)


def _named(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError("expected NAME=...")
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", type=_named, action="append", default=[], metavar="NAME=COMMAND_OR_URL")
    parser.add_argument("--variant", type=_named, action="append", default=[], metavar="NAME=OUR_FLAGS")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each server takes")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each workload in a turn")
    parser.add_argument("--chart", type=Path, help="also write an SVG file")
    arguments = parser.parse_args()

    variants = [("Slotwise", ""), *((f"Slotwise, {name}", flags) for name, flags in arguments.variant)]
    targets = {name: slotwise_command(arguments.model, flags) for name, flags in variants} | dict(
        arguments.peer
    )
    peers = [name for name, _ in arguments.peer] or [BASELINE]
    results = {name: Results() for name in [*targets, *peers]}
    for turn, (name, result) in itertools.product(range(arguments.rounds), results.items()):
        print(f"round {turn + 1}: {name}", file=sys.stderr, flush=True)
        if name in targets:
            run_round(targets[name], arguments.workloads, turn, arguments.repeats, result)
            continue
        for workload in arguments.workloads:
            streams = generate_with_transformers(arguments.model, WORKLOADS[workload], (workload, turn, 0))
            result.streams[workload].append(streams)

    limits, spec = hardware.measure(), describe_checkpoint(resolve(arguments.model))
    most = {name: hardware.most_tokens_per_s(limits, spec, WORKLOADS[name]) for name in arguments.workloads}
    report(results, peers, most)
    print(f"The limits are for a dense model in int8, from {limits}.")
    if arguments.chart:
        medians = {
            workload: {
                name: statistics.median(rates)
                for name, result in results.items()
                if (rates := result.rates(workload))
            }
            for workload in arguments.workloads
        }
        arguments.chart.write_text(bar_chart(f"{arguments.model}, tokens a second", medians))


if __name__ == "__main__":
    main()
