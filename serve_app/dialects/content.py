"""The content of a message in any dialect: text, and pictures between it."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class PicturePart(NamedTuple):
    url: str  # usually a data: URL
    low_detail: bool = False


class Content(NamedTuple):
    text: str = ""
    # Each has its `url`, `low_detail`, its offset in the text as `at`, and its `place` within its message.
    pictures: tuple[dict[str, Any], ...] = ()

    def fields(self, prefix: str = "") -> dict[str, Any]:
        """Of a `Message`. `prefix` goes before the text."""
        if not self.pictures:
            return {"content": prefix + self.text}
        moved = [each | {"at": len(prefix) + each["at"]} for each in self.pictures]
        return {"content": prefix + self.text, "pictures": moved}

    def within(self, place: str) -> "Content":
        return self._replace(
            pictures=tuple(each | {"place": place + each["place"]} for each in self.pictures)
        )


def join_content(parts: Iterable[str | PicturePart | None], field: str = "content") -> Content:
    """Neighbouring texts get a line each. None stands for a part that is no content."""
    texts: list[str] = []
    pictures, length, after_text = [], 0, False
    for index, part in enumerate(parts):
        if isinstance(part, PicturePart):
            pictures.append(part._asdict() | {"at": length, "place": f".{field}[{index}]"})
            after_text = False
        elif part is not None:
            texts += ["\n", part] if after_text else [part]
            length, after_text = length + after_text + len(part), True
    return Content("".join(texts), tuple(pictures))
