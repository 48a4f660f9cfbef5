"""Turns tokens into text as they come, never sending half a character or part of a stop string."""

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Iterable

from model_runtime.text.vocabulary import Vocabulary


class Detokenizer:
    """One choice's text. A token costs the same however long the text has become.

    Bytes that are not UTF-8 become U+FFFD. Control tokens have no text unless they are `visible`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Iterable[str] = (),
        visible: frozenset[int] = frozenset(),
        *,
        keep_stop: bool = False,
    ) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._special_ids, self._eos_ids = vocabulary.special_ids, vocabulary.eos_ids
        self._visible, self._keep_stop = visible, keep_stop
        self._stops = sorted({stop for stop in stops if stop}, key=len)
        self._stops_by_spelling = sorted(self._stops)
        self._partial_character = b""
        self._held = ""  # the longest end of the text that a stop string starts with
        self.stop_text: str | None = None  # once set, the text is complete

    def push(self, token: int) -> str:
        """The text that `token` makes safe to send."""
        data = self._token_bytes[token]
        if (token in self._special_ids or token in self._eos_ids) and token not in self._visible:
            return self.stop_at(token) if data.decode(errors="replace") in self._stops else ""
        if data.isascii() and not self._partial_character:
            text = data.decode()
        else:
            data = self._partial_character + data
            text, used = utf_8_decode(data, "replace", False)
            self._partial_character = data[used:]
        return self._hold_back_stops(text) if self._stops else text

    def stop_at(self, token: int) -> str:
        """End the text with `token`, in place of `push`."""
        text = self.flush()
        if self.stop_text is not None:
            return text
        self.stop_text = self._token_bytes[token].decode(errors="replace")
        return text + self.stop_text * self._keep_stop

    def flush(self) -> str:
        """What was held back, now that no token follows."""
        if self.stop_text is not None:
            return ""
        text = self._hold_back_stops(self._partial_character.decode(errors="replace")) + self._held
        self._partial_character, self._held = b"", ""
        return text

    def _hold_back_stops(self, new_text: str) -> str:
        text = self._held + new_text
        if found := [stop for stop in self._stops if stop in text]:
            self.stop_text, self._held = min(found, key=text.index), ""
            return text[: text.index(self.stop_text)] + self.stop_text * self._keep_stop
        # Each character is passed once, since the start of the held text only moves on.
        safe = 0
        while safe < len(text) and not self._starts_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _starts_a_stop(self, text: str) -> bool:
        stops = self._stops_by_spelling
        index = bisect_left(stops, text)
        return index < len(stops) and stops[index].startswith(text)
