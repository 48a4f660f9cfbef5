"""Sum up usage over a period. Whole days come from the totals, and only parts of days from the records."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Date,
    Select,
    Table,
    cast,
    func,
    literal,
    select,
    union_all,
)

from serve_app.accounting.store import usage_tables as tables
from serve_app.accounting.store.usage_tables import AMOUNTS, SUMS, records

Group = Literal["tenant", "model", "key", "user", "day"]

_DAY = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Selection:
    start: datetime  # both in UTC
    end: datetime  # the first moment that is left out
    groups: tuple[Group, ...] = ()
    tenant: str | None = None
    model: str | None = None


@dataclass(frozen=True, slots=True)
class Total:
    groups: tuple[str | None, ...]  # a value for each of the selection's; None is no key, or no user
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    cost: Decimal
    device_seconds: float


def read_totals(connection: Connection, selection: Selection, limit: int) -> list[Total]:
    """The first `limit` totals, in the order of their groups. A group without requests has none."""
    rows = union_all(*_parts(selection)).subquery()
    groups = [rows.c[name] for name in selection.groups]
    sums = [cast(func.sum(rows.c[name]), BigInteger) for name in SUMS]
    query = select(*groups, *sums).group_by(*groups).having(sums[0] > 0).order_by(*groups).limit(limit)
    return [
        Total(
            tuple([str(value) or None for value in values]),
            requests,
            prompt,
            cached,
            output,
            tables.join_cost(micros, picos),
            device_micros / 1e6,
        )
        for *values, requests, prompt, cached, output, micros, picos, device_micros in connection.execute(
            query
        )
    ]


def midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def next_month(day: date) -> date:
    return (day.replace(day=1) + 31 * _DAY).replace(day=1)


def _parts(selection: Selection) -> Iterator[Select[Any]]:
    """Queries that cover the period once, each from the smallest table that can answer it."""
    start, end = selection.start, selection.end
    first = start.date() if start == midnight(start.date()) else start.date() + _DAY
    last = end.date()  # the whole days are those from `first` up to this one
    if first > last:
        yield _from_records(selection, start, end)
        return
    if start < midnight(first):
        yield _from_records(selection, start, midnight(first))
    if midnight(last) < end:
        yield _from_records(selection, midnight(last), end)
    first_month, last_month = first if first.day == 1 else next_month(first), last.replace(day=1)
    if "user" not in selection.groups:
        yield _from_totals(selection, tables.by_day, first, last)
    elif "day" in selection.groups or first_month >= last_month:
        yield _from_totals(selection, tables.by_user_day, first, last)
    else:
        yield _from_totals(selection, tables.by_user_month, first_month, last_month)
        for days in ((first, first_month), (last_month, last)):
            if days[0] < days[1]:
                yield _from_totals(selection, tables.by_user_day, *days)


def _from_totals(selection: Selection, table: Table, first: date, last: date) -> Select[Any]:
    query = _select(selection, table, table.c.day, table.c.requests)
    return query.where(table.c.day >= first, table.c.day < last)


def _from_records(selection: Selection, start: datetime, end: datetime) -> Select[Any]:
    """The two times are within one day."""
    query = _select(selection, records, literal(start.date(), Date), literal(1))
    return query.where(records.c.time >= start, records.c.time < end)


def _select(
    selection: Selection, table: Table, day: ColumnElement[date], requests: ColumnElement[int]
) -> Select[Any]:
    groups = [
        (day if name == "day" else table.c["end_user" if name == "user" else name]).label(name)
        for name in selection.groups
    ]
    filters = {"tenant": selection.tenant, "model": selection.model}
    query: Select[Any] = select().add_columns(
        *groups, requests.label("requests"), *(table.c[name] for name in AMOUNTS)
    )
    return query.where(*(table.c[name] == value for name, value in filters.items() if value is not None))
