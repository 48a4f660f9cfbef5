"""`slotwise usage`: print a running server's usage report."""

import argparse
import sys
from decimal import Decimal
from typing import Any

from serve_app.cli.remote import call, print_table

_AMOUNTS = ("requests", "prompt", "cached", "output", "cost", "device_seconds")


def run_usage(arguments: argparse.Namespace) -> int:
    names = ("from", "to", "group_by", "tenant", "model")
    query = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    query["format"] = "csv" if arguments.format == "csv" else "json"
    response = call(arguments, "GET", "/v1/usage", params=query)
    if arguments.format == "table":
        _print_report(response.json())
    else:
        sys.stdout.buffer.write(response.content + b"\n" * (arguments.format == "json"))
    return 0


def _print_report(report: dict[str, Any]) -> None:
    print(f"From {report['from']} until {report['to']}")
    if not report["data"]:
        print("No requests.")
        return
    rows = [row | row["tokens"] for row in report["data"]]
    groups = [name for name in rows[0] if name not in (*_AMOUNTS, "tokens")]
    amounts = [[Decimal(str(row[name])) for name in _AMOUNTS] for row in rows]
    labels = [[row[name] or "-" for name in groups] for row in rows]
    if len(rows) > 1:
        amounts.append([sum(column, Decimal()) for column in zip(*amounts, strict=True)])
        labels.append(["(total)", *[""] * (len(groups) - 1)])
    places = max(2, *(len(row["cost"].partition(".")[2]) for row in rows))  # so that the points line up
    formats = (",", ",", ",", ",", f",.{places}f", ",.3f")
    cells = [[*names, *map(format, values, formats)] for names, values in zip(labels, amounts, strict=True)]
    print_table([*groups, *_AMOUNTS], cells, text_columns=len(groups))
