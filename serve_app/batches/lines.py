"""Split a batch's input file into numbered lines as its parts go by."""

import codecs
import re
from dataclasses import dataclass

MAX_LINES = 50_000
MAX_LINE_BYTES = 8 * 2**20  # as for any request's body

_TEXT = re.compile(rb"\S")


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # as an editor shows it: from 1, and counting blank lines
    text: bytes  # cut to one byte over MAX_LINE_BYTES


class LineSplitter:
    """Gives the lines that are not blank."""

    def __init__(self) -> None:
        self._number, self._begun, self._first = 1, bytearray(), True

    def feed(self, part: bytes) -> list[Line]:
        """The lines that end in `part`."""
        lines: list[Line] = []
        position = 0
        if self._first:
            part, self._first = part.removeprefix(codecs.BOM_UTF8), False
        while True:
            if not self._begun:  # one search passes any number of blank lines
                start = found.start() if (found := _TEXT.search(part, position)) else len(part)
                self._number += part.count(b"\n", position, start)
                position = start
            end = part.find(b"\n", position)
            self._begun += part[position : len(part) if end < 0 else end]
            del self._begun[MAX_LINE_BYTES + 1 :]
            if end < 0:
                return lines
            lines.append(Line(self._number, bytes(self._begun)))
            self._begun.clear()
            position = end

    def finish(self) -> list[Line]:
        """The last line, if no line break ends it."""
        return self.feed(b"\n")
