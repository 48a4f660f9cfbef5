"""What is set aside of budgets, what rate limits are owed, and the tenants and keys made over HTTP."""

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, Table, Text

from serve_app.accounting.store import usage_tables
from serve_app.accounting.store.schema import UtcTime, metadata

# A row for each try of each open request that has a budget. Costs are decimals, written out.
holds = Table(
    "budget_holds",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("request_id", Text, nullable=False, index=True),
    Column("failovers", Integer, nullable=False),
    Column("tenant", Text, nullable=False, index=True),
    Column("key", Text, nullable=False, index=True),
    Column("number", Integer, nullable=False),  # of the ask that last changed it
    Column("tokens", BigInteger, nullable=False),
    Column("cost", Text, nullable=False),
    Column("spent_tokens", BigInteger, nullable=False),
    Column("spent_cost", Text, nullable=False),
    # Unix times
    Column("renewed", Double, nullable=False),
    Column("deadline", Double, nullable=False),
)
Index("ix_usage_by_day_key", usage_tables.by_day.c.key, usage_tables.by_day.c.day)

# The levels of the ledger's buckets, for its successor.
buckets = Table(
    "rate_buckets",
    metadata,
    Column("account", Text, primary_key=True),
    Column("requests_per_minute", BigInteger),
    Column("tokens_per_minute", BigInteger),
    Column("spent_requests", Double, nullable=False),
    Column("spent_tokens", Double, nullable=False),
    Column("saved", Double, nullable=False),  # Unix time
)

# `settings` are written as in a tenants file.
tenants = Table(
    "tenants", metadata, Column("name", Text, primary_key=True), Column("settings", JSON, nullable=False)
)
keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False, index=True),
    Column("settings", JSON, nullable=False),  # with the key's hash
    Column("created", UtcTime, nullable=False),
)
revocations = Table(
    "key_revocations",
    metadata,
    Column("key_id", Text, primary_key=True),  # of `keys`, of the tenants file or of --api-key
    Column("time", UtcTime, nullable=False),
)
# Each change to the three tables above adds a row, so the highest id is their version.
audit = Table(
    "audit_events",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("time", UtcTime, nullable=False),
    Column("actor_tenant", Text, nullable=False),
    Column("actor_key", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("tenant", Text, nullable=False, index=True),
    Column("key", Text),
    Column("before", JSON),
    Column("after", JSON),
)
