"""A queue by priority, for one tenant's waiting sequences."""

from collections import OrderedDict
from typing import Generic, Protocol, TypeVar


class _Prioritized(Protocol):
    priority: int


Item = TypeVar("Item", bound=_Prioritized)


class WaitingLine(Generic[Item]):
    """The lowest `priority` comes first. Equal ones stay in order."""

    def __init__(self) -> None:
        self._by_priority: dict[int, OrderedDict[Item, None]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, item: Item) -> bool:
        return item in self._by_priority.get(item.priority, ())

    def first(self) -> Item:
        return next(iter(self._by_priority[min(self._by_priority)]))

    def add(self, item: Item, *, front: bool) -> None:
        equals = self._by_priority.setdefault(item.priority, OrderedDict())
        equals[item] = None
        equals.move_to_end(item, last=not front)
        self._length += 1

    def discard(self, item: Item) -> None:
        if item in self:
            equals = self._by_priority[item.priority]
            del equals[item]
            self._length -= 1
            if not equals:
                del self._by_priority[item.priority]
