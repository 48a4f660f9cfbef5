"""`make bench-gpu`: the speed stage of `benchmarks.gpu_check`, for the chosen models."""

import argparse
import re
import sys

from benchmarks.gpu_check import cli

MODELS = ("llama-3-8b", "qwen3-0.6b", "qwen3-30b-a3b")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=(*MODELS, "tiny"), default=MODELS)
    parser.add_argument(
        "--tiny", action="store_true", help="check that the benchmark runs, also without a GPU"
    )
    parser.add_argument("--folder", default="gpu-report", help="for the report (%(default)s)")
    chosen = parser.parse_args(arguments)
    only = "|".join(map(re.escape, ("limits", "sampler", *chosen.models)))
    selection = ["--tiny"] if chosen.tiny or "tiny" in chosen.models else ["--only", f"^({only})"]
    return cli.main([chosen.folder, "--stages", "speed", *selection])


if __name__ == "__main__":
    sys.exit(main())
