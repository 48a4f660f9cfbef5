"""Parse a JSON text of any shape without holding the GIL for long.

The parser holds it until it is done, which would stall every stream for a text with a million values. Such a
text is parsed by a child process, which runs this module, and the result is unpickled a frame at a time.
"""

import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from pydantic_core import from_json

from model_runtime.errors import InvalidRequest

MAX_NESTING = 64
MAX_CONTAINERS = 2**19

# Up to these, the parser needs no more than about 10 ms.
_PLAIN_BYTES = 2**20
_PLAIN_OBJECT_BYTES = 8 * 2**20

_SLICE_BYTES = 256 * 1024

# An escaped backslash, a whole surrogate pair, or half of one.
_ESCAPES = re.compile(r"\\(?:\\|u(?i:d[89ab]..)\\u(?i:d[c-f]..)|(?P<lone>u(?i:d[89a-f][0-9a-f]{2})))")


def object_bytes(text: bytes | bytearray) -> int:
    """About the most memory that the values in `text` take as Python objects, apart from their characters.

    Signs within strings count too, since a tool call's arguments are JSON within a string.
    """
    return 64 * _count(text, b",:") + 96 * _count_openings(text)


def is_bulky(text: bytes | bytearray) -> bool:
    return len(text) > _PLAIN_BYTES or object_bytes(text) > _PLAIN_OBJECT_BYTES


def parse(text: bytes | bytearray) -> Any:
    """Parse UTF-8 JSON. NaN and Infinity are let through, so that validation can name their field."""
    too_deep = InvalidRequest(f"The body nests deeper than {MAX_NESTING} levels.")
    openings = _count_openings(text)
    if openings > MAX_CONTAINERS and _count_openings(_without_strings(text)) > MAX_CONTAINERS:
        raise InvalidRequest(f"The body holds more than {MAX_CONTAINERS} lists and objects.")
    try:
        value = from_json(_without_lone_surrogates(text.decode("utf-8-sig")))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if openings > MAX_NESTING and _nests_too_deeply(value):
        raise too_deep
    return value


def _without_lone_surrogates(text: str) -> str:
    """JavaScript writes half a pair when it cuts a string within an emoji. That half becomes U+FFFD."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPES.sub(lambda escape: "\\ufffd" if escape["lone"] else escape[0], text)


def parse_in_child(
    text: bytes | bytearray, between_frames: Callable[[], None], charge: Callable[[float], None]
) -> Any:
    """As `parse`. `charge` is told the child's processor time."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # so that Ctrl-C does not reach it
    ) as child:
        assert child.stdin and child.stdout
        try:
            with child.stdin:
                child.stdin.write(text)
            used_s, complaint = pickle.load(child.stdout)
            charge(used_s)
            if complaint:
                raise InvalidRequest(complaint)
            return pickle.load(_FrameReader(child.stdout, between_frames))
        finally:
            child.kill()


@dataclass(frozen=True, slots=True)
class _FrameReader:
    """The unpickler calls `read` for each frame of 64 KiB, and other threads can run then."""

    file: IO[bytes]
    before_read: Callable[[], None]

    def read(self, size: int) -> bytes:
        self.before_read()
        return self.file.read(size)

    def readline(self) -> bytes:
        return self.file.readline()


def _count_openings(text: bytes | bytearray) -> int:
    return _count(text, b"[{")


def _count(text: bytes | bytearray, signs: bytes) -> int:
    """Counts a slice at a time, since each call holds the GIL."""
    starts = range(0, len(text), _SLICE_BYTES)
    return sum(text.count(sign, start, start + _SLICE_BYTES) for start in starts for sign in signs)


def _without_strings(text: bytes | bytearray) -> bytes:
    return b"".join(bytes(text).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])


def _nests_too_deeply(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for container in level
            for child in (container.values() if type(container) is dict else container)
            if type(child) is list or type(child) is dict
        ]
    return bool(level)


def _parse_for_parent() -> None:
    os.nice(5)  # a replica's threads on the same cores come first
    value, complaint = None, None
    try:
        value = parse(sys.stdin.buffer.read())
    except InvalidRequest as error:
        complaint = error.message
    pickle.dump((time.process_time(), complaint), sys.stdout.buffer)
    pickler = pickle.Pickler(sys.stdout.buffer)
    pickler.fast = True  # no table of all objects, which JSON does not need
    pickler.dump(value)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    _parse_for_parent()
