"""The folder that keeps compiled kernels and packed weights: where it is, its locks, and its size limit.

An entry is a folder in `kernels/`, or the files in `weights/` that share a stem. Each has a lock file, whose
time of change tells when the entry was last used.
"""

import contextlib
import fcntl
import logging
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

DEFAULT_MAX_GB = 50.0


def cache_root() -> Path:
    """Holds compiled kernels and packed weights; all of it can be deleted."""
    if chosen := os.environ.get("SLOTWISE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slotwise"


def max_bytes() -> float:
    text = os.environ.get("SLOTWISE_CACHE_MAX_GB") or str(DEFAULT_MAX_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    logger.warning("SLOTWISE_CACHE_MAX_GB must be a number of 0 or more, not %r; nothing is removed", text)
    return math.inf


@contextlib.contextmanager
def using(lock: Path) -> Iterator[None]:
    """Hold an entry's lock, so that replicas which start together build it once. Then trim the folder."""
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # else the entry was removed while this process waited
                os.utime(file.fileno())
                yield
                _trim()
                return


def _trim() -> None:
    """Remove the entries that were used longest ago until the rest fit the limit, except those in use."""
    root, entries = cache_root(), []
    # The patterns match only names that we make, since the user may have chosen a folder with other files.
    for pattern in (f"kernels/{'[0-9a-f]' * 16}/lock", f"weights/{'[0-9a-f]' * 24}-*.lock"):
        for lock in root.glob(pattern):
            with contextlib.suppress(OSError):  # another process has just removed it
                entries.append((lock.stat().st_mtime, lock, sum(f.stat().st_size for f in _files(lock))))
    excess_bytes = sum(size for _, _, size in entries) - max_bytes()
    for _, lock, size in sorted(entries):
        if excess_bytes <= 0:
            return
        with contextlib.suppress(OSError):  # it is in use, or not ours to remove
            _remove(lock)
            excess_bytes -= size


def _files(lock: Path) -> list[Path]:
    paths = lock.parent.glob(f"{lock.stem}.*") if lock.suffix else lock.parent.rglob("*")
    return [path for path in paths if path.is_file()]


def _remove(lock: Path) -> None:
    """Raises BlockingIOError if a process holds the entry's lock, or has its weights mapped."""
    with contextlib.ExitStack() as held:
        for path in _files(lock):
            fcntl.flock(held.enter_context(path.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        for path in sorted(_files(lock), key=lock.__eq__):  # the lock goes last
            path.unlink()
        if not lock.suffix:
            shutil.rmtree(lock.parent)
