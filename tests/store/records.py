"""Usage records for tests, and the plain sums that reports must equal."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from sqlalchemy import select

from serve_app.accounting.store.usage_reads import Total
from serve_app.accounting.store.usage_tables import records
from serve_app.accounting.store.usage_writes import as_usage, store_records
from serve_app.accounting.usage import Usage

NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC)
ALWAYS = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC))


def usage(request_id="r", **fields):
    given = {"tenant": "acme", "key_name": None, "model": "chat", "replica": "a", "stop_reason": "eos"}
    return Usage(request_id=request_id, **given | fields)


def random_usage(rng, request_id):
    """Within 40 days of NEW_YEAR, and often at midnight or just before it."""
    offset_s = rng.choice([0, -0.001, rng.randrange(86400)])
    return usage(
        request_id,
        time=NEW_YEAR + timedelta(days=rng.randint(-40, 40), seconds=offset_s),
        tenant=rng.choice(["acme", "zeta"]),
        model=rng.choice(["chat", "embed"]),
        key_id=rng.choice([None, "k1", "k2"]),
        user=rng.choice([None, "ann", "'; DROP TABLE usage_records; --", "李"]),
        prompt_tokens=rng.randrange(2**32),
        cached_tokens=rng.randrange(100),
        output_tokens=rng.randrange(100),
        cost=Decimal(rng.randrange(10**19)).scaleb(-12),
        device_seconds=rng.randrange(10**7) / 1e6,
        failovers=rng.randrange(3),
        complete=rng.random() < 0.7,
    )


def store(database, *usages):
    with database.transaction(write=True, timeout_s=60) as connection:
        return store_records(connection, usages)


def stored(database):
    with database.transaction(write=False, timeout_s=60) as connection:
        return {row["request_id"]: as_usage(row) for row in connection.execute(select(records)).mappings()}


def plain_totals(usages, selection):
    groups = defaultdict(list)
    for each in usages:
        values = {"tenant": each.tenant, "model": each.model, "key": each.key_id, "user": each.user}
        values["day"] = each.time.date().isoformat()
        wanted = selection.tenant in (None, each.tenant) and selection.model in (None, each.model)
        if wanted and selection.start <= each.time < selection.end:
            groups[tuple(values[name] for name in selection.groups)].append(each)
    return {
        Total(
            values,
            len(members),
            sum(each.prompt_tokens for each in members),
            sum(each.cached_tokens for each in members),
            sum(each.output_tokens for each in members),
            sum(each.cost or 0 for each in members),
            round(sum(each.device_seconds for each in members), 6),
        )
        for values, members in groups.items()
    }
