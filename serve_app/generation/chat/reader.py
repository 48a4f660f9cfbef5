"""Read text that is still arriving. A parser is a generator that yields whenever it needs more text."""

import re
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

PieceKind = Literal["reasoning_content", "content", "call", "arguments"]  # a call's text is its name
Piece = tuple[PieceKind, str]

# The most characters that are looked at without being consumed. It keeps the cost of a reply linear.
LOOKAHEAD = 1024


class Malformed(Exception):
    """What had to come next did not come within LOOKAHEAD characters."""


class Reader:
    """The text that is not yet parsed, and the pieces made of the rest.

    No result depends on where the text was cut into deltas. A method that waits for something that never
    comes does not return.
    """

    def __init__(self) -> None:
        self.pending = ""
        self.ended = False
        self.pieces: list[Piece] = []

    def emit(self, kind: PieceKind, text: str) -> None:
        if text:
            self.pieces.append((kind, text))

    def take(self, length: int) -> str:
        text, self.pending = self.pending[:length], self.pending[length:]
        return text

    def skip_space(self) -> Reading[None]:
        """Returns once there is something else to read."""
        while not (text := self.pending.lstrip()):
            self.pending = ""
            yield
        self.pending = text

    def match(self, regex: str) -> Reading[re.Match[str]]:
        """Consume a match, which more text must not be able to lengthen."""
        while not (match := re.match(regex, self.pending[:LOOKAHEAD])):
            if len(self.pending) >= LOOKAHEAD:
                raise Malformed
            yield
        self.take(match.end())
        return match

    def starts_with(self, *markers: str) -> Reading[bool]:
        """Whether a marker comes next, after any whitespace. Consumes nothing."""
        while not (text := self.pending[:LOOKAHEAD].lstrip()).startswith(markers):
            is_final = self.ended or len(self.pending) >= LOOKAHEAD
            if is_final or not any(marker.startswith(text) for marker in markers):
                return False
            yield
        return True

    def copy_until(self, marker: str, write: Callable[[str], None], *, trim: bool = False) -> Reading[None]:
        """Write the text before `marker`, with `trim` less the whitespace at its end, and consume both."""
        spaces: list[str] = []  # held back, since the marker may follow them

        def write_trimmed(text: str) -> None:
            if visible := text.rstrip() if trim else text:
                write("".join(spaces) + visible)
                spaces.clear()
            spaces.append(text[len(visible) :])

        while (start := self.pending.find(marker)) < 0:
            if self.ended:
                write("".join(spaces) + self.take(len(self.pending)))
                spaces.clear()
            else:  # hold back what may be the marker's start
                held = next(n for n in range(len(marker) - 1, -1, -1) if self.pending.endswith(marker[:n]))
                write_trimmed(self.take(len(self.pending) - held))
            yield
        write_trimmed(self.take(start + len(marker))[:start])

    def emit_until(self, marker: str, kind: PieceKind) -> Reading[None]:
        return self.copy_until(marker, lambda text: self.emit(kind, text), trim=True)

    def emit_rest(self, kind: PieceKind) -> Reading[None]:
        while True:
            self.emit(kind, self.take(len(self.pending)))
            yield
