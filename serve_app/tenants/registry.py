"""The tenants in force, kept up to date with their file."""

import hmac
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from serve_app.config.yaml_files import FileError, read_bytes
from serve_app.tenants.file import DEFAULT_TENANT, Key, Tenant, parse_tenants
from serve_app.tenants.keys import as_hash, hash_key

logger = logging.getLogger(__name__)

POLL_S = 1.0
_REREAD_S = 0.1
_INDEX_CHARACTERS = 16  # "sha256:" and 9 digits


class TenantSnapshot:
    """One version of the tenants. Never changed, so any thread may read it."""

    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self.tenants = tenants
        self._index: dict[str, list[tuple[str, Key]]] = {}
        self.keys: dict[str, tuple[str, Key]] = {}  # each key and its tenant, by the key's id
        for name, tenant in tenants.items():
            for key in tenant.keys:
                self.keys[key.id] = (name, key)
                self._index.setdefault(key.hash[:_INDEX_CHARACTERS], []).append((name, key))

    def find(self, secret: str) -> tuple[str, Key] | None:
        """Look a key up by the start of its hash, and then compare the whole hash in constant time."""
        digest = hash_key(secret)
        for name, key in self._index.get(digest[:_INDEX_CHARACTERS], ()):
            if hmac.compare_digest(key.hash, digest):
                return name, key
        return None


class TenantRegistry:
    """Joins the tenants file and `--api-key`. A broken file raises FileError at first; later it is ignored.

    A thread compares the file's content, not its times or inode, and so sees every way of replacing it,
    Kubernetes' symlink swap included.
    """

    def __init__(self, path: str | Path | None, api_keys: Sequence[str], poll_s: float = POLL_S) -> None:
        self.needs_keys = path is not None or bool(api_keys)
        self.file_ok = True
        self._api_keys = tuple(Key(hash=as_hash(key)) for key in api_keys)
        self._closed = threading.Event()
        if path is None:
            self.snapshot = TenantSnapshot({DEFAULT_TENANT: Tenant(keys=self._api_keys, admin=True)})
            return
        content = read_bytes(path)
        self.snapshot = self._parse(content, path)
        arguments = (path, content, poll_s)
        threading.Thread(target=self._watch, args=arguments, name="tenants-file", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _parse(self, content: bytes, path: str | Path) -> TenantSnapshot:
        tenants = dict(parse_tenants(content, str(path)).tenants)
        if self._api_keys:
            default = tenants.get(DEFAULT_TENANT, Tenant())
            tenants[DEFAULT_TENANT] = default.model_copy(update={"keys": default.keys + self._api_keys})
        return TenantSnapshot(tenants)

    def _watch(self, path: str | Path, known: bytes | str, poll_s: float) -> None:
        while not self._closed.wait(poll_s):
            content = _content_or_problem(path)
            if content == known:
                continue
            # Read it twice, since a half-written file may well be valid.
            if self._closed.wait(_REREAD_S) or content != _content_or_problem(path):
                continue
            known = content
            try:
                if isinstance(content, str):
                    raise FileError(content)
                self.snapshot = self._parse(content, path)
            except FileError as error:
                logger.error("Keeping the last good tenants: %s", str(error).replace("\n", "; "))
                self.file_ok = False
            else:
                logger.info("Read %d tenants from %s", len(self.snapshot.tenants), path)
                self.file_ok = True


def _content_or_problem(path: str | Path) -> bytes | str:
    try:
        return read_bytes(path)
    except FileError as error:
        return str(error)
