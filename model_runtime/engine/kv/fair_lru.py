"""An order of eviction in which the tenant that holds most for its weight loses first."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from model_runtime.request import Share

Item = TypeVar("Item", bound=Hashable)

_MOST_IN_A_ROW = 32  # finding the largest holder takes a look at every tenant, so it then loses several


@dataclass(slots=True)
class _Holding(Generic[Item]):
    weight: float
    size: int = 0
    sizes: OrderedDict[Item, int] = field(default_factory=OrderedDict)  # least recently used first


class FairLru(Generic[Item]):
    def __init__(self) -> None:
        self.size = 0
        self._holdings: dict[str, _Holding[Item]] = {}
        self._tenant_of: dict[Item, str] = {}
        self._victim, self._losses_left = "", 0

    def __contains__(self, item: Item) -> bool:
        return item in self._tenant_of

    def __iter__(self) -> Iterator[Item]:
        return iter(self._tenant_of)

    def of_tenant(self, tenant: str) -> list[Item]:
        return list(self._holdings[tenant].sizes) if tenant in self._holdings else []

    def add(self, item: Item, owner: Share, size: int = 1) -> None:
        """The item must be new."""
        if (holding := self._holdings.get(owner.tenant)) is None:
            holding = self._holdings[owner.tenant] = _Holding(owner.weight)
        holding.weight, holding.sizes[item], self._tenant_of[item] = owner.weight, size, owner.tenant
        holding.size += size
        self.size += size

    def touch(self, item: Item, owner: Share) -> None:
        holding = self._holdings[self._tenant_of[item]]
        holding.weight = owner.weight
        holding.sizes.move_to_end(item)

    def remove(self, item: Item) -> None:
        holding = self._holdings[tenant := self._tenant_of.pop(item)]
        size = holding.sizes.pop(item)
        holding.size -= size
        self.size -= size
        if not holding.sizes:
            del self._holdings[tenant]

    def evict(self) -> Item:
        """Remove and return the next to go. There must be one."""
        holdings = self._holdings
        if not self._losses_left or self._victim not in holdings:
            self._victim = max(holdings, key=lambda tenant: holdings[tenant].size / holdings[tenant].weight)
            self._losses_left = min(len(holdings[self._victim].sizes) // 16 + 1, _MOST_IN_A_ROW)
        self._losses_left -= 1
        item = next(iter(holdings[self._victim].sizes))
        self.remove(item)
        return item
