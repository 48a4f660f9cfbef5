"""Group an answer's events into runs of one kind, which Responses calls items and Messages calls blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from serve_app.generation.events import Content, Reasoning, Text, ToolCall

ItemKind = Literal["text", "reasoning", "call"]
_KINDS: dict[type, ItemKind] = {Text: "text", Reasoning: "reasoning"}


@dataclass(slots=True)
class Item:
    index: int
    kind: ItemKind
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["open", "grow", "close"], Item]


class Items(list[Item]):
    def open(self, kind: ItemKind, name: str = "") -> Item:
        self.append(Item(len(self), kind, name))
        return self[-1]

    def extend_with(self, content: Iterable[Content]) -> Iterator[Change]:
        """Tell each change as it is made. The last item stays open."""
        for event in content:
            kind = _KINDS.get(type(event), "call")
            if isinstance(event, ToolCall) or not self or self[-1].kind != kind:
                if self:
                    yield "close", self[-1]
                yield "open", self.open(kind, event.name if isinstance(event, ToolCall) else "")
            if not isinstance(event, ToolCall):
                self[-1].pieces.append(event.text)
                yield "grow", self[-1]
