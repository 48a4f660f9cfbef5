"""Places that hold copies of blocks and states. One thread changes a tier, and any may ask what it holds."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from model_runtime.engine.kv.fair_lru import FairLru
from model_runtime.request import Share
from model_runtime.status import CacheTier

Bytes = NDArray[np.uint8]


class Name(NamedTuple):
    """Of a block or a state."""

    tenant: str
    pool: str
    key: bytes


class Tier(Protocol):
    @property
    def kind(self) -> CacheTier: ...

    def __contains__(self, name: Name) -> bool: ...

    def touch(self, name: Name, owner: Share) -> bool:
        """Note that it is still wanted. False if it is not here."""

    def put(self, name: Name, owner: Share, content: Bytes) -> None: ...

    def get(self, name: Name, size_bytes: int) -> Bytes | None:
        """None if it is gone or damaged."""

    def drop(self, tenant: str) -> None: ...

    def close(self) -> None: ...


class HostTier:
    """Main memory, beside a GPU."""

    kind: CacheTier = "host"

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._order = max_bytes, FairLru[Name]()
        self._contents: dict[Name, Bytes] = {}

    def __contains__(self, name: Name) -> bool:
        return name in self._contents

    def touch(self, name: Name, owner: Share) -> bool:
        if found := name in self._contents:
            self._order.touch(name, owner)
        return found

    def put(self, name: Name, owner: Share, content: Bytes) -> None:
        self._contents[name] = content
        self._order.add(name, owner, len(content))
        while self._order.size > self._max_bytes:
            del self._contents[self._order.evict()]

    def get(self, name: Name, size_bytes: int) -> Bytes | None:
        return self._contents.get(name)

    def drop(self, tenant: str) -> None:
        for name in self._order.of_tenant(tenant):
            self._order.remove(name)
            del self._contents[name]

    def close(self) -> None:
        self._contents.clear()
