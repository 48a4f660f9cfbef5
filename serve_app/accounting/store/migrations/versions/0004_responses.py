"""Stored responses."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False, index=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("end_offset", "memory_bytes")),
        *(sa.Column(name, sa.LargeBinary, nullable=False) for name in ("response", "history")),
        sa.Index("ix_responses_tenant", "tenant", "end_offset"),
    )
