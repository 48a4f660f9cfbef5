"""Split a model's text into reasoning, content and tool calls as it arrives.

The result does not depend on where the text was cut into deltas, so a stream equals the whole response.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Literal

from serve_app.generation.chat.arguments import read_arguments
from serve_app.generation.chat.formats import (
    CHANNEL,
    END,
    HARMONY,
    HARMONY_THOUGHT,
    MESSAGE,
    RECIPIENT,
    START,
    THINK,
    CallFormat,
    ThoughtFormat,
    escaped,
    lenient_regex,
)
from serve_app.generation.chat.reader import LOOKAHEAD, Malformed, Piece, PieceKind, Reader, Reading
from serve_app.generation.chat.schemas import ArgumentTypes
from serve_app.generation.chat.tools import NAME_CHARACTERS, TOOL_NAME

Thinking = Literal["never", "may", "begun"]  # "begun": the prompt ends inside a thought


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What an answer may consist of."""

    thinking: Thinking = "never"
    calls: CallFormat | None = None
    text_before_calls: bool = True
    thought: ThoughtFormat = THINK
    types: Mapping[str, ArgumentTypes] = field(default_factory=dict)  # by tool, for tagged arguments

    @property
    def has_channels(self) -> bool:
        """Whether the reply begins with a Harmony header."""
        return self.thought == HARMONY_THOUGHT and self.thinking == "may"


class ReplyParser:
    """One choice's parser. A call that is cut off before its arguments is dropped."""

    def __init__(self, shape: ReplyShape) -> None:
        self.ends_with_call = False  # and that call is complete
        self._shape = shape
        self._reader = Reader()
        self._steps = self._read()

    def feed(self, text: str, ended: bool) -> list[Piece]:
        """The new pieces, with neighbours of one kind joined."""
        reader = self._reader
        reader.pieces = []
        # In slices, since the reader copies its pending text at each step.
        for start in range(0, len(text) or 1, LOOKAHEAD):
            reader.pending += text[start : start + LOOKAHEAD]
            reader.ended = ended and start + LOOKAHEAD >= len(text)
            next(self._steps)
        pieces: list[Piece] = []
        for kind, group in groupby(reader.pieces, key=itemgetter(0)):
            run = list(group)
            pieces += run if kind == "call" else [(kind, "".join(text for _, text in run))]
        return pieces

    def _read(self) -> Reading[None]:
        try:
            yield from self._messages() if self._shape.has_channels else self._reply()
        except Malformed:
            self.ends_with_call = False
        yield from self._reader.emit_rest("content")

    def _reply(self) -> Reading[None]:
        reader, shape, form = self._reader, self._shape, self._shape.calls
        thinks = shape.thinking == "begun"
        if shape.thinking == "may" and (thinks := (yield from reader.starts_with(shape.thought.opener))):
            reader.pending = reader.pending.lstrip().removeprefix(shape.thought.opener)
        if thinks:
            yield from reader.skip_space()
            yield from reader.emit_until(shape.thought.closer, "reasoning_content")
            yield from reader.skip_space()
        if form and (yield from self._text_until_calls(form)):
            yield from self._calls(form)

    def _text_until_calls(self, form: CallFormat) -> Reading[bool]:
        """Consumes the opener. False if all that remains is text."""
        reader = self._reader
        if form.bare and (yield from self._starts_bare_call(form)):
            return True
        if not form.opener:
            return False
        if not self._shape.text_before_calls and not (yield from reader.starts_with(form.opener)):
            return False
        yield from reader.emit_until(form.opener, "content")
        return True

    def _starts_bare_call(self, form: CallFormat) -> Reading[bool]:
        reader = self._reader
        if not (yield from reader.starts_with(form.after_opener[0])):
            return False
        opening = lenient_regex(form.parts(form.after_opener))
        while not re.match(opening, text := reader.pending[:LOOKAHEAD].lstrip()):
            # The opening has at most 7 quotation marks: {"type": "function", "name": "
            if reader.ended or len(reader.pending) >= LOOKAHEAD or text.count('"') >= 7:
                return False
            yield
        return True

    def _calls(self, form: CallFormat) -> Reading[None]:
        after_name = lenient_regex(form.parts(form.after_name)) or f"(?=[^{NAME_CHARACTERS}])"
        before_name = form.after_opener
        while True:
            head = rf"\s*{lenient_regex(form.parts(before_name))}\s*(?P<name>{TOOL_NAME}){after_name}"
            yield from self._call((yield from self._reader.match(head))["name"], form)
            before_name = form.after_arguments + (form.separator or form.opening)

    def _call(self, name: str, form: CallFormat) -> Reading[None]:
        self._reader.emit("call", name)
        self.ends_with_call = False
        yield from read_arguments(self._reader, form, self._shape.types.get(name, ArgumentTypes()))
        self.ends_with_call = True

    def _messages(self) -> Reading[None]:
        """Harmony: the analysis channel is reasoning, and a message with a recipient is a call."""
        reader = self._reader
        begun: set[PieceKind] = set()
        while (yield from reader.starts_with(CHANNEL, START, RECIPIENT.strip())):
            header = (yield from reader.match(f"(?s:.*?){escaped(MESSAGE)}"))[0]
            recipient = re.search(f"{escaped(RECIPIENT.strip())}({TOOL_NAME})", header)
            if recipient and self._shape.calls:
                yield from self._call(recipient[1], HARMONY)
                yield from reader.match(f"(?s:.*?)(?={escaped(START)})")
                continue
            kind: PieceKind = "reasoning_content" if f"{CHANNEL}analysis" in header else "content"
            reader.emit(kind, "\n\n" if kind in begun else "")
            begun.add(kind)
            yield from reader.emit_until(END, kind)
