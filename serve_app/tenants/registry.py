"""The tenants in force, kept up to date with their file and the database."""

import hmac
import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from serve_app.accounting.budgets import Budget
from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.config.yaml_files import FileError, parse_document, read_bytes
from serve_app.tenants.checks import check_for_server, hashes_left
from serve_app.tenants.file import DEFAULT_TENANT, Key, Tenant
from serve_app.tenants.keys import as_hash, hash_key
from serve_app.tenants.stored import RevocationsCopy, Stored, read_stored

logger = logging.getLogger(__name__)

POLL_S = 0.5
_REREAD_S = 0.1
_INDEX_CHARACTERS = 16  # "sha256:" and 9 digits


class TenantSnapshot:
    """One version of the tenants. Never changed, so any thread may read it.

    `configured` are those of the file and of `--api-key`. They hide a stored tenant of the same name.
    """

    def __init__(self, configured: Mapping[str, Tenant], stored: Stored) -> None:
        self.configured, self.stored = configured, stored
        self.tenants = {**stored.tenants, **configured}
        self._index: dict[str, list[tuple[str, Key]]] = {}
        self.keys: dict[str, tuple[str, Key]] = {}  # each valid key and its tenant, by the key's id
        for name in self.tenants:
            for key in self.keys_of(name):
                self.keys[key.id] = (name, key)
                self._index.setdefault(key.hash[:_INDEX_CHARACTERS], []).append((name, key))

    def keys_of(self, name: str) -> list[Key]:
        """Those that are not revoked. Stored keys outlast a tenant that leaves the file, but open nothing."""
        own = self.configured[name].keys if name in self.configured else ()
        return [key for key in (*own, *self.stored.keys.get(name, ())) if key.id not in self.stored.revoked]

    def find(self, secret: str) -> tuple[str, Key] | None:
        """Look a key up by the start of its hash, and then compare the whole hash in constant time."""
        digest = hash_key(secret)
        for name, key in self._index.get(digest[:_INDEX_CHARACTERS], ()):
            if hmac.compare_digest(key.hash, digest):
                return name, key
        return None

    @cached_property
    def budgets(self) -> list[Budget]:
        of_tenants = [budget for name, tenant in self.tenants.items() for budget in tenant.budgets(name)]
        return of_tenants + [each for name, key in self.keys.values() for each in key.budgets(name, key.id)]


class TenantRegistry:
    """Joins the tenants file, `--api-key` and the database. Raises FileError if the file is broken at first.

    One thread compares the file's content, not its times or inode, and so sees every way of replacing it,
    Kubernetes' symlink swap included. Another asks the database for its newest audit event.
    """

    def __init__(
        self,
        path: str | Path | None,
        api_keys: Sequence[str],
        poll_s: float = POLL_S,
        database: Database | None = None,
        model_names: Collection[str] | None = None,
    ) -> None:
        self.needs_keys = path is not None or bool(api_keys)
        self.on_revocation: Callable[[], None] = lambda: None
        self.file_errors: list[str] = []  # for which the file is being ignored
        self.file_warnings: list[str] = []
        self.database_ok = True
        self.knows_stored = True  # false until the database has answered once
        self._path, self._database, self._model_names = path, database, model_names
        self._api_keys = tuple(Key(hash=as_hash(key)) for key in api_keys)
        self._closed = threading.Event()
        self._replacing, self._reading = threading.Lock(), threading.Lock()
        self.snapshot = TenantSnapshot({DEFAULT_TENANT: Tenant(keys=self._api_keys, admin=True)}, Stored())
        if path is not None:
            self._content: bytes | str = read_bytes(path)  # or why it could not be read
            self._load_file(self._content)
            self._repeat(self._poll_file, poll_s, "tenants-file")
        if database and self.needs_keys:
            self._copy = RevocationsCopy(database)
            self._replace(stored=Stored(revoked=self._copy.read()))
            self.knows_stored = False
            self.refresh()
            self._repeat(self.refresh, poll_s, "tenants-database")

    @property
    def file_ok(self) -> bool:
        return not self.file_errors

    def refresh(self) -> None:
        """Read the database's changes. Blocks. If it does not answer, what is known stays in force."""
        assert self._database is not None
        with self._reading:
            before = self.snapshot.stored
            try:
                with self._database.transaction(write=False) as connection:
                    stored = read_stored(connection, before if self.knows_stored else Stored())
            except DatabaseUnavailable as error:
                if self.database_ok:
                    logger.error("Keeping the last known tenants and keys, since %s", error)
                self.database_ok = False
                return
            if stored is not before:
                self._replace(stored=stored)
            self.database_ok = self.knows_stored = True
            if stored is not before and stored.revoked != before.revoked:
                self.on_revocation()
                self._copy.write(stored.revoked)

    def close(self) -> None:
        self._closed.set()

    def _repeat(self, poll: Callable[[], None], period_s: float, name: str) -> None:
        def run() -> None:
            while not self._closed.wait(period_s):
                try:
                    poll()
                except Exception:  # if this thread ended, no later revocation would be seen
                    logger.exception("Could not look for changes to the tenants")

        threading.Thread(target=run, name=name, daemon=True).start()

    def _replace(self, configured: Mapping[str, Tenant] | None = None, stored: Stored | None = None) -> None:
        with self._replacing:
            old = self.snapshot
            self.snapshot = TenantSnapshot(
                old.configured if configured is None else configured, stored or old.stored
            )

    def _load_file(self, content: bytes) -> None:
        document, has_database = parse_document(content, str(self._path)), self._database is not None
        self._last_good, self.file_warnings = check_for_server(
            document, self._model_names, has_database=has_database
        )
        self._use_file(self._last_good)
        for warning in self.file_warnings:
            logger.warning("%s", warning)

    def _use_file(self, tenants: dict[str, Tenant]) -> None:
        if self._api_keys:
            default = tenants.get(DEFAULT_TENANT, Tenant())
            default = default.model_copy(update={"keys": default.keys + self._api_keys})
            tenants = tenants | {DEFAULT_TENANT: default}
        self._replace(configured=tenants)

    def set_model_names(self, names: Collection[str]) -> None:
        """The file's lists of models are checked again at the next poll."""
        self._model_names, self._content = names, b"\0"

    def _poll_file(self) -> None:
        assert self._path is not None
        content = _content_or_problem(self._path)
        if content == self._content:
            return
        # Read it twice, since a half-written file may well be valid.
        if self._closed.wait(_REREAD_S) or content != _content_or_problem(self._path):
            return
        self._content = content
        try:
            if isinstance(content, str):
                raise FileError(content)
            self._load_file(content)
        except FileError as error:
            logger.error("Keeping the last good tenants: %s", str(error).replace("\n", "; "))
            if isinstance(content, bytes) and (hashes := hashes_left(content)) is not None:
                self._drop_keys_but(hashes)
            self.file_errors = str(error).splitlines()
        else:
            logger.info("Read %d tenants from %s", len(self._last_good), self._path)
            self.file_errors = []

    def _drop_keys_but(self, hashes: set[str]) -> None:
        """A key that has left the file stops working, whatever else is wrong with the file."""
        tenants = {}
        for name, tenant in self._last_good.items():
            kept = tuple(key for key in tenant.keys if key.hash in hashes)
            if dropped := len(tenant.keys) - len(kept):
                logger.warning("Refusing %d of the keys of %s, which the file no longer has", dropped, name)
            tenants[name] = tenant.model_copy(update={"keys": kept})
        self._use_file(tenants)


def _content_or_problem(path: str | Path) -> bytes | str:
    try:
        return read_bytes(path)
    except FileError as error:
        return str(error)
