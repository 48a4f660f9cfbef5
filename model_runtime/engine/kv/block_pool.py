"""A pool of KV blocks or of recurrent states: reference counts, and the prefix cache's index by hash."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from model_runtime.engine.kv.fair_lru import FairLru
from model_runtime.request import Share
from slotwise_kernels.batch import BLOCK_TOKENS, PoolPart


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


class BlockPool:
    """A block is used (held by sequences), cached (held by none, but published under a key) or free.

    Cached blocks that their sequence has left behind are evicted first, and then the others fairly.
    """

    def __init__(
        self, num_blocks: int, parts: tuple[PoolPart, ...] = ("full",), entry_bytes: int = 0
    ) -> None:
        """`parts` are the decoder's pools that these blocks index, and `entry_bytes` is one's size."""
        self.num_blocks, self.parts, self.name, self.entry_bytes = (
            num_blocks,
            parts,
            "+".join(parts),
            entry_bytes,
        )
        self.versions = [0] * num_blocks  # each rises before its block is written anew
        self.lent = 0  # holds of loads from a lower tier
        # A stack, so that memory which is already resident is reused before any that is not.
        self._free = list(reversed(range(num_blocks)))
        self._cached = FairLru[int]()
        self._passed: OrderedDict[int, None] = OrderedDict()  # also cached, the oldest first
        self._owners = [Share()] * num_blocks  # of those that have a key
        self._holders = [0] * num_blocks
        self._key_of: list[bytes | None] = [None] * num_blocks
        self._block_of: dict[bytes, int] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return self._cached.size + len(self._passed)

    @property
    def num_available(self) -> int:
        return len(self._free) + self._cached.size + len(self._passed)

    @property
    def spare(self) -> int:
        """How many blocks a load from a lower tier may take."""
        return self.num_available

    def allocate(self) -> int:
        """A block to write to, evicting a cached one if none is free. One must be available."""
        if self._free:
            block = self._free.pop()
        else:
            block = self._passed.popitem(last=False)[0] if self._passed else self._cached.evict()
            self._unpublish(block)
        self._holders[block] = 1
        self.versions[block] += 1
        return block

    def publish(self, block: int, key: bytes, owner: Share) -> None:
        """Enter a held, fully written block in the cache, unless another block already has this key."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block], self._owners[block] = key, owner

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def share(self, block: int) -> None:
        """Hold a block that `find` returned. It must not be written to."""
        if block in self._passed:
            del self._passed[block]
        elif not self._holders[block]:
            self._cached.remove(block)
        self._holders[block] += 1

    def share_key(self, key: bytes) -> int:
        """Hold the block that has this key, and return it."""
        self.share(self._block_of[key])
        return self._block_of[key]

    def discard(self, key: bytes) -> None:
        """Free the block that has this key, if there is one and nothing holds it."""
        if (block := self.find(key)) is not None and not self.is_held(block):
            self.release(self.share_key(key), worth_caching=False)

    def pass_by(self, key: bytes) -> bool:
        """Put a cached block first in line for eviction. False if there is none, or it is there already."""
        if (block := self.find(key)) is None or block not in self._cached:
            return False
        self.release(self.share_key(key), evict_first=True)
        return True

    def drop(self, tenant: str) -> None:
        """Free a tenant's cached blocks."""
        passed = [block for block in self._passed if self._owners[block].tenant == tenant]
        for block in self._cached.of_tenant(tenant) + passed:
            self.share(block)
            self.release(block, worth_caching=False)

    def release(self, block: int, *, worth_caching: bool = True, evict_first: bool = False) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if worth_caching and self._key_of[block] is not None:
            if evict_first:
                self._passed[block] = None
            else:
                self._cached.add(block, self._owners[block])
        else:
            self._unpublish(block)
            self._free.append(block)

    def check_integrity(self, tables: Iterable[Iterable[int]]) -> None:
        """Account for every block, given all block tables."""
        held = Counter(block for table in tables for block in table)
        assert held == {block: count for block, count in enumerate(self._holders) if count}
        assert sorted([*held, *self._free, *self._cached, *self._passed]) == list(range(self.num_blocks))
        published = {key: block for block, key in enumerate(self._key_of) if key is not None}
        assert published == self._block_of
        assert all(self._key_of[block] is None for block in self._free)
        assert all(self._key_of[block] is not None for block in (*self._cached, *self._passed))
        assert all(self._key_of[block] is not None for block, count in held.items() if count > 1)

    def _unpublish(self, block: int) -> None:
        if (key := self._key_of[block]) is not None:
            del self._block_of[key]
            self._key_of[block] = None
