"""Store usage records once, however often they are offered, and keep the totals equal to their sum."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Table, delete, select, update

from serve_app.accounting.store import holds
from serve_app.accounting.store import usage_tables as tables
from serve_app.accounting.store.database import insert
from serve_app.accounting.store.usage_tables import AMOUNTS, SUMS, records
from serve_app.accounting.usage import Usage, as_label

MAX_BATCH = 1000  # records in one transaction

Row = Mapping[Any, Any]


@dataclass(frozen=True, slots=True)
class Change:
    """What became of a record that was offered."""

    new: Usage
    stands: bool  # false if the database already had one that ranks as high
    replaced: Usage | None  # the record that it took the place of
    rank: tuple[int, bool]  # of the record that the database has now


def store_records(connection: Connection, usages: Iterable[Usage]) -> list[Change]:
    """Of the records with one request id, that of the highest `Usage.rank` stands; of equals, the first."""
    best: dict[str, Usage] = {}
    for usage in usages:
        if usage.request_id not in best or usage.rank > best[usage.request_id].rank:
            best[usage.request_id] = usage
    # All writers lock rows in the same order, so that they do not deadlock.
    rows = {request_id: as_row(best[request_id]) for request_id in sorted(best)}
    if not rows:
        return []
    add_new = insert(connection, records).on_conflict_do_nothing().returning(records.c.request_id)
    added = set(connection.scalars(add_new, list(rows.values())))
    changes = [Change(best[request_id], True, None, best[request_id].rank) for request_id in sorted(added)]
    signed_rows: list[tuple[int, Row]] = [(1, rows[request_id]) for request_id in added]
    if known := rows.keys() - added:
        locked = select(records).where(records.c.request_id.in_(known)).order_by("request_id")
        for old_row in connection.execute(locked.with_for_update()).mappings().all():
            old = as_usage(old_row)
            new, row = best[old.request_id], rows[old.request_id]
            if new.rank > old.rank:
                connection.execute(update(records).where(records.c.request_id == old.request_id), row)
                signed_rows += [(1, row), (-1, old_row)]
                changes.append(Change(new, True, old, new.rank))
            else:
                changes.append(Change(new, False, None, old.rank))
    if signed_rows:
        for table in (tables.by_day, tables.by_user_day, tables.by_user_month):
            _add_to_totals(connection, table, signed_rows)
    holds.settle(connection, best.values())
    return changes


def delete_old_records(connection: Connection, before: datetime) -> int:
    """Delete a batch of the records from before a time, and return how many. The totals keep them."""
    old = select(records.c.request_id).where(records.c.time < before).limit(MAX_BATCH)
    return connection.execute(delete(records).where(records.c.request_id.in_(old))).rowcount


def _add_to_totals(connection: Connection, table: Table, signed_rows: list[tuple[int, Row]]) -> None:
    keys = table.primary_key.columns.keys()
    totals: defaultdict[tuple[Any, ...], dict[str, int]] = defaultdict(lambda: dict.fromkeys(SUMS, 0))
    for sign, row in signed_rows:
        day = row["time"].date()
        day = day.replace(day=1) if table is tables.by_user_month else day
        total = totals[(day, *(row[key] for key in keys[1:]))]
        total["requests"] += sign
        for name in AMOUNTS:
            total[name] += sign * row[name]
    add = insert(connection, table)
    sums = {name: table.c[name] + add.excluded[name] for name in SUMS}
    connection.execute(
        add.on_conflict_do_update(index_elements=keys, set_=sums),
        [dict(zip(keys, key, strict=True)) | totals[key] for key in sorted(totals)],
    )


_SAME_NAME = (
    "request_id", "time", "tenant", "model", "prompt_tokens", "cached_tokens", "output_tokens", "failovers",
    "complete", "stop_reason", "shifts", "key_name", "client_request_id", "adapter", "replica", "duration_s",
)  # fmt: skip


def as_row(usage: Usage) -> dict[str, Any]:
    micros, picos = tables.split_cost(usage.cost) if usage.cost else (0, 0)
    return {name: getattr(usage, name) for name in _SAME_NAME} | {
        "key_name": as_label(usage.key_name),
        "key": usage.key_id or "",
        "end_user": usage.user or "",
        "cost_micros": micros,
        "cost_picos": picos,
        "device_micros": round(usage.device_seconds * 1e6),
    }


def as_usage(row: Row) -> Usage:
    return Usage(
        **{name: row[name] for name in _SAME_NAME},
        key_id=row["key"] or None,
        user=row["end_user"] or None,
        cost=tables.join_cost(row["cost_micros"], row["cost_picos"]),
        device_seconds=row["device_micros"] / 1e6,
    )
