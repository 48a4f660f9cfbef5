"""One sequence's KV blocks: growing, shifting, and sharing through the prefix cache."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol, cast

from model_runtime.context import ContextPolicy
from model_runtime.engine.kv.block_pool import BlockPool, blocks_for
from model_runtime.engine.kv.keys import BlockKeys
from model_runtime.engine.kv.recurrent import StateTable
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk

_table_ids = itertools.count(1)

Has = Callable[[BlockPool, bytes], bool]  # whether the cache has what belongs in this pool under this key


def _in_pool(pool: BlockPool, key: bytes) -> bool:
    return pool.find(key) is not None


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

    def keys_at(self, position: int) -> Iterable[bytes]:
        """Of all that it needs to go on from a position."""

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

    Blocks written after a shift are of use only to a prompt that is read through the shifts. Without such
    prompts they are published only on preemption.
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
        self._shareable_blocks = keys.shareable_blocks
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
        position, branch = self.locate(max_position, _in_pool)
        found = (self._pool.find(self._keys[number]) for number in self._seen_at(position))
        return Match(position, cast(list[int], list(found)), branch)

    def locate(self, max_position: int, has: Has) -> tuple[int, int]:
        """The position and the branch of a match among what `has` knows of."""
        branch = 0
        for end in self._cached_ends(max_position // BLOCK_TOKENS, has):
            branch = branch or end
            if all(has(each.pool, key) for each in self.companions for key in each.keys_at(end)):
                return end, branch
        return 0, branch

    def needed_at(self, position: int) -> Iterator[tuple[BlockPool, bytes]]:
        """All that the sequence needs to go on from a block boundary."""
        yield from ((self._pool, self._keys[number]) for number in self._seen_at(position))
        yield from (
            (each.pool, key) for each in self.companions if position for key in each.keys_at(position)
        )

    def worth_saving(self, written: int) -> Iterator[tuple[BlockPool, bytes, int]]:
        """What is cached of all that a later prompt may need, in the order in which it should be evicted."""
        last = min(written // BLOCK_TOKENS, self._shareable_blocks) * BLOCK_TOKENS
        positions = sorted({last, *(at for at in self._checkpoints if at < last)}, reverse=True)
        # A step in flight may have run ahead of the tokens.
        positions = [at for at in (*positions, last - BLOCK_TOKENS) if 0 < at <= self._keys.num_tokens]
        for pool, key in reversed(dict.fromkeys(each for at in positions for each in self.needed_at(at))):
            if (block := pool.find(key)) is not None:
                yield pool, key, block

    def _cached_ends(self, end: int, has: Has) -> Iterator[int]:
        """The positions up to the block `end` at which all that a query sees is cached, the last first.

        A missing block rules out every end whose window holds it, so a long history takes few look-ups.
        """

        def first_missing(start: int, stop: int) -> int | None:
            return next(
                (number for number in range(start, stop) if not has(self._pool, self._keys[number])), None
            )

        if (missing := first_missing(0, min(self._kept_blocks, end))) is not None:
            end = missing
        known = end  # the blocks from this one up to `end` are cached
        while end:
            first = self._kept_blocks + self._gap_at(end * BLOCK_TOKENS)
            missing, known = first_missing(first, min(known, end)), first
            if missing is None:
                yield end * BLOCK_TOKENS
            end = end - 1 if missing is None else missing

    def _seen_at(self, position: int) -> Iterable[int]:
        """The numbers of the blocks before a boundary that the query there sees."""
        kept, end = self._kept_blocks, position // BLOCK_TOKENS
        return itertools.chain(range(min(kept, end)), range(kept + self._gap_at(position), end))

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
        # Earlier turns of this conversation left blocks for their checkpoints, which it has now passed.
        for number in reversed(range(self._keys.unshifted_blocks, self._kept_blocks + self.gap_blocks)):
            if self._is_passed(number) and not self._pool.pass_by(self._keys[number]):
                break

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

    def reserve_across_shifts(self, end: int) -> bool:
        """Make room for several chunks in one step, if there is spare memory and no state to pass on."""
        if fits := self.can_repeat and self.can_grow(end):
            self.grow(end)
        return fits

    def describe(self, chunk: Chunk) -> None:
        """Tell a chunk, which has its tokens and must then be launched, where its memory is."""
        chunk.blocks, chunk.gap_blocks, chunk.table_id = self.blocks, self.gap_blocks, self.table_id
        for companion in self.companions:
            companion.describe(chunk)

    def commit(self, written: int) -> None:
        """The positions before `written` are final: publish full blocks, and free those shifted out."""
        for number in range(self._num_published, min(written // BLOCK_TOKENS, self._shareable_blocks)):
            self._pool.publish(self.blocks[self._index(number)], self._keys[number], self._keys.owner)
            self._num_published += 1
        if written >= self._policy.n_ctx and (count := self._gap_at(written) - self.gap_blocks) > 0:
            first = self._kept_blocks
            self._release(first, first + count, self._shareable_blocks, shifted_out=True)
            self.gap_blocks += count
        for companion in self.companions:
            companion.commit(written, self.gap_blocks)
        if not self.companions:  # those may have work after every step
            boundary = (written // BLOCK_TOKENS + 1) * BLOCK_TOKENS
            self.next_commit = min(boundary, self._policy.next_shift(written))

    def release(self) -> None:
        """Free all blocks of a sequence that has ended."""
        self._release(0, len(self.blocks), self._shareable_blocks)
        self.gap_blocks = self.capacity = 0
        for companion in self.companions:
            companion.release(None)

    def release_for_recompute(self, written: int) -> None:
        """Free all blocks of a preempted sequence, but cache the full ones for `match` to find again."""
        full_blocks = written // BLOCK_TOKENS
        for index, block in enumerate(self.blocks):
            if (number := self._number(index)) < full_blocks:
                self._pool.publish(block, self._keys[number], self._keys.owner)
        self._release(0, len(self.blocks), full_blocks)
        self.gap_blocks = self.capacity = 0
        for companion in self.companions:
            companion.release(written)

    def _release(self, start: int, end: int, cache_below: int, *, shifted_out: bool = False) -> None:
        # Last block first: it is then evicted first, and what remains is still a prefix.
        for index in reversed(range(start, end)):
            number = self._number(index)
            is_passed = shifted_out and self._is_passed(number)
            self._pool.release(self.blocks[index], worth_caching=number < cache_below, evict_first=is_passed)
        del self.blocks[start:end]
        self.table_id = next(_table_ids)

    def _is_passed(self, number: int) -> bool:
        """Whether a block that has been shifted out is of no use at any checkpoint, nor to a plain prompt."""
        return number >= self._keys.unshifted_blocks and not any(
            self._kept_blocks + self._gap_at(at) <= number < at // BLOCK_TOKENS for at in self._checkpoints
        )

    def _gap_at(self, position: int) -> int:
        """The blocks that lie wholly among the tokens that the query at `position` has dropped."""
        window_start = self._policy.n_keep + self._policy.dropped(position)
        return max(0, window_start // BLOCK_TOKENS - self._kept_blocks)

    def _index(self, number: int) -> int:
        return number if number < self._kept_blocks else number - self.gap_blocks

    def _number(self, index: int) -> int:
        return index if index < self._kept_blocks else index + self.gap_blocks
