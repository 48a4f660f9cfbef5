"""Follow an output's tokens into and out of the thought that it begins with, and count those within it.

Markers are found by their bytes, so it does not matter how the model spells them in tokens.
"""

from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class ThoughtState(NamedTuple):
    phase: Literal["before", "inside", "after"]
    num_tokens: int = 0  # after the token that completed the opener, and before the one that closed it
    tail: bytes = b""  # the last bytes, in which a marker or a character may have begun

    @property
    def is_within_character(self) -> bool:
        return utf_8_decode(self.tail, "replace", False)[1] < len(self.tail)


@dataclass(frozen=True, slots=True)
class ThoughtMarkers:
    opener: bytes  # empty if the prompt has opened the thought
    closer: bytes

    @property
    def start(self) -> ThoughtState:
        return ThoughtState("before" if self.opener else "inside")

    def after(self, state: ThoughtState, piece: bytes) -> ThoughtState:
        """The state after a token with the bytes `piece`."""
        if state.phase == "after":
            return state
        text, count = state.tail + piece, state.num_tokens + 1
        if state.phase == "before":
            text = text.lstrip()
            if not text.startswith(self.opener):
                return (
                    ThoughtState("before", 0, text) if self.opener.startswith(text) else ThoughtState("after")
                )
            text, count = text.removeprefix(self.opener), 0
        if self.closer in text:
            return ThoughtState("after", state.num_tokens)
        return ThoughtState("inside", count, text[-len(self.closer) - 3 :])


class ThoughtCounter:
    """Counts one choice's reasoning tokens."""

    def __init__(self, markers: ThoughtMarkers, token_bytes: Sequence[bytes]) -> None:
        self._markers, self._token_bytes, self._state = markers, token_bytes, markers.start

    @property
    def num_tokens(self) -> int:
        return self._state.num_tokens

    def push(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._state.phase == "after":
                return
            self._state = self._markers.after(self._state, self._token_bytes[token])
