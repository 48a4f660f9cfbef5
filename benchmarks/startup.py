"""A warm start to the first answer, and the memory of all processes after a long prompt.

python -m benchmarks.startup [--release DIR] [--rounds 3] [--first]

`--release` is a checkout of another version, which runs in turns with this one, in the same environment.
`--first` measures first starts instead: the model is downloaded, but the cache folder is empty.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.contenders import serving, slotwise_command
from benchmarks.workloads import WORKLOADS
from tests.resources import SMOL


def measure(command: str, turn: int) -> tuple[float, float, float]:
    """Seconds, and the megabytes of the largest process and of all."""
    workload = WORKLOADS["long"]
    with serving(command, window=workload.window) as server:
        workload.run(server.url, workload.bodies(turn))
        memory = server.memory_mb()
        assert server.start_s and memory
        return server.start_s, *memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--first", action="store_true")
    arguments = parser.parse_args()
    commands = {"this version": slotwise_command(arguments.model)}
    if folder := arguments.release and arguments.release.resolve():
        commands["release"] = (
            f"env -C {folder} PYTHONPATH={folder}:{folder}/kernels {commands['this version']}"
        )
    for command in commands.values():  # to fill the caches
        with serving(command, window=WORKLOADS["long"].window):
            pass
    results = defaultdict(list)
    for turn in range(arguments.rounds):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as empty:
                prefix = f"env SLOTWISE_CACHE_DIR={empty} " if arguments.first else ""
                results[name].append(measure(prefix + command, turn))
    medians = {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in results.items()}
    for name, (seconds, largest, total) in medians.items():
        print(f"{name}: {seconds:.1f} s; {largest:,.0f} MB in the largest process, {total:,.0f} MB in all")
    if theirs := medians.get("release"):
        ours = medians["this version"]
        print(f"{ours[0] / theirs[0]:.2f} of the release's time, and {ours[2] / theirs[2]:.2f} of its memory")


if __name__ == "__main__":
    main()
