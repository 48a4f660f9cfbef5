"""Packed weights on disk, mapped: replicas on one node share them, and a restart skips the packing.

A file is its sections, a JSON index of them, and a trailer. It is only a cache: whatever fails its checksum
or has another layout version is packed again.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import json
import logging
import mmap
import os
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from slotwise_kernels.cpu.cache_folder import cache_root, using
from slotwise_kernels.cpu.packing import Section
from slotwise_kernels.cpu.records import address_of

logger = logging.getLogger(__name__)

LAYOUT_VERSION = 4  # raise it with any change to the layouts, `packing`, `sections` or `outliers`
_TRAILER = struct.Struct("<QQI")  # layout version, offset of the index, CRC-32 of all before the trailer
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


def prefer_huge_pages(memory: mmap.mmap) -> None:
    """Ask for huge pages. With small ones, a tenth of the time to read the weights is address translation."""
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)


class PackedWeights:
    def __init__(self, file: IO[bytes], offsets: dict[str, int]) -> None:
        # The mapping keeps this lock for as long as it lives, which tells the cache that the file is in use.
        fcntl.flock(file, fcntl.LOCK_SH)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        prefer_huge_pages(memory)
        self._bytes = np.frombuffer(memory, np.uint8)
        self._offsets = offsets
        self.size_bytes = len(memory)

    def address(self, name: str) -> int:
        """0 for a section that the model lacks."""
        return address_of(self._bytes) + self._offsets[name] if name in self._offsets else 0

    def text(self, name: str) -> str | None:
        """A section from `sections.text_section`."""
        return ctypes.string_at(self.address(name)).decode() if name in self._offsets else None

    def integers(self, name: str, count: int) -> list[int]:
        """A section of int64 values."""
        return list(map(int, np.frombuffer(self._bytes, np.int64, count, self._offsets[name])))


def _write(file: IO[bytes], sections: Iterable[Section]) -> dict[str, int]:
    offsets, checksum, written = {}, 0, 0
    pending = bytearray()  # written in multiples of a huge page, so that the page cache can use huge pages

    def flush(size: int) -> None:
        nonlocal checksum, written
        piece = pending[:size]
        del pending[:size]
        checksum, written = zlib.crc32(piece, checksum), written + size
        file.write(piece)

    for name, pieces in sections:
        pending += bytes(-len(pending) % _ALIGNMENT)
        offsets[name] = written + len(pending)
        for piece in pieces:
            pending += piece.data
            flush(len(pending) // _HUGE_PAGE * _HUGE_PAGE)
    index_offset = written + len(pending)
    pending += json.dumps(offsets).encode()
    flush(len(pending))
    file.write(_TRAILER.pack(LAYOUT_VERSION, index_offset, checksum))
    file.flush()
    return offsets


def _read_index(file: IO[bytes]) -> dict[str, int] | None:
    """None unless the file is whole and current."""
    end = file.seek(0, os.SEEK_END) - _TRAILER.size
    if end <= 0:
        return None
    file.seek(end)
    version, index_offset, expected = _TRAILER.unpack(file.read())
    if version != LAYOUT_VERSION or index_offset >= end:
        return None
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        prefer_huge_pages(memory)
        with memoryview(memory) as view:
            checksum = zlib.crc32(view[:end])
        try:
            return dict(json.loads(memory[index_offset:end])) if checksum == expected else None
        except ValueError:  # the checksum does not cover the trailer's offset
            return None


def _open_or_build(path: Path, pack: Callable[[], Iterable[Section]]) -> PackedWeights:
    with using(path.with_suffix(".lock")):
        if path.exists():
            with path.open("rb") as cached:
                if offsets := _read_index(cached):
                    return PackedWeights(cached, offsets)
            logger.warning("%s is damaged or outdated; packing the weights again", path)
        # Others may have the old file mapped, so it is replaced and never rewritten.
        partial = path.with_suffix(".partial")
        try:
            with partial.open("w+b") as file:
                packed = PackedWeights(file, _write(file, pack()))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return packed


def cache_path(key: str) -> Path:
    """The name includes the layout version, since two releases share the folder during an update."""
    return (
        cache_root() / "weights" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}-{LAYOUT_VERSION}.packed"
    )


def load_packed(key: str | None, pack: Callable[[], Iterable[Section]]) -> PackedWeights:
    """The sections of `pack()`, from the cache if `key` is there. With no key, nothing is cached."""
    if key is not None:
        try:
            return _open_or_build(cache_path(key), pack)
        except OSError as error:
            logger.warning(
                "cannot cache packed weights (%s); set SLOTWISE_CACHE_DIR to a writable folder", error
            )
    with tempfile.TemporaryFile() as file:
        return PackedWeights(file, _write(file, pack()))
