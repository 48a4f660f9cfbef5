"""A tier in a folder, which outlasts the process: FOLDER/v1/MODEL-N/TENANT/KEY.

Each part after `v1` is a hash. N counts the replicas of one model that use the folder at once. A file holds
one block or state as the backend lays it out, and then a CRC-32 of its own name and that content.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import zlib
from functools import lru_cache
from hashlib import sha256
from itertools import count
from pathlib import Path

import numpy as np

from model_runtime.engine.kv.fair_lru import FairLru
from model_runtime.engine.kv.offload.tiers import Bytes, Name
from model_runtime.request import Share
from model_runtime.status import CacheTier

logger = logging.getLogger(__name__)

VERSION = "v1"
_CHECKSUM_BYTES = 4


@lru_cache(maxsize=4096)
def _hashed(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class FolderTier:
    kind: CacheTier = "disk"

    def __init__(self, folder: Path, max_bytes: int, model: str, identity: str) -> None:
        """`identity` is all else that a block's content depends on. Raises OSError."""
        self._root, self._max_bytes, self._identity = folder / VERSION, max_bytes, sha256(identity.encode())
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._root.mkdir(0o700, exist_ok=True)
        if self._root.stat().st_uid != os.getuid():
            raise PermissionError(f"{self._root} belongs to another user")
        self._root.chmod(0o700)
        self._folder, self._lock = self._claim(_hashed(model))
        self._files = FairLru[str]()  # as TENANT/KEY
        self._has_warned = False
        # Files of other weights or kernels match no key, and so are evicted in their turn.
        for _, size, path in sorted((*_age_and_size(path), path) for path in self._folder.glob("*/*")):
            self._files.add(f"{path.parent.name}/{path.name}", Share(path.parent.name), size)
        self._make_room()

    def __contains__(self, name: Name) -> bool:
        return self._file(name) in self._files

    def touch(self, name: Name, owner: Share) -> bool:
        if (file := self._file(name)) not in self._files:
            return False
        try:
            os.utime(self._folder / file)  # so that the order of eviction survives a restart
        except OSError:
            self._remove(file)
            return False
        self._files.touch(file, Share(_hashed(owner.tenant), owner.weight))
        return True

    def put(self, name: Name, owner: Share, content: Bytes) -> None:
        file = self._file(name)
        self._files.add(file, Share(_hashed(owner.tenant), owner.weight), len(content) + _CHECKSUM_BYTES)
        self._make_room()
        if file not in self._files:
            return
        try:
            (self._folder / file).parent.mkdir(0o700, exist_ok=True)
            with open(
                self._folder / file, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as out:
                out.writelines((content.data, _checksum(file, content)))
        except OSError as error:
            self._remove(file)
            if not self._has_warned:
                logger.warning("Blocks cannot be written to %s: %s", self._folder, error)
            self._has_warned = True
        else:
            self._has_warned = False

    def get(self, name: Name, size_bytes: int) -> Bytes | None:
        if (file := self._file(name)) not in self._files:
            return None
        with contextlib.suppress(OSError):
            stored = np.fromfile(self._folder / file, np.uint8, size_bytes + _CHECKSUM_BYTES)
            if stored[size_bytes:].tobytes() == _checksum(file, stored[:size_bytes]):
                return stored[:size_bytes]
            logger.warning("%s is damaged, so its tokens are computed again", self._folder / file)
        self._remove(file)
        return None

    def drop(self, tenant: str) -> None:
        """Also from the parts of replicas and models that no longer run. Raises OSError."""
        for file in self._files.of_tenant(_hashed(tenant)):
            self._files.remove(file)
        for folder in self._root.glob(f"*/{_hashed(tenant)}"):
            shutil.rmtree(folder, ignore_errors=True)  # another replica may be doing the same
        if (self._folder / _hashed(tenant)).exists():
            raise OSError(f"cannot empty {self._folder / _hashed(tenant)}")

    def close(self) -> None:
        os.close(self._lock)

    def _claim(self, model: str) -> tuple[Path, int]:
        """The model's first part that no running replica has locked."""
        for number in count():
            folder = self._root / f"{model}-{number}"
            folder.mkdir(0o700, exist_ok=True)
            lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(lock)
        return folder, lock

    def _file(self, name: Name) -> str:
        key = self._identity.copy()
        key.update(name.key + name.pool.encode())
        return f"{_hashed(name.tenant)}/{key.hexdigest()}"

    def _make_room(self) -> None:
        while self._files.size > self._max_bytes:
            self._unlink(self._files.evict())

    def _remove(self, file: str) -> None:
        self._files.remove(file)
        self._unlink(file)

    def _unlink(self, file: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / file).unlink()


def _age_and_size(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_mtime_ns, stat.st_size


def _checksum(file: str, content: Bytes) -> bytes:
    return zlib.crc32(content.data, zlib.crc32(file.encode())).to_bytes(_CHECKSUM_BYTES, "little")
