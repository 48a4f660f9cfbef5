"""Time `GET /v1/usage` on a month of records, on SQLite and on PostgreSQL.

    python -m benchmarks.usage_reports [--records 10000000] [--databases sqlite postgresql]

The database itself makes up the records and sums them into the totals, since the server would take
far longer to store them. Each full report is checked against a scan of the records.
"""

import argparse
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import httpx
from sqlalchemy import text

from serve_app.accounting.store.database import Database
from serve_app.accounting.store.usage_reads import midnight
from serve_app.accounting.store.usage_tables import AMOUNTS, SUMS, join_cost
from serve_app.accounting.store.usage_writes import MAX_BATCH, store_records
from serve_app.accounting.usage import Usage
from serve_app.config.server import ModelConfig, ServerConfig
from tests.databases import running_postgres
from tests.local_server import local_server
from tests.release.models import write_models

TENANTS, KEYS, USERS, MODELS = 100, 500, 10_000, 3  # a user has one key, and uses every model every day
REPEATS = 5
LIMIT_S = 1.0
_PATIENCE_S = 3600.0

_NUMBERS = {
    "sqlite": "WITH RECURSIVE s(n) AS (SELECT {0} UNION ALL SELECT n+1 FROM s WHERE n < {1}) SELECT n FROM s",
    "postgresql": "SELECT generate_series({0}::bigint, {1}) AS n",
}
_TIME = {
    "sqlite": "datetime({0}, 'unixepoch') || '.000000'",
    "postgresql": "to_timestamp({0})",
}


def fill(database: Database, days: list[date], num_records: int) -> None:
    sums = ", ".join(f"sum({name})" for name in SUMS)
    for index, day in enumerate(days):
        first, end = (num_records * i // len(days) for i in (index, index + 1))
        with database.transaction(write=True, timeout_s=_PATIENCE_S) as connection:
            dialect = connection.dialect.name
            moment = _TIME[dialect].format(
                f"{midnight(day).timestamp():.0f} + (n - {first}) * 86400 / {end - first}"
            )
            connection.execute(
                text(
                    "INSERT INTO usage_records (request_id, time, tenant, model, key, end_user, failovers, "
                    f"complete, stop_reason, shifts, {', '.join(AMOUNTS)}) "
                    f"SELECT 'chatcmpl-00000000' || (1000000000000000 + n), {moment}, "
                    f"'t' || (n % {TENANTS}), 'm' || (n % {MODELS}), 'k' || (n % {KEYS}), "
                    f"'u' || (n % {USERS}), 0, true, 'eos', 0, "
                    "n % 997, n % 499, n % 307, n % 1009, n % 999983, n % 100003 "
                    f"FROM ({_NUMBERS[dialect].format(first, end - 1)}) AS numbers"
                )
            )
            connection.execute(
                text(
                    f"INSERT INTO usage_by_user_day SELECT '{day}', tenant, end_user, model, key, count(*), "
                    f"{', '.join(f'sum({name})' for name in AMOUNTS)} FROM usage_records "
                    f"WHERE time >= {_TIME[dialect].format(int(midnight(day).timestamp()))} "
                    "GROUP BY tenant, end_user, model, key"
                )
            )
    with database.transaction(write=True, timeout_s=_PATIENCE_S) as connection:
        for table, label, groups in (
            ("usage_by_day", "", "day, tenant, model, key"),
            ("usage_by_user_month", f"'{days[0]}', ", "tenant, end_user, model, key"),
        ):
            summed = f"SELECT {label}{groups}, {sums} FROM usage_by_user_day GROUP BY {groups}"
            connection.execute(text(f"INSERT INTO {table} {summed}"))
        if dialect == "postgresql":  # which autovacuum would have done during the month
            connection.execute(text("ANALYZE"))


def scan(database: Database) -> tuple[int, Decimal]:
    with database.transaction(write=False, timeout_s=_PATIENCE_S) as connection:
        query = "SELECT count(*), sum(cost_micros), sum(cost_picos) FROM usage_records"
        count, micros, picos = connection.execute(text(query)).one()
    return count, join_cost(int(micros), int(picos))


def time_reports(client: httpx.Client, days: list[date], expected: tuple[int, Decimal]) -> float:
    """Print each report's median time, and return the longest of those for the whole month."""
    month = f"from={days[0]}&to={days[-1]}"
    whole = ("tenant", "tenant,model,key", "tenant,model,day", "tenant,user", "tenant,user&format=csv")
    reports = {f"group_by={groups}": month for groups in whole}
    reports["group_by=tenant,model,key,user,day&tenant=t7"] = month
    reports["group_by=tenant, noon to noon"] = f"from={days[0]}T12:00:00Z&to={days[-1]}T12:00:00Z"
    reports["group_by=tenant,user, days 1 to 15"] = f"from={days[0]}&to={days[14]}"
    slowest_s = 0.0
    for name, period in reports.items():
        times = []
        for _ in range(REPEATS):
            began = time.perf_counter()
            response = client.get(f"/v1/usage?{period}&{name.partition(', ')[0]}").raise_for_status()
            times.append(time.perf_counter() - began)
        rows = response.text.splitlines()[1:] if "csv" in name else response.json()["data"]
        if period == month:
            slowest_s = max(slowest_s, statistics.median(times))
            if "&" not in name:
                found = sum(row["requests"] for row in rows), sum(Decimal(row["cost"]) for row in rows)
                assert found == expected, f"{name} gave {found}, and the records hold {expected}"
        print(f"  {name:46} {len(rows):7,} rows  {statistics.median(times):6.3f} s (first {times[0]:.3f})")
    return slowest_s


def write_rate(database: Database) -> float:
    """Records a second that the server's own code adds to the full database."""
    usages = [
        Usage(
            request_id=f"chatcmpl-{secrets.token_hex(12)}",
            tenant=f"t{n % TENANTS}",
            key_name=None,
            key_id=f"k{n % KEYS}",
            user=f"u{n % USERS}",
            model=f"m{n % MODELS}",
            replica="a",
            output_tokens=n,
            stop_reason="eos",
        )
        for n in range(10 * MAX_BATCH)
    ]
    began = time.perf_counter()
    for start in range(0, len(usages), MAX_BATCH):
        with database.transaction(write=True, timeout_s=_PATIENCE_S) as connection:
            store_records(connection, usages[start : start + MAX_BATCH])
    return len(usages) / (time.perf_counter() - began)


@contextmanager
def empty_database(kind: str) -> Iterator[str]:
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/slotwise.db"
    else:
        with running_postgres() as server:
            yield server.new_database()


def measure(url: str, model: Path, num_records: int) -> float:
    last = datetime.now(UTC).date().replace(day=1) - timedelta(days=1)
    days = [last.replace(day=day) for day in range(1, last.day + 1)]
    with closing(Database(url)) as database:
        began = time.perf_counter()
        fill(database, days, num_records)
        filled = time.perf_counter()
        expected = scan(database)
        print(
            f"  made in {filled - began:.0f} s; one scan of them takes {time.perf_counter() - filled:.2f} s"
        )
        config = ServerConfig(models=[ModelConfig(model=str(model))], database=url)
        with local_server(config) as server, httpx.Client(base_url=server.url, timeout=60) as client:
            slowest_s = time_reports(client, days, expected)
        print(f"  one writer stores {write_rate(database):,.0f} more records a second")
    return slowest_s


def main() -> int:
    kinds = ["sqlite", "postgresql"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--databases", nargs="+", choices=kinds, default=kinds)
    arguments = parser.parse_args()
    slowest_s = 0.0
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        for kind in arguments.databases:
            print(f"{kind}, {arguments.records:,} records", flush=True)
            with empty_database(kind) as url:
                slowest_s = max(slowest_s, measure(url, Path(folder) / "encoder", arguments.records))
    print(f"The slowest report for the whole month took {slowest_s:.3f} s; the aim is {LIMIT_S:g} s.")
    return int(slowest_s > LIMIT_S)


if __name__ == "__main__":
    raise SystemExit(main())
