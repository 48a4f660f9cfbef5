"""Check and measure the GPU runtime. It needs no install, network or model.

The report goes to FOLDER as report.md and report.json, where it replaces only the rows of what was run.
The exit status is 1 if a check failed; a missed speed target is no failure.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from benchmarks.gpu_check.checks import STAGES, Options
from benchmarks.gpu_check.supervisor import run_stage

STAGE_LIMIT_S = 480.0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument(
        "--only",
        type=_pattern,
        default="",
        metavar="PATTERN",
        help="run the checks whose names match this regex",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="tiny sizes; without a GPU, in Triton's interpreter"
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=STAGE_LIMIT_S,
        metavar="SECONDS",
        help="for each stage (%(default)g)",
    )
    chosen = parser.parse_args(arguments)
    options = Options(chosen.folder.resolve(), chosen.tiny)
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {chosen.folder}: {error.strerror}")

    counts: Counter[str] = Counter()
    for stage in chosen.stages:
        counts.update(row.status for row in run_stage(stage, options, chosen.only, chosen.time_limit))
    if not counts:
        parser.error(f"no check's name matches --only {chosen.only}")
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"\n{summary}. The report is {options.folder / 'report.md'}")
    return 1 if counts["failed"] else 0


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error
