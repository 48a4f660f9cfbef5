"""What speculation gains or costs on each workload, through the whole engine on the CPU kernels.

python -m benchmarks.speculation [--model ID] [--rounds 5]

Whole runs differ by more than the cost in question. So an engine with speculation and one without do the
same requests in short turns, and whatever slows the machine slows both.
"""

import argparse
import statistics
import time
from typing import Any

from benchmarks.workloads import WINDOW, WORKLOADS
from model_runtime.options import RuntimeOptions
from model_runtime.startup.build import build_core
from tests.engine.rig import Rig
from tests.resources import SMOL

TURN_S = 0.03
# At this temperature the model rarely repeats itself, so that speculation can only lose.
CASES: dict[str, dict[str, Any]] = {"": {}, ", at temperature 2": {"temperature": 2.0}}


def seconds_of_each(rigs: list[Rig], bodies: list[dict[str, Any]]) -> list[float]:
    answers = [[rig.submit(**body, top_logprobs=None) for body in bodies] for rig in rigs]
    seconds = [0.0] * len(rigs)
    while busy := [index for index, rig in enumerate(rigs) if rig.core.jobs.open]:
        index = min(busy, key=seconds.__getitem__)
        began = time.perf_counter()
        while rigs[index].step() and time.perf_counter() - began < TURN_S:
            pass
        seconds[index] += time.perf_counter() - began
    if len({tuple(tuple(answer.tokens) for answer in own) for own in answers}) != 1:
        raise RuntimeError("speculation changed the output")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["one", "sixteen", "shift"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    options = {"model": arguments.model, "kernels": "cpu", "ctx_size": WINDOW}
    rigs = [Rig(build_core(RuntimeOptions(**options, speculation=on)), checked=False) for on in (True, False)]
    for name in arguments.workloads:
        for case, fields in CASES.items():
            ratios = []
            for turn in range(arguments.rounds):
                bodies = [body | fields for body in WORKLOADS[name].bodies((name, case, turn))]
                speculating, plain = seconds_of_each(rigs, bodies)
                ratios.append(plain / speculating)
            print(
                f"{name}{case}: {statistics.median(ratios):.3f} times as fast with speculation "
                f"({min(ratios):.3f} to {max(ratios):.3f}), prompt included",
                flush=True,
            )
    for rig in rigs:
        rig.core.decoder.close()


if __name__ == "__main__":
    main()
