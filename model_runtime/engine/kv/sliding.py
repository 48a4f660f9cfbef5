"""The blocks of layers with a sliding window, which a sequence holds only while a query can see them."""

from collections.abc import Iterable
from itertools import chain

from model_runtime.context import ContextPolicy
from model_runtime.engine.kv.block_pool import BlockPool, blocks_for
from model_runtime.engine.kv.keys import BlockKeys
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk


def span_blocks(width: int) -> int:
    """The most blocks that a sliding window holds while its sequence generates."""
    return blocks_for(width - 1) + 2


def prompt_headroom(step_tokens: int) -> int:
    """The blocks that prompt chunks take beyond their windows, in the two steps that can be in flight."""
    return blocks_for(2 * step_tokens)


class SlidingPool(BlockPool):
    """Sequences claim their share of it in advance, so that taking a block for a chunk cannot fail."""

    def __init__(self, num_blocks: int, width: int, step_tokens: int, entry_bytes: int) -> None:
        super().__init__(num_blocks, ("sliding",), entry_bytes)
        self.width = width
        self.unclaimed = self.claimable = num_blocks - prompt_headroom(step_tokens)

    @property
    def spare(self) -> int:
        """What sequences could still claim. Blocks that are on loan to a load are not."""
        return self.unclaimed - self.lent


class SlidingTable:
    """One sequence's part of the `SlidingPool`. It implements `block_table.Companion`."""

    def __init__(
        self, pool: SlidingPool, policy: ContextPolicy, keys: BlockKeys, checkpoints: set[int]
    ) -> None:
        self.pool, self._policy, self._keys, self._checkpoints = pool, policy, keys, checkpoints
        # A shift moves queries back toward the kept prefix, so the end of that can come into view again.
        first_seen = max(policy.n_ctx - policy.n_discard - pool.width + 1, 0)
        returns = policy.shift and first_seen < policy.n_keep
        self._kept = range(first_seen // BLOCK_TOKENS, blocks_for(policy.n_keep)) if returns else range(0)
        self._most_claimed = len(self._kept) + span_blocks(pool.width)
        self.claimed = 0
        self._held: dict[int, int] = {}  # by block number
        self._table: list[int] = []  # see `Chunk.sliding_blocks`
        self._gap_blocks = 0
        self._num_passed = 0  # blocks before this number have left the window
        self._num_published = 0

    def held(self) -> Iterable[int]:
        return self._held.values()

    def keys_at(self, position: int) -> Iterable[bytes]:
        return (self._keys[number] for number in self._needed(position))

    def can_adopt(self, position: int, num_blocks: int, spare_blocks: int) -> bool:
        return min(num_blocks, self._most_claimed) + spare_blocks <= self.pool.spare

    def adopt(self, position: int, gap_blocks: int) -> None:
        self._gap_blocks, self._num_passed = gap_blocks, self._first_seen(position)
        self._num_published = position // BLOCK_TOKENS
        self._table = [0] * (position // BLOCK_TOKENS - gap_blocks)
        kept_blocks = blocks_for(self._policy.n_keep)
        for number in self._needed(position):
            block = self._held[number] = self.pool.share_key(self._keys[number])
            self._table[number if number < kept_blocks else number - gap_blocks] = block

    def can_hold(self, num_blocks: int) -> bool:
        return min(num_blocks, self._most_claimed) - self.claimed <= self.pool.spare

    def hold(self, num_blocks: int) -> None:
        claim = max(min(num_blocks, self._most_claimed), self.claimed)
        self.pool.unclaimed -= claim - self.claimed
        self.claimed = claim

    def reserve_drafts(self, count: int) -> int:
        return count

    def describe(self, chunk: Chunk) -> None:
        table = chunk.sliding_blocks = self._table
        while (number := len(table) + self._gap_blocks) * BLOCK_TOKENS < chunk.start + len(chunk.token_ids):
            self._held[number] = self.pool.allocate()
            table.append(self._held[number])

    def commit(self, written: int, gap_blocks: int) -> None:
        shareable = self._keys.shareable_blocks
        for number in range(self._num_published, min(written // BLOCK_TOKENS, shareable)):
            self.pool.publish(self._held[number], self._keys[number], self._keys.owner)
            self._num_published += 1
        first_seen = self._first_seen(written)
        for number in range(self._num_passed, first_seen):
            if number not in self._kept:
                # Otherwise a long prompt would push every other sequence's last window out of the cache.
                self.pool.release(
                    self._held.pop(number),
                    worth_caching=number < shareable,
                    evict_first=not self._precedes_checkpoint(number),
                )
        self._num_passed = first_seen
        kept_blocks = blocks_for(self._policy.n_keep)
        del self._table[kept_blocks : kept_blocks + gap_blocks - self._gap_blocks]
        self._gap_blocks = gap_blocks

    def release(self, resume_at: int | None) -> None:
        cache_below = self._keys.shareable_blocks if resume_at is None else resume_at // BLOCK_TOKENS
        for number, block in reversed(self._held.items()):
            if resume_at is not None and number < cache_below:
                self.pool.publish(block, self._keys[number], self._keys.owner)
            self.pool.release(block, worth_caching=number < cache_below)
        self._held.clear()
        self.pool.unclaimed += self.claimed
        self.claimed = 0

    def _first_seen(self, position: int) -> int:
        """The number of the window's first block. It allows for going on from the last block boundary."""
        start = position - position % BLOCK_TOKENS - self.pool.width + 1
        dropped = self._policy.dropped(position)
        return max(start, self._policy.n_keep + dropped if dropped else 0) // BLOCK_TOKENS

    def _needed(self, position: int) -> Iterable[int]:
        """The numbers of the blocks before a boundary that the queries from there on can see."""
        first = self._first_seen(position)
        kept = range(self._kept.start, min(self._kept.stop, first))
        return chain(kept, range(first, position // BLOCK_TOKENS))

    def _precedes_checkpoint(self, number: int) -> bool:
        return any(self._first_seen(at) <= number < at // BLOCK_TOKENS for at in self._checkpoints)
