"""Files and batches."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "files",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("tenant", "purpose", "filename")),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("num_bytes", "num_lines", "created_at")
        ),
        sa.Column("expires_at", sa.BigInteger, nullable=False, index=True),
        sa.Column("visible", sa.Boolean, nullable=False),
        sa.Index("ix_files_tenant", "tenant", "id"),
    )
    op.create_table(
        "file_parts",
        sa.Column("file_id", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    texts = ("tenant", "endpoint", "status", "input_file_id", "output_file_id", "error_file_id")
    tokens = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
    times = ("created_at", "expires_at", "keep_output_s", "lease_until")
    op.create_table(
        "batches",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        *(sa.Column(name, sa.Text) for name in ("key_id", "error_code", "error_message", "lease_owner")),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("total", "completed", "failed")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in (*tokens, *times)),
        *(sa.Column(name, sa.BigInteger) for name in ("in_progress_at", "cancelling_at")),
        sa.Column("ended_at", sa.BigInteger, index=True),
        sa.Column("labels", sa.JSON),
        sa.Index("ix_batches_tenant", "tenant", "id"),
    )
