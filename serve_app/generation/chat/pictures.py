"""A chat's pictures: from the files that were sent to their tokens in the prompt."""

import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import sha256
from itertools import groupby
from typing import NamedTuple

from model_runtime.errors import InvalidRequest
from model_runtime.models.vision.layouts import Layout, TokenText, Vision
from model_runtime.request import Picture
from serve_app.generation.chat.messages import Message
from serve_app.generation.workers import checkpoint, one_at_a_time

LOW_DETAIL_TOKENS = 256
_REMEMBERED_FILES = 16384
_DECODING = threading.Semaphore(2)  # a picture can take 256 MB while it is decoded
# In a message's text, a random mark that no sender can guess stands for each picture, by its number.
_MARK = f"picture{secrets.token_hex(16)}"
MARKS = re.compile(rf"{_MARK}(\d+)_")


class Shown(NamedTuple):
    """A picture that has been checked."""

    data: bytes
    digest: bytes
    place: str  # in the request
    layout: Layout


def mark(number: int) -> str:
    return f"{_MARK}{number}_"


class Eyes:
    """How one model takes pictures. Any thread may use it."""

    def __init__(self, vision: Vision, text_of: TokenText, most_tokens: int) -> None:
        self._vision, self._text_of, self._most_tokens = vision, text_of, most_tokens
        self._marker, self._inline = text_of(vision.marker), vision.inline(text_of)
        self._lock = threading.Lock()
        self._sizes: OrderedDict[tuple[str, bytes], tuple[int, int]] = OrderedDict()  # by tenant and hash

    def look(self, data: bytes, place: str, tenant: str, *, low_detail: bool) -> Shown:
        """Raises InvalidRequest. A file that the tenant has sent before is not decoded again."""
        from model_runtime.models.vision.decoding import BadPicture, measure  # imports Pillow

        checkpoint()
        key = tenant, sha256(data).digest()
        if (size := self._sizes.get(key)) is None:
            try:
                with one_at_a_time(), _DECODING:
                    size = measure(data)
            except BadPicture as error:
                raise InvalidRequest(f"The picture at `{place}` {error}.", place, "invalid_image") from None
        with self._lock:
            self._sizes[key] = size
            self._sizes.move_to_end(key)
            if len(self._sizes) > _REMEMBERED_FILES:
                self._sizes.popitem(last=False)
        most = min(self._most_tokens, LOW_DETAIL_TOKENS) if low_detail else self._most_tokens
        layout = self._vision.layout(*size, most, self._text_of)
        if not layout.rows:
            raise InvalidRequest(
                f"The picture at `{place}` is too narrow for this model.", place, "invalid_image"
            )
        return Shown(data, sha256(key[1] + repr(layout.options).encode()).digest(), place, layout)

    def for_template(self, message: Message, *, as_parts: bool) -> Message:
        """Templates differ in what they write around a picture, but only a user's may have parts in all."""
        pieces = MARKS.split(message["content"]) if isinstance(message["content"], str) else []
        if len(pieces) < 2:
            return message
        if not as_parts or message["role"] != "user":
            return message | {"content": self._inline.join(pieces[::2])}
        parts = [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts}

    def expand(self, rendered: str, shown: Sequence[Shown]) -> str | None:
        """Write out each picture's tokens. None unless the template has written a marker for each."""
        first, *texts = rendered.split(self._marker)
        if len(texts) != len(shown):
            return None
        return first + "".join(each.layout.text + text for each, text in zip(shown, texts, strict=True))

    def place(self, tokens: list[int], shown: Sequence[Shown]) -> tuple[Picture, ...]:
        """Find each picture's tokens in the prompt, and put the model's filler there."""
        pictures, at = [], -1
        for each in shown:
            positions = [at := tokens.index(self._vision.token, at + 1) for _ in range(each.layout.rows)]
            neighbours = groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
            runs = [range(run[0][1], run[-1][1] + 1) for run in (list(run) for _, run in neighbours)]
            for run in runs:
                tokens[run.start : run.stop] = [self._vision.filler] * len(run)
            layout = each.layout
            pictures.append(
                Picture(each.data, each.digest, each.place, tuple(runs), layout.options, layout.grid)
            )
        return tuple(pictures)


def longest_text(content: str) -> str:
    """The longest stretch without a picture."""
    return max(MARKS.split(content)[::2], key=len) if _MARK in content else content
