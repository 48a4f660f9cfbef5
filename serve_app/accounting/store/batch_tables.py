"""Tenants' files, and the batches that read and write them. Ids sort by the time of their making."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Index, Integer, LargeBinary, Table, Text

from serve_app.accounting.store.schema import metadata

TOKEN_COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")

# All times here are Unix seconds, as in the API.
files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("tenant", "purpose", "filename")),
    *(Column(name, BigInteger, nullable=False) for name in ("num_bytes", "num_lines", "created_at")),
    Column("expires_at", BigInteger, nullable=False, index=True),
    Column("visible", Boolean, nullable=False),  # false while it is being written or deleted
    Index("ix_files_tenant", "tenant", "id"),
)

file_parts = Table(
    "file_parts",
    metadata,
    Column("file_id", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True, autoincrement=False),  # gives the order, and may have gaps
    Column("content", LargeBinary, nullable=False),
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("tenant", "endpoint", "status")),
    Column("key_id", Text),
    *(Column(name, Text, nullable=False) for name in ("input_file_id", "output_file_id", "error_file_id")),
    *(Column(name, Integer, nullable=False) for name in ("total", "completed", "failed")),
    *(Column(name, BigInteger, nullable=False) for name in TOKEN_COUNTS),
    *(Column(name, BigInteger, nullable=False) for name in ("created_at", "expires_at", "keep_output_s")),
    *(Column(name, BigInteger) for name in ("in_progress_at", "cancelling_at")),
    Column("ended_at", BigInteger, index=True),
    Column("labels", JSON(none_as_null=True)),  # the API's `metadata`
    *(Column(name, Text) for name in ("error_code", "error_message")),
    # The run that may write the batch's results, and when another may take over.
    Column("lease_owner", Text),
    Column("lease_until", BigInteger, nullable=False),
    Index("ix_batches_tenant", "tenant", "id"),
)
