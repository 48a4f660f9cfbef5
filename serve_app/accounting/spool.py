"""Files that hold usage records until the database has them, so that killing a process loses none.

A process appends to one file, which it keeps locked. The lock goes when the process does, and any other
process of the machine may then store what the file holds. Each line is a JSON object with a `version` and:

    "usage"                       the record of a request that has ended
    "note", "deadline", "usage"   what an open request has used so far; replaces the note of that number
    "note"                        withdraws that note
"""

import contextlib
import fcntl
import json
import logging
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.accounting.lines import append_whole
from serve_app.accounting.usage import Usage

logger = logging.getLogger(__name__)

VERSION = 1
_SUFFIX = f".v{VERSION}.jsonl"  # so that a release leaves alone the files that it cannot read


def record_line(usage: Usage) -> bytes:
    return f'{{"version":{VERSION},"usage":{usage.to_json()}}}\n'.encode()


def note_line(number: int, deadline: float, usage: Usage) -> bytes:
    fields = f'"note":{number},"deadline":{json.dumps(deadline)},"usage":{usage.to_json()}'
    return f'{{"version":{VERSION},{fields}}}\n'.encode()


def withdrawal_line(number: int) -> bytes:
    return f'{{"version":{VERSION},"note":{number}}}\n'.encode()


class SpoolFile:
    """A new file, locked until it is closed. All methods raise OSError."""

    def __init__(self, folder: Path, lines: bytes) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = folder / f"{secrets.token_hex(8)}{_SUFFIX}"
        self.size_bytes = 0
        while not self._create():
            os.close(self._descriptor)
            self._path = folder / f"{secrets.token_hex(8)}{_SUFFIX}"
        try:
            self.append(lines)
        except OSError:
            self.delete()
            raise

    def _create(self) -> bool:
        """False if another process took the file for an abandoned one, in the instant before its lock."""
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        return _lock(self._descriptor)

    def append(self, lines: bytes) -> None:
        append_whole(self._descriptor, lines)
        self.size_bytes += len(lines)

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)
        self.size_bytes = 0

    def abandon(self) -> None:
        """Leave the file to whichever process finds it."""
        os.close(self._descriptor)

    def delete(self) -> None:
        try:
            self._path.unlink(missing_ok=True)
        finally:
            os.close(self._descriptor)


@dataclass(slots=True)
class Leftovers:
    """What an abandoned file holds."""

    ended: list[Usage] = field(default_factory=list)
    notes: dict[int, Usage] = field(default_factory=dict)
    deadline: float = 0.0  # by this Unix time, every request that it notes has ended


def spool_files(folder: Path) -> list[Path]:
    return list(folder.glob(f"*{_SUFFIX}"))


@contextlib.contextmanager
def take_if_abandoned(path: Path) -> Iterator[Leftovers | None]:
    """Lock and read a file. None if it is in use or gone."""
    with contextlib.ExitStack() as stack:
        leftovers = None
        with contextlib.suppress(FileNotFoundError):
            file = stack.enter_context(path.open("r+b"))
            if _lock(file.fileno()):
                leftovers = _read(file, path)
        yield leftovers


def _lock(descriptor: int) -> bool:
    """False if another holds the lock, or has deleted the file."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(descriptor).st_nlink > 0


def _read(lines: Iterator[bytes], path: Path) -> Leftovers:
    found = Leftovers()
    for number, line in enumerate(lines, 1):
        try:
            entry = json.loads(line)
            if "note" not in entry:
                found.ended.append(Usage.from_record(entry["usage"]))
            elif "usage" in entry:
                found.notes[entry["note"]] = Usage.from_record(entry["usage"])
                found.deadline = max(found.deadline, entry["deadline"])
            else:
                found.notes.pop(entry["note"], None)
        except (ValueError, KeyError, TypeError):  # as a power cut can leave it
            logger.error("Line %d of the spool file %s is damaged, and is passed over", number, path)
    return found
