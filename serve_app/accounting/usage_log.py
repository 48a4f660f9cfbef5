"""The usage log: a line of JSON for each request, in the server's log and in the file of `--usage-log`."""

import contextlib
import fcntl
import logging
import os
import time
from collections import deque
from pathlib import Path

from serve_app.accounting.lines import append_whole
from serve_app.accounting.usage import Usage
from serve_app.observability.logs import USAGE_LOGGER

logger = logging.getLogger(__name__)
records = logging.getLogger(USAGE_LOGGER)

MAX_UNWRITTEN = 100_000  # lines kept for when the file takes them again; beyond that the oldest go
_LOCK_TRIES = 20  # a millisecond apart


class UsageLog:
    """Processes may share the file, and it may be rotated. Raises OSError if it cannot be opened."""

    def __init__(self, path: str | Path | None) -> None:
        self._path = path
        self._unwritten: deque[bytes] = deque(maxlen=MAX_UNWRITTEN)
        if path:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            os.close(_open(path))
            if _ends_within_a_line(Path(path)):  # as a power cut can leave it
                self._unwritten.append(b"\n")
                self.flush()

    def write(self, usage: Usage) -> bool:
        """Returns what `flush` does."""
        line = usage.to_json()
        records.info(line)
        if self._path:
            self._unwritten.append(line.encode() + b"\n")
        return self.flush()

    def flush(self) -> bool:
        """Write the lines that the file lacks. False if it refused some, which the next call tries again."""
        if not (self._path and self._unwritten):
            return True
        try:
            descriptor = _open(self._path)
            try:
                if _lock(descriptor):
                    while self._unwritten:
                        append_whole(descriptor, self._unwritten[0])
                        self._unwritten.popleft()
            finally:
                os.close(descriptor)
        except OSError as error:
            logger.error("Usage records reach only the log, not %s: %s", self._path, error.strerror)
            return False
        return True


def _open(path: str | Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)


def _lock(descriptor: int) -> bool:
    """Give up soon, so that a process which froze while it held the lock stalls no other."""
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.001)
    return False


def _ends_within_a_line(path: Path) -> bool:
    if path.is_file():
        with contextlib.suppress(OSError), path.open("rb") as file:  # it may be empty, or not ours to read
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"
    return False
