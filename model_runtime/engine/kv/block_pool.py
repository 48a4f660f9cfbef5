"""A pool of KV blocks or of recurrent states: reference counts, and the prefix cache's index by hash."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from slotwise_kernels.batch import BLOCK_TOKENS


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


class BlockPool:
    """A block is used (held by sequences), cached (held by none, but published under a key) or free.

    Every operation takes constant time.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack, so that memory which is already resident is reused before any that is not.
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * num_blocks
        self._key_of: list[bytes | None] = [None] * num_blocks
        self._block_of: dict[bytes, int] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._cached)

    def allocate(self) -> int:
        """A block to write to, evicting a cached one if none is free. One must be available."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            self._unpublish(block)
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Enter a held, fully written block in the cache, unless another block already has this key."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def share(self, block: int) -> None:
        """Hold a block that `find` returned. It must not be written to."""
        if not self._holders[block]:
            del self._cached[block]
        self._holders[block] += 1

    def share_key(self, key: bytes) -> int:
        """Hold the block that has this key, and return it."""
        self.share(self._block_of[key])
        return self._block_of[key]

    def discard(self, key: bytes) -> None:
        """Free the block that has this key, if there is one and nothing holds it."""
        if (block := self.find(key)) is not None and not self.is_held(block):
            self.release(self.share_key(key), worth_caching=False)

    def release(self, block: int, *, worth_caching: bool = True, evict_first: bool = False) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if worth_caching and self._key_of[block] is not None:
            self._cached[block] = None
            if evict_first:
                self._cached.move_to_end(block, last=False)
        else:
            self._unpublish(block)
            self._free.append(block)

    def check_integrity(self, tables: Iterable[Iterable[int]]) -> None:
        """Account for every block, given all block tables."""
        held = Counter(block for table in tables for block in table)
        assert held == {block: count for block, count in enumerate(self._holders) if count}
        assert sorted([*held, *self._free, *self._cached]) == list(range(self.num_blocks))
        published = {key: block for block, key in enumerate(self._key_of) if key is not None}
        assert published == self._block_of
        assert all(self._key_of[block] is None for block in self._free)
        assert all(self._key_of[block] is not None for block in self._cached)
        assert all(self._key_of[block] is not None for block, count in held.items() if count > 1)

    def _unpublish(self, block: int) -> None:
        if (key := self._key_of[block]) is not None:
            del self._block_of[key]
            self._key_of[block] = None
