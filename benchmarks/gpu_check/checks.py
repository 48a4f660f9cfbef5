"""What a stage is made of.

A stage is a module of this package, named in `STAGES`, with `checks(options: Options) -> Iterable[Check]`.
Listing its checks must be cheap and give the same names each time; the work belongs in `Check.run`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

STAGES = ("kernels", "engine", "families", "speed", "tune")

# Only "failed" fails the command. "met" and "missed" are for speed targets.
Status = Literal["passed", "failed", "met", "missed", "measured", "skipped"]


@dataclass(frozen=True, slots=True)
class Options:
    folder: Path  # of the report; a stage may leave files of its own there
    tiny: bool  # sizes that Triton's interpreter can run


@dataclass(frozen=True, slots=True)
class Row:
    """One line of the report."""

    name: str  # within its check
    status: Status = "measured"
    value: float | None = None
    unit: str = ""
    share: float | None = None  # of the limit that this run measured
    limit: str = ""  # which one: "memory" or "cuBLAS"
    target: str = ""
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)  # only in the JSON


@dataclass(frozen=True, slots=True)
class Check:
    """What `--only` selects. If `run` raises, its rows so far are kept and a failed one is added."""

    name: str  # such as "llama-3-8b/bf16/prefill"
    run: Callable[[], Iterable[Row]]


def passed_if(condition: bool) -> Status:
    return "passed" if condition else "failed"


def met_if(condition: bool) -> Status:
    return "met" if condition else "missed"


def error_row(name: str, error: float, tolerance: float, unit: str = "relative error", note: str = "") -> Row:
    """Passes if `error` is within `tolerance`, which NaN never is."""
    return Row(name, passed_if(error <= tolerance), error, unit, target=f"at most {tolerance:.3g}", note=note)
