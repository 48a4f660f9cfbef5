"""Tenants, keys and budgets."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "budget_holds",
        sa.Column("holder", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False, index=True) for name in ("request_id", "tenant", "key")),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("failovers", "number")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("tokens", "spent_tokens")),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("cost", "spent_cost")),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("renewed", "deadline")),
    )
    op.create_index("ix_usage_by_day_key", "usage_by_day", ["key", "day"])
    op.create_table(
        "rate_buckets",
        sa.Column("account", sa.Text, primary_key=True),
        *(sa.Column(name, sa.BigInteger) for name in ("requests_per_minute", "tokens_per_minute")),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("spent_requests", "spent_tokens", "saved")),
    )
    op.create_table(
        "tenants",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("settings", sa.JSON, nullable=False),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False, index=True),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "key_revocations",
        sa.Column("key_id", sa.Text, primary_key=True),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "audit_events",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("actor_tenant", "actor_key", "action")),
        sa.Column("tenant", sa.Text, nullable=False, index=True),
        sa.Column("key", sa.Text),
        *(sa.Column(name, sa.JSON) for name in ("before", "after")),
    )
