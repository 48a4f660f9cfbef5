"""Batches in the database: what the API reads and changes, and what a run records under its lease.

A line's result is stored as parts of the output or the error file, numbered after the line. So the files are
in the input's order, and a run that takes over can tell from them which lines are answered.
"""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal

from sqlalchemy import Connection, delete, func, insert, select, update

from model_runtime.errors import InvalidRequest
from serve_app.accounting.store.batch_tables import batches, file_parts, files
from serve_app.accounting.store.turns import TenantTurns
from serve_app.batches.errors import Conflict, NotFound
from serve_app.batches.files import KEEP_S, PART_BYTES, File, check_room, find_file, lock_files
from serve_app.batches.results import Result, Stop
from serve_app.batches.rows import Cursor, Page, is_id, new_id, now, read_page

MAX_OPEN_BATCHES = 100  # for each tenant
WINDOW_S = 24 * 3600
LEASE_S = 15

Status = Literal["validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"]

_PARTS_PER_LINE = 2**16
_OPEN = batches.c.ended_at.is_(None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    id: str
    tenant: str
    key_id: str | None
    endpoint: str
    status: Status = "validating"
    input_file_id: str
    output_file_id: str
    error_file_id: str
    total: int
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    created_at: int
    expires_at: int
    keep_output_s: int
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    ended_at: int | None = None
    labels: dict[str, str] | None
    error_code: str | None = None
    error_message: str | None = None
    lease_owner: str | None = None
    lease_until: int = 0


class LeaseLost(Exception):
    """Another run has taken the batch over."""


class BatchStore:
    """Every method may raise DatabaseUnavailable. Those of a run can then be called again."""

    def __init__(self, turns: TenantTurns) -> None:
        self._turns = turns

    async def create(
        self,
        tenant: str,
        *,
        key_id: str | None,
        endpoint: str,
        input_file_id: str,
        labels: dict[str, str] | None,
        keep_output_s: int,
        max_bytes: int,
    ) -> Batch:
        def write(connection: Connection) -> Batch:
            lock_files(connection, tenant)
            source = find_file(connection, tenant, input_file_id, "input_file_id")
            if source.purpose != "batch":
                raise InvalidRequest("That file holds a batch's results, not requests.", "input_file_id")
            num_open = connection.scalar(select(func.count()).where(batches.c.tenant == tenant, _OPEN)) or 0
            if num_open >= MAX_OPEN_BATCHES:
                message = f"{MAX_OPEN_BATCHES} of your batches have not ended, which is the limit."
                raise InvalidRequest(message, code="too_many_batches")
            check_room(connection, tenant, max_bytes, new_files=2)
            batch = Batch(
                id=new_id("batch_"),
                tenant=tenant,
                key_id=key_id,
                endpoint=endpoint,
                input_file_id=source.id,
                output_file_id=new_id("file-"),
                error_file_id=new_id("file-"),
                total=source.num_lines,
                created_at=(created_at := now()),
                expires_at=created_at + WINDOW_S,
                keep_output_s=keep_output_s,
                labels=labels,
            )
            connection.execute(insert(batches).values(asdict(batch)))
            for role, file_id in (("output", batch.output_file_id), ("error", batch.error_file_id)):
                file = File(
                    id=file_id,
                    tenant=tenant,
                    purpose="batch_output",
                    filename=f"{batch.id}_{role}.jsonl",
                    created_at=created_at,
                    expires_at=batch.expires_at,
                )
                connection.execute(insert(files).values(asdict(file)))
            return batch

        return await self._turns.write(tenant, write)

    async def get(self, tenant: str, batch_id: str) -> Batch:
        return await self._turns.read(tenant, lambda connection: _find(connection, tenant, batch_id))

    async def list(self, tenant: str, cursor: Cursor) -> Page[Batch]:
        query = select(batches).where(batches.c.tenant == tenant)
        page = await self._turns.read(tenant, partial(read_page, table=batches, query=query, cursor=cursor))
        return Page([Batch(**row) for row in page.items], page.has_more)

    async def cancel(self, tenant: str, batch_id: str) -> Batch:
        def write(connection: Connection) -> Batch:
            lock_files(connection, tenant)
            batch = _find(connection, tenant, batch_id)
            if batch.status in ("cancelling", "cancelled"):
                return batch
            if batch.ended_at:
                raise Conflict(f"The batch has already ended, as {batch.status}.", code="batch_ended")
            return _change(connection, batch, status="cancelling", cancelling_at=now())

        return await self._turns.write(tenant, write)

    async def claimable(self) -> Sequence[tuple[str, str]]:
        """Tenants and ids of batches whose turn it is, and that nobody runs.

        A tenant's batches run one at a time, oldest first. Those that only need closing have their own line.
        """
        closing = (batches.c.status == "cancelling") | (batches.c.expires_at <= now())
        firsts = select(func.min(batches.c.id)).where(_OPEN).group_by(batches.c.tenant, closing)
        query = select(batches.c.tenant, batches.c.id).where(
            batches.c.id.in_(firsts), batches.c.lease_until <= now()
        )
        rows = await self._turns.read("", lambda connection: connection.execute(query).all())
        return [(row.tenant, row.id) for row in rows]

    async def claim(self, tenant: str, batch_id: str) -> Batch | None:
        """Take the lease, unless another process was quicker."""

        def write(connection: Connection) -> Batch | None:
            lock_files(connection, tenant)
            batch = _find(connection, tenant, batch_id)
            if batch.ended_at or batch.lease_until > now():
                return None
            if batch.status == "validating":
                _change(connection, batch, status="in_progress", in_progress_at=now())
            return _change(connection, batch, lease_owner=secrets.token_hex(8), lease_until=now() + LEASE_S)

        return await self._turns.write(tenant, write)

    async def answered_lines(self, batch: Batch) -> set[int]:
        return await self._turns.read(batch.tenant, lambda connection: _answered(connection, batch))

    async def record(self, batch: Batch, results: Sequence[Result], max_bytes: int) -> tuple[Batch, bool]:
        """Store results and renew the lease. Also tells whether the tenant's storage is now full."""

        def write(connection: Connection) -> tuple[Batch, bool]:
            current = _leased(connection, batch)
            # A call that timed out may yet have been committed.
            stored = _answered(connection, batch, [result.line for result in results]) if results else set()
            counts: Counter[str] = Counter()
            for file_id, count in ((batch.output_file_id, "completed"), (batch.error_file_id, "failed")):
                new = [r for r in results if r.line not in stored and r.ok == (count == "completed")]
                _append(connection, file_id, new)
                counts[count] += len(new)
                for result in new:
                    counts.update(result.tokens)
            totals = {name: getattr(current, name) + count for name, count in counts.items()}
            current = _change(connection, current, lease_until=now() + LEASE_S, **totals)
            used = select(func.sum(files.c.num_bytes)).where(files.c.tenant == batch.tenant)
            return current, bool(results) and (connection.scalar(used) or 0) >= max_bytes

        return await self._turns.write(batch.tenant, write)

    async def end(self, batch: Batch, stop: Stop | None) -> None:
        """Offer the batch's files, once every line is recorded. `stop` tells why some lines did not run."""

        def write(connection: Connection) -> None:
            current = _leased(connection, batch)
            for file_id, count in (
                (batch.output_file_id, current.completed),
                (batch.error_file_id, current.failed),
            ):
                this = files.c.id == file_id
                offer = {"visible": True, "created_at": now(), "expires_at": now() + batch.keep_output_s}
                connection.execute(
                    update(files).where(this).values(offer) if count else delete(files).where(this)
                )
            status = "cancelled" if current.cancelling_at else stop.status if stop else "completed"
            error = (
                {"error_code": stop.code, "error_message": stop.message}
                if stop and status == "failed"
                else {}
            )
            _change(connection, current, status=status, ended_at=now(), lease_owner=None, **error)

        await self._turns.write(batch.tenant, write)

    async def release(self, batch: Batch) -> None:
        """Let another process take the batch over at once."""
        mine = (batches.c.id == batch.id) & (batches.c.lease_owner == batch.lease_owner)
        statement = update(batches).where(mine).values(lease_owner=None, lease_until=0)
        await self._turns.write(batch.tenant, lambda connection: connection.execute(statement))

    async def delete_old(self) -> None:
        """Forget batches once their files cannot exist any more."""
        statement = delete(batches).where(batches.c.ended_at < now() - KEEP_S)
        await self._turns.write("", lambda connection: connection.execute(statement))


def _find(connection: Connection, tenant: str, batch_id: str) -> Batch:
    query = select(batches).where(batches.c.id == batch_id, batches.c.tenant == tenant)
    if not is_id(batch_id) or (row := connection.execute(query).mappings().first()) is None:
        raise NotFound("batch", batch_id)
    return Batch(**row)


def _change(connection: Connection, batch: Batch, **values: object) -> Batch:
    statement = update(batches).where(batches.c.id == batch.id).values(values).returning(batches)
    return Batch(**connection.execute(statement).mappings().one())


def _leased(connection: Connection, batch: Batch) -> Batch:
    """The batch as it is now, locked. Raises LeaseLost."""
    lock_files(connection, batch.tenant)
    current = _find(connection, batch.tenant, batch.id)
    if current.lease_owner != batch.lease_owner:
        raise LeaseLost
    return current


def _answered(connection: Connection, batch: Batch, among: Sequence[int] = ()) -> set[int]:
    number = file_parts.c.number
    query = select(number).where(file_parts.c.file_id.in_([batch.output_file_id, batch.error_file_id]))
    if among:
        query = query.where(number.in_([line * _PARTS_PER_LINE for line in among]))
    return {found // _PARTS_PER_LINE for found in connection.scalars(query)}


def _append(connection: Connection, file_id: str, results: Sequence[Result]) -> None:
    parts = [
        {
            "file_id": file_id,
            "number": result.line * _PARTS_PER_LINE + start // PART_BYTES,
            "content": result.text[start : start + PART_BYTES],
        }
        for result in results
        for start in range(0, len(result.text), PART_BYTES)
    ]
    if parts:
        connection.execute(insert(file_parts), parts)
        grown = {
            "num_bytes": files.c.num_bytes + sum(len(result.text) for result in results),
            "num_lines": files.c.num_lines + len(results),
        }
        connection.execute(update(files).where(files.c.id == file_id).values(grown))
