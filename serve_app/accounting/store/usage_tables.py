"""A row for each request, and running totals from which reports are read."""

from decimal import Decimal

from sqlalchemy import BigInteger, Boolean, Column, Date, Double, Index, Integer, Table, Text

from serve_app.accounting.store.schema import UtcTime, metadata

# SQLite has no decimals, and 64 bits of 10^-12 would overflow at nine million. So a cost is two integers,
# which are summed separately: its millionths, and the remainder in 10^-12.
AMOUNTS = ("prompt_tokens", "cached_tokens", "output_tokens", "cost_micros", "cost_picos", "device_micros")
SUMS = ("requests", *AMOUNTS)


def split_cost(cost: Decimal) -> tuple[int, int]:
    return divmod(int(cost.scaleb(12)), 10**6)


def join_cost(micros: int, picos: int) -> Decimal:
    return Decimal(micros * 10**6 + picos).scaleb(-12)


records = Table(
    "usage_records",
    metadata,
    Column("request_id", Text, primary_key=True),
    Column("time", UtcTime, nullable=False, index=True),
    # Where there is no key or user, these hold the empty string, since they are part of the totals' keys.
    *(Column(name, Text, nullable=False) for name in ("tenant", "model", "key", "end_user")),
    *(Column(name, BigInteger, nullable=False) for name in AMOUNTS),
    Column("failovers", Integer, nullable=False),
    Column("complete", Boolean, nullable=False),  # false if this is what a killed replica had noted so far
    Column("stop_reason", Text, nullable=False),
    Column("shifts", BigInteger, nullable=False),
    *(Column(name, Text) for name in ("key_name", "client_request_id", "adapter", "replica")),
    Column("duration_s", Double),
)


def _totals(name: str, *groups: str) -> Table:
    return Table(
        name,
        metadata,
        Column("day", Date, primary_key=True),
        *(Column(group, Text, primary_key=True) for group in groups),
        *(Column(amount, BigInteger, nullable=False) for amount in SUMS),
        Index(f"ix_{name}_tenant", "tenant", "day"),
        sqlite_with_rowid=False,
    )


# Users can be as many as requests, so only reports that ask for them read the tables that have them.
by_day = _totals("usage_by_day", "tenant", "model", "key")
by_user_day = _totals("usage_by_user_day", "tenant", "end_user", "model", "key")
by_user_month = _totals("usage_by_user_month", "tenant", "end_user", "model", "key")  # `day` is the first
