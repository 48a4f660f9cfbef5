"""One sequence's KV blocks: growing, shifting, and sharing through the prefix cache."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from model_runtime.context import ContextPolicy
from model_runtime.engine.kv.block_pool import BlockPool, blocks_for
from model_runtime.engine.kv.keys import BlockKeys
from model_runtime.engine.kv.recurrent import StateTable
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk

_table_ids = itertools.count(1)


def window_blocks(n_ctx: int) -> int:
    """The most blocks that a sequence can hold. Its kept prefix and its window can each waste one."""
    return blocks_for(n_ctx) + 2


class Match(NamedTuple):
    """Cached blocks from which a sequence can go on at `position`. Valid until a pool next allocates."""

    position: int
    blocks: list[int]
    branch: int  # where it parts from the cached blocks; beyond `position` if a companion lacks its part


class Companion(Protocol):
    """What a sequence holds for its sliding or its recurrent layers. Its `BlockTable` drives it.

    `num_blocks` and `gap_blocks` are that table's, and positions in the cache are block boundaries.
    """

    @property
    def pool(self) -> BlockPool: ...

    def held(self) -> Iterable[int]: ...

    def is_cached(self, position: int) -> bool: ...

    def can_adopt(self, position: int, num_blocks: int, spare_blocks: int) -> bool: ...

    def adopt(self, position: int, gap_blocks: int) -> None: ...

    def can_hold(self, num_blocks: int) -> bool: ...

    def hold(self, num_blocks: int) -> None: ...

    def reserve_drafts(self, count: int) -> int:
        """How many of `count` drafts the next chunk may have."""

    def describe(self, chunk: Chunk) -> None:
        """Fill in its fields of a chunk that is about to be launched."""

    def commit(self, written: int, gap_blocks: int) -> None: ...

    def release(self, resume_at: int | None) -> None:
        """Give back everything. A preempted sequence will want to go on at `resume_at`."""


class BlockTable:
    """The blocks of the kept prefix, then those of the window. A shift only widens the gap between them.

    Blocks written after a shift are of use to no other request. They are published only on preemption.
    """

    def __init__(
        self,
        pool: BlockPool,
        policy: ContextPolicy,
        keys: BlockKeys,
        companions: list[Companion],
        checkpoints: set[int],
    ) -> None:
        """`checkpoints` is shared with the companions: the positions that later prompts may go on from."""
        self._pool, self._policy, self._keys = pool, policy, keys
        self.companions, self._checkpoints = companions, checkpoints
        self._kept_blocks = blocks_for(policy.n_keep)
        self._unshifted_blocks = keys.unshifted_blocks
        self._num_published = 0
        self.blocks: list[int] = []
        self.table_id = next(_table_ids)  # renewed whenever `blocks` changes other than by appending
        self.gap_blocks = 0
        self.capacity = 0  # the first position that has no block
        self.next_commit = 0  # `commit` has nothing to do for fewer written positions

    @property
    def can_repeat(self) -> bool:
        """Whether a position that has been launched may be launched again. A recurrent state has moved on."""
        return not any(isinstance(companion, StateTable) for companion in self.companions)

    def match(self, max_position: int) -> Match:
        """The longest cached prefix of this sequence, which must hold no blocks.

        Only what the query at that position sees must be cached, not what earlier shifts have dropped.
        """
        kept, num_blocks = self._kept_blocks, max_position // BLOCK_TOKENS
        droppable = range(kept, kept + self._gap_at(num_blocks * BLOCK_TOKENS))
        found: list[int] = []
        ends, last_miss = [0], -1
        for number in range(num_blocks):
            block = self._pool.find(self._keys[number])
            if block is None:
                if number not in droppable:
                    break
                last_miss = number
            found.append(-1 if block is None else block)
            end = (number + 1) * BLOCK_TOKENS
            if last_miss < kept or last_miss < kept + self._gap_at(end):
                ends.append(end)
        branch = ends[-1]
        while ends[-1] and not all(companion.is_cached(ends[-1]) for companion in self.companions):
            ends.pop()
        position = ends[-1]
        del found[position // BLOCK_TOKENS :]
        del found[kept : kept + self._gap_at(position)]
        return Match(position, found, branch)

    def can_adopt(self, match: Match, num_tokens: int, spare_blocks: int) -> bool:
        """Whether the pools can hold the sequence's first `num_tokens`, with some blocks to spare."""
        peak = min(blocks_for(num_tokens), window_blocks(self._policy.n_ctx))
        needed = peak - sum(map(self._pool.is_held, match.blocks)) + spare_blocks
        return needed <= self._pool.num_available and all(
            companion.can_adopt(match.position, peak, spare_blocks) for companion in self.companions
        )

    def adopt(self, match: Match) -> None:
        for block in match.blocks:
            self._pool.share(block)
        self.blocks, self.table_id = match.blocks, next(_table_ids)
        self.gap_blocks = self._gap_at(match.position)
        self.capacity = self.next_commit = match.position
        self._num_published = match.position // BLOCK_TOKENS
        self._checkpoints.update((match.position, match.branch))
        for companion in self.companions:
            companion.adopt(match.position, self.gap_blocks)

    def can_grow(self, end: int) -> bool:
        """Whether the pools have room for the positions before `end`."""
        needed = max(0, blocks_for(end - self.capacity))
        return needed <= self._pool.num_available and all(
            companion.can_hold(len(self.blocks) + needed) for companion in self.companions
        )

    def grow(self, end: int) -> None:
        while self.capacity < end:
            self.blocks.append(self._pool.allocate())
            self.capacity += BLOCK_TOKENS
        for companion in self.companions:
            companion.hold(len(self.blocks))

    def reserve_drafts(self, position: int, count: int) -> int:
        """Make room for up to `count` drafts after the token at `position`, and return their number.

        Drafts use spare memory only, and never cause a preemption.
        """
        if not self.can_grow(position + 1 + count):
            return 0
        for companion in self.companions:
            count = companion.reserve_drafts(count)
        self.grow(position + 1 + count)
        return count

    def describe(self, chunk: Chunk) -> None:
        """Tell a chunk, which has its tokens and must then be launched, where its memory is."""
        chunk.blocks, chunk.gap_blocks, chunk.table_id = self.blocks, self.gap_blocks, self.table_id
        for companion in self.companions:
            companion.describe(chunk)

    def commit(self, written: int) -> None:
        """The positions before `written` are final: publish full blocks, and free those shifted out."""
        for number in range(self._num_published, min(written // BLOCK_TOKENS, self._unshifted_blocks)):
            self._pool.publish(self.blocks[self._index(number)], self._keys[number])
            self._num_published += 1
        if written >= self._policy.n_ctx and (count := self._gap_at(written) - self.gap_blocks) > 0:
            first = self._kept_blocks
            self._release(first, first + count, self._unshifted_blocks)
            self.gap_blocks += count
        for companion in self.companions:
            companion.commit(written, self.gap_blocks)
        if not self.companions:  # those may have work after every step
            boundary = (written // BLOCK_TOKENS + 1) * BLOCK_TOKENS
            self.next_commit = min(boundary, self._policy.next_shift(written))

    def release(self) -> None:
        """Free all blocks of a sequence that has ended."""
        self._release(0, len(self.blocks), self._unshifted_blocks)
        self.gap_blocks = self.capacity = 0
        for companion in self.companions:
            companion.release(None)

    def release_for_recompute(self, written: int) -> None:
        """Free all blocks of a preempted sequence, but cache the full ones for `match` to find again."""
        full_blocks = written // BLOCK_TOKENS
        for index, block in enumerate(self.blocks):
            if (number := self._number(index)) < full_blocks:
                self._pool.publish(block, self._keys[number])
        self._release(0, len(self.blocks), full_blocks)
        self.gap_blocks = self.capacity = 0
        for companion in self.companions:
            companion.release(written)

    def _release(self, start: int, end: int, cache_below: int) -> None:
        # Last block first: it is then evicted first, and what remains is still a prefix.
        for index in reversed(range(start, end)):
            self._pool.release(self.blocks[index], worth_caching=self._number(index) < cache_below)
        del self.blocks[start:end]
        self.table_id = next(_table_ids)

    def _gap_at(self, position: int) -> int:
        """The blocks that lie wholly among the tokens that the query at `position` has dropped."""
        window_start = self._policy.n_keep + self._policy.dropped(position)
        return max(0, window_start // BLOCK_TOKENS - self._kept_blocks)

    def _index(self, number: int) -> int:
        return number if number < self._kept_blocks else number - self.gap_blocks

    def _number(self, index: int) -> int:
        return index if index < self._kept_blocks else index + self.gap_blocks
