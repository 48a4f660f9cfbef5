"""The report in a folder: `report.json`, and the same as tables in `report.md`."""

import fcntl
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.checks import STAGES, Row

_COLUMNS = ("Check", "Row", "Status", "Result", "Share of the limit", "Target", "Note")


class Report:
    """One stage's part of the report. Each change is written at once, so a run that is killed loses none."""

    def __init__(self, folder: Path, stage: str) -> None:
        self._folder, self._stage = folder, stage

    def clear(self, check: str | None = None) -> None:
        """Drop the rows that an earlier run left for one check, or for the whole stage."""
        with self._editing() as rows:
            rows[:] = [
                row for row in rows if row["stage"] != self._stage or check not in (None, row["check"])
            ]

    def add(self, check: str, row: Row, machine: dict[str, str]) -> None:
        """Each row names its machine, since the runs that share a folder may have had different ones."""
        # JSON has no NaN or infinity, so such values are written as text.
        fields = json.loads(json.dumps(asdict(row)), parse_constant=str)
        with self._editing() as rows:
            rows.append({"stage": self._stage, "check": check, **fields, "machine": machine})

    @contextmanager
    def _editing(self) -> Iterator[list[dict[str, Any]]]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "report.json").open("a+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # stages may run side by side
            file.seek(0)
            rows = json.loads(file.read() or "[]")
            yield rows
            text = json.dumps(rows, indent=1)
            file.truncate(0)
            file.write(text)
            (self._folder / "report.md").write_text(_markdown(rows), encoding="utf-8")


def describe_machine(machine: dict[str, str]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in machine.items())


def format_line(check: str, row: Row) -> str:
    """A row for the terminal."""
    result, share, target, note = _cells(asdict(row))
    parts = (result, share, target and f"target: {target}", note)
    return f"{row.status:<9}{check}: {row.name}: " + "; ".join(filter(None, parts))


def _markdown(rows: list[dict[str, Any]]) -> str:
    lines = ["# GPU check"]
    for stage in STAGES:
        own = [row for row in rows if row["stage"] == stage]
        for machine in dict.fromkeys(describe_machine(row["machine"]) for row in own):
            table = [_COLUMNS, ("---",) * len(_COLUMNS)] + [
                (row["check"], row["name"], row["status"], *_cells(row))
                for row in own
                if describe_machine(row["machine"]) == machine
            ]
            lines += ["", f"## {stage}", "", machine, ""]
            lines += ["| " + " | ".join(map(_escape, cells)) + " |" for cells in table]
    return "\n".join(lines) + "\n"


def _escape(cell: str) -> str:
    return " ".join(cell.split()).replace("|", r"\|")


def _cells(row: dict[str, Any]) -> tuple[str, str, str, str]:
    result = "" if row["value"] is None else f"{_number(float(row['value']))} {row['unit']}".strip()
    share = "" if row["share"] is None else f"{float(row['share']):.0%} of the {row['limit']} limit"
    return result, share, row["target"], row["note"]


def _number(value: float) -> str:
    return f"{value:,.0f}" if math.isfinite(value) and abs(value) >= 100 else f"{value:.3g}"
