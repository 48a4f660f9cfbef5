"""Append to a file so that a full disk leaves no half line."""

import os


def append_whole(descriptor: int, lines: bytes) -> None:
    """Write all of `lines`, or else none and raise OSError. No other process may append meanwhile."""
    written = 0
    try:
        while written < len(lines):
            written += os.write(descriptor, lines[written:])
    except OSError:
        if written:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
        raise
