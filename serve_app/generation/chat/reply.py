"""Split a model's text into reasoning, content and tool calls as it arrives.

The result does not depend on where the text was cut into deltas, so a stream equals the whole response.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from serve_app.generation.chat.tools import TOOL_NAME, CallFormat

THINK, END_THINK = "<think>", "</think>"

Thinking = Literal["never", "may", "begun"]  # "begun": the prompt ends inside a thought
PieceKind = Literal["reasoning_content", "content", "call", "arguments"]  # a call's text is its name
Piece = tuple[PieceKind, str]

# The grammar allows no other spacing or order of keys.
_CALL_HEAD = re.compile(rf'\{{"name": "({TOOL_NAME})", "(?:arguments|parameters)": ')
_JSON_SIGN = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What an answer may consist of."""

    thinking: Thinking = "never"
    calls: CallFormat | None = None
    text_before_calls: bool = True


class ReplyParser:
    """A state machine. Each state is a method that consumes `_pending`, and is false once it needs more."""

    def __init__(self, shape: ReplyShape) -> None:
        self.ends_with_call = False  # and that call is complete
        self._shape = shape
        self._pending = ""
        self._pieces: list[Piece] = []
        self._ended = False
        self._skip_space = shape.thinking == "begun"
        self._depth, self._in_string = 0, False
        states = {"never": self._answer, "may": self._opening, "begun": self._thought}
        self._state: Callable[[], bool] = states[shape.thinking]

    def feed(self, text: str, ended: bool) -> list[Piece]:
        self._pending += text
        self._pieces, self._ended = [], ended
        while self._pending and self._step():
            pass
        return self._pieces

    def _step(self) -> bool:
        if self._skip_space:
            self._pending = self._pending.lstrip()
            self._skip_space = not self._pending
        return bool(self._pending) and self._state()

    def _opening(self) -> bool:
        opens = self._starts_with(THINK)
        if opens:
            self._pending, self._skip_space = self._pending.lstrip().removeprefix(THINK), True
        if opens is not None:
            self._state = self._thought if opens else self._answer
        return opens is not None

    def _thought(self) -> bool:
        if found := self._emit_until(END_THINK, "reasoning_content"):
            self._state, self._skip_space = self._answer, True
        return found

    def _answer(self) -> bool:
        calls = self._shape.calls
        if calls is None:
            found: bool | None = False
        elif self._shape.text_before_calls:
            found = self._emit_until(calls.opener, "content") or None
        else:
            found = self._starts_with(calls.opener)
        if found is not None:
            self._state = self._call_head if found else self._content
        return found is not None

    def _content(self) -> bool:
        self._emit("content", len(self._pending))
        return False

    def _call_head(self) -> bool:
        """Skips the punctuation around calls. A call that is cut off before its arguments is dropped."""
        if match := _CALL_HEAD.search(self._pending):
            self._pieces.append(("call", match[1]))
            self.ends_with_call = False
            self._pending, self._state = self._pending[match.end() :], self._arguments
        return match is not None

    def _arguments(self) -> bool:
        end = len(self._pending)
        for match in _JSON_SIGN.finditer(self._pending):
            sign = match[0]
            if sign == "\\" and not self._ended:
                end = match.start()  # what it escapes has yet to come
            elif sign == '"':
                self._in_string = not self._in_string
            elif sign in "{}" and not self._in_string:
                self._depth += 1 if sign == "{" else -1
                if self._depth == 0:
                    self._emit("arguments", match.end())
                    self._state, self.ends_with_call = self._call_head, True
                    return True
        self._emit("arguments", end)
        return False

    def _starts_with(self, marker: str) -> bool | None:
        """None while it is too early to tell."""
        text = self._pending.lstrip()
        if text.startswith(marker):
            return True
        return None if marker.startswith(text) and not self._ended else False

    def _emit_until(self, marker: str, kind: PieceKind) -> bool:
        """Emit the text before `marker`, less trailing space. Hold back what may be the marker's start."""
        text = self._pending
        start = text.find(marker)
        if start >= 0:
            self._emit(kind, len(text[:start].rstrip()))
            self._pending = text[start + len(marker) :]
        elif self._ended:
            self._emit(kind, len(text))
        else:
            held = next(n for n in range(len(marker) - 1, -1, -1) if text.endswith(marker[:n]))
            self._emit(kind, len(text[: len(text) - held].rstrip()))
        return start >= 0

    def _emit(self, kind: PieceKind, length: int) -> None:
        if length:
            self._pieces.append((kind, self._pending[:length]))
            self._pending = self._pending[length:]
