"""Tenants' files, kept in the database in parts, so that every ingress has them and none holds one whole."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, replace
from functools import partial

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, or_, select, update

from model_runtime.errors import InvalidRequest
from serve_app.accounting.background import run_to_end
from serve_app.accounting.store.batch_tables import batches, file_parts, files
from serve_app.accounting.store.locks import lock
from serve_app.accounting.store.turns import TenantTurns
from serve_app.batches.errors import Conflict, NotFound, StorageFull
from serve_app.batches.lines import MAX_LINES
from serve_app.batches.outages import patiently
from serve_app.batches.rows import Cursor, Page, is_id, new_id, now, read_page
from serve_app.config.server import ServerConfig
from serve_app.tenants.caller import Caller

MAX_FILE_BYTES = 200 * 2**20
MAX_FILES = 10_000  # for each tenant
PART_BYTES = 256 * 1024
KEEP_S = 30 * 86400

_UPLOAD_IDLE_S = 3600  # an upload that a killed ingress left is deleted this long after its last part
_PARTS_PER_QUERY = 512
_DELETE_BYTES = 4 * 2**20  # in one transaction, which on SQLite holds up every other writer

_IN_USE = exists().where(
    batches.c.ended_at.is_(None),
    batches.c.tenant == files.c.tenant,
    or_(*(batches.c[f"{role}_file_id"] == files.c.id for role in ("input", "output", "error"))),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class File:
    id: str
    tenant: str
    purpose: str
    filename: str
    num_bytes: int = 0
    num_lines: int = 0
    created_at: int
    expires_at: int
    visible: bool = False


class FileStore:
    """Every method may raise DatabaseUnavailable."""

    def __init__(self, turns: TenantTurns) -> None:
        self._turns = turns

    async def get(self, tenant: str, file_id: str) -> File:
        return await self._turns.read(tenant, lambda connection: find_file(connection, tenant, file_id))

    async def list(self, tenant: str, purpose: str | None, cursor: Cursor) -> Page[File]:
        query = select(files).where(_offered_to(tenant), *([files.c.purpose == purpose] if purpose else []))
        page = await self._turns.read(tenant, lambda connection: read_page(connection, files, query, cursor))
        return Page([File(**row) for row in page.items], page.has_more)

    async def content(self, tenant: str, file_id: str, *, patient: bool = False) -> AsyncIterator[bytes]:
        """The bytes of a file that the caller has found. Raises NotFound if it is deleted meanwhile.

        If `patient`, it waits while the database is down.
        """

        def read(connection: Connection, after: int) -> tuple[bytes, int | None]:
            if not connection.scalar(select(files.c.visible).where(files.c.id == file_id)):
                raise NotFound("file", file_id)
            if (last := _last_part_within(connection, file_id, after, PART_BYTES)) is None:
                return b"", None
            number = file_parts.c.number
            query = select(file_parts.c.content).where(
                file_parts.c.file_id == file_id, number > after, number <= last
            )
            return b"".join(connection.scalars(query.order_by(number))), last

        after: int | None = -1
        while after is not None:
            attempt = partial(self._turns.read, tenant, partial(read, after=after))
            piece, after = await (patiently(attempt) if patient else attempt())
            if piece:
                yield piece

    @contextlib.asynccontextmanager
    async def upload(self, tenant: str, max_bytes: int) -> AsyncIterator["Upload"]:
        """A new file, which is deleted again unless it is finished within the block."""
        upload = Upload(self._turns, tenant, max_bytes)
        try:
            await upload.begin()
            yield upload
        finally:
            if not upload.file.visible:
                await run_to_end(self._purge(tenant, upload.file.id))

    async def delete(self, tenant: str, file_id: str) -> None:
        def hide(connection: Connection) -> None:
            lock_files(connection, tenant)
            find_file(connection, tenant, file_id)
            if connection.scalar(select(files.c.id).where(files.c.id == file_id, _IN_USE)):
                raise Conflict(
                    "A batch that has not ended reads this file. Cancel it first.", code="file_in_use"
                )
            connection.execute(update(files).where(files.c.id == file_id).values(visible=False, expires_at=0))

        await self._turns.write(tenant, hide)
        await self._purge(tenant, file_id)

    async def delete_expired(self) -> None:
        query = select(files.c.tenant, files.c.id).where(files.c.expires_at <= now(), ~_IN_USE).limit(100)
        while expired := await self._turns.read("", lambda connection: connection.execute(query).all()):
            for tenant, file_id in expired:
                await self._purge(tenant, file_id)

    async def _purge(self, tenant: str, file_id: str) -> None:
        def delete_some(connection: Connection) -> bool:
            if (last := _last_part_within(connection, file_id, -1, _DELETE_BYTES)) is None:
                connection.execute(delete(files).where(files.c.id == file_id))
                return False
            connection.execute(update(files).where(files.c.id == file_id).values(visible=False, expires_at=0))
            connection.execute(
                delete(file_parts).where(file_parts.c.file_id == file_id, file_parts.c.number <= last)
            )
            return True

        while await self._turns.write(tenant, delete_some):
            pass


class Upload:
    """A file that is being written. Its parts count against the tenant's storage as they come."""

    def __init__(self, turns: TenantTurns, tenant: str, max_bytes: int) -> None:
        self._turns, self._max_bytes, self._numbers = turns, max_bytes, itertools.count()
        self.file = File(
            id=new_id("file-"),
            tenant=tenant,
            purpose="batch",
            filename="",
            created_at=now(),
            expires_at=now() + _UPLOAD_IDLE_S,
        )

    async def begin(self) -> None:
        def write(connection: Connection) -> None:
            lock_files(connection, self.file.tenant)
            check_room(connection, self.file.tenant, self._max_bytes, new_files=1)
            connection.execute(insert(files).values(asdict(self.file)))

        await self._turns.write(self.file.tenant, write)

    async def add(self, part: bytes, num_lines: int) -> None:
        """`part` has at most PART_BYTES, and `num_lines` lines end in it. Raises at a limit."""
        number, file = next(self._numbers), self.file
        file = replace(
            file,
            num_bytes=file.num_bytes + len(part),
            num_lines=file.num_lines + num_lines,
            expires_at=now() + _UPLOAD_IDLE_S,
        )
        if file.num_bytes > MAX_FILE_BYTES:
            raise InvalidRequest(f"The file is over {MAX_FILE_BYTES // 2**20} MiB.", "file", "file_too_large")
        if file.num_lines > MAX_LINES:
            raise InvalidRequest(f"The file has more than {MAX_LINES:,} requests.", "file", "too_many_lines")

        def write(connection: Connection) -> None:
            lock_files(connection, file.tenant)
            check_room(connection, file.tenant, self._max_bytes, new_bytes=len(part))
            connection.execute(insert(file_parts).values(file_id=file.id, number=number, content=part))
            _save(connection, file)

        await self._turns.write(file.tenant, write)
        self.file = file

    async def finish(self, filename: str, keep_s: int) -> File:
        if not self.file.num_lines:
            raise InvalidRequest("The file is empty.", "file", "empty_file")
        file = replace(self.file, filename=filename, expires_at=self.file.created_at + keep_s, visible=True)
        await self._turns.write(file.tenant, lambda connection: _save(connection, file))
        self.file = file
        return file


def storage_bytes(config: ServerConfig, caller: Caller | None) -> int:
    return ((caller and caller.limits.file_storage_mb) or config.file_storage_mb) * 2**20


def lock_files(connection: Connection, tenant: str) -> None:
    """Make writers of one tenant's files and batches take turns, on all ingresses."""
    lock(connection, [f"files {tenant}"])


def find_file(connection: Connection, tenant: str, file_id: str, param: str | None = None) -> File:
    query = select(files).where(files.c.id == file_id, _offered_to(tenant))
    if not is_id(file_id) or (row := connection.execute(query).mappings().first()) is None:
        raise NotFound("file", file_id, param)
    return File(**row)


def check_room(
    connection: Connection, tenant: str, max_bytes: int, *, new_files: int = 0, new_bytes: int = 1
) -> None:
    """Raises StorageFull."""
    totals = select(func.count(), func.coalesce(func.sum(files.c.num_bytes), 0))
    num_files, num_bytes = connection.execute(totals.where(files.c.tenant == tenant)).one()
    if num_files + new_files > MAX_FILES:
        raise StorageFull(f"{MAX_FILES:,} files")
    if num_bytes + new_bytes > max_bytes:
        raise StorageFull(f"{max_bytes // 2**20:,} MiB")


def _offered_to(tenant: str) -> ColumnElement[bool]:
    return (files.c.tenant == tenant) & files.c.visible & (files.c.expires_at > now())


def _save(connection: Connection, file: File) -> None:
    mine = (files.c.id == file.id) & (files.c.expires_at > now())
    if not connection.execute(update(files).where(mine).values(asdict(file))).rowcount:
        raise InvalidRequest("The upload paused for too long.", "file")


def _last_part_within(connection: Connection, file_id: str, after: int, num_bytes: int) -> int | None:
    """The number of the part at which about `num_bytes` have gone by, counting from behind part `after`."""
    number = file_parts.c.number
    query = select(number, func.length(file_parts.c.content)).where(
        file_parts.c.file_id == file_id, number > after
    )
    last = None
    for last, size in connection.execute(query.order_by(number).limit(_PARTS_PER_QUERY)).all():  # noqa: B007
        if (num_bytes := num_bytes - size) <= 0:
            break
    return last
