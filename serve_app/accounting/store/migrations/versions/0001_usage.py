"""Usage records and their totals."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_AMOUNTS = ("prompt_tokens", "cached_tokens", "output_tokens", "cost_micros", "cost_picos", "device_micros")


def upgrade() -> None:
    op.create_table(
        "usage_records",
        sa.Column("request_id", sa.Text, primary_key=True),
        sa.Column("time", sa.DateTime(timezone=True), nullable=False, index=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("tenant", "model", "key", "end_user")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in _AMOUNTS),
        sa.Column("failovers", sa.Integer, nullable=False),
        sa.Column("complete", sa.Boolean, nullable=False),
        sa.Column("stop_reason", sa.Text, nullable=False),
        sa.Column("shifts", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("key_name", "client_request_id", "adapter", "replica")),
        sa.Column("duration_s", sa.Double),
    )
    for table, groups in (
        ("usage_by_day", ("tenant", "model", "key")),
        ("usage_by_user_day", ("tenant", "end_user", "model", "key")),
        ("usage_by_user_month", ("tenant", "end_user", "model", "key")),
    ):
        op.create_table(
            table,
            sa.Column("day", sa.Date, primary_key=True),
            *(sa.Column(name, sa.Text, primary_key=True) for name in groups),
            *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("requests", *_AMOUNTS)),
            sqlite_with_rowid=False,
        )
        op.create_index(f"ix_{table}_tenant", table, ["tenant", "day"])
