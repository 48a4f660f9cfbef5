"""One sequence's KV blocks: growing, shifting, and sharing through the prefix cache."""

import itertools
from array import array
from hashlib import sha256
from typing import NamedTuple

from model_runtime.context import ContextPolicy
from model_runtime.engine.kv.block_pool import BlockPool
from model_runtime.request import GenerationRequest
from slotwise_kernels.batch import BLOCK_TOKENS

_table_ids = itertools.count(1)


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


def window_blocks(n_ctx: int) -> int:
    """The most blocks that a sequence can hold. Its kept prefix and its window can each waste one."""
    return blocks_for(n_ctx) + 2


def cache_root(request: GenerationRequest, adapter_digest: str) -> bytes:
    """A hash of what a block's key depends on besides tokens. The model is implied by the pool."""
    context = request.context
    scope = (request.share.tenant, request.settings.cache_salt, request.adapter, adapter_digest)
    return sha256(ascii((*scope, context.group, context.neighbours)).encode()).digest()


class Match(NamedTuple):
    """Cached blocks from which a sequence can go on at `position`. Valid until the pool next allocates."""

    position: int
    blocks: list[int]


class BlockTable:
    """The blocks of the kept prefix, then those of the window. A shift only widens the gap between them.

    A block's key is a hash of the key before it and its own tokens, so it covers the whole history.
    Blocks written after a shift are of use to no other request. They are published only on preemption.
    """

    def __init__(self, pool: BlockPool, policy: ContextPolicy, tokens: "array[int]", root: bytes) -> None:
        """`tokens` is shared with the sequence, which only appends to it."""
        self._pool, self._policy, self._tokens, self._root = pool, policy, tokens, root
        self._kept_blocks = blocks_for(policy.n_keep)
        self._unshifted_blocks = policy.n_ctx // BLOCK_TOKENS
        self._keys: list[bytes] = []  # by block number, as far as they have been needed
        self._num_published = 0
        self.blocks: list[int] = []
        self.table_id = next(_table_ids)  # renewed whenever `blocks` changes other than by appending
        self.gap_blocks = 0
        self.capacity = 0  # the first position that has no block
        self.next_commit = 0  # `commit` has nothing to do for fewer written positions

    def match(self, max_position: int) -> Match:
        """The longest cached prefix of this sequence, which must hold no blocks.

        Only what the query at that position sees must be cached, not what earlier shifts have dropped.
        """
        kept, num_blocks = self._kept_blocks, max_position // BLOCK_TOKENS
        droppable = range(kept, kept + self._gap_at(num_blocks * BLOCK_TOKENS))
        found: list[int] = []
        position, last_miss = 0, -1
        for number in range(num_blocks):
            block = self._pool.find(self._key(number))
            if block is None:
                if number not in droppable:
                    break
                last_miss = number
            found.append(-1 if block is None else block)
            end = (number + 1) * BLOCK_TOKENS
            if last_miss < kept or last_miss < kept + self._gap_at(end):
                position = end
        del found[position // BLOCK_TOKENS :]
        del found[kept : kept + self._gap_at(position)]
        return Match(position, found)

    def adopt(self, match: Match) -> None:
        for block in match.blocks:
            self._pool.share(block)
        self.blocks, self.table_id = match.blocks, next(_table_ids)
        self.gap_blocks = self._gap_at(match.position)
        self.capacity = self.next_commit = match.position
        self._num_published = match.position // BLOCK_TOKENS

    def blocks_needed(self, end: int) -> int:
        """How many more blocks the positions before `end` need."""
        return max(0, blocks_for(end - self.capacity))

    def grow(self, end: int) -> None:
        while self.capacity < end:
            self.blocks.append(self._pool.allocate())
            self.capacity += BLOCK_TOKENS

    def commit(self, written: int) -> None:
        """The positions before `written` are final: publish full blocks, and free those shifted out."""
        for number in range(self._num_published, min(written // BLOCK_TOKENS, self._unshifted_blocks)):
            self._pool.publish(self.blocks[self._index(number)], self._key(number))
            self._num_published += 1
        if written >= self._policy.n_ctx and (count := self._gap_at(written) - self.gap_blocks) > 0:
            first = self._kept_blocks
            self._release(first, first + count, self._unshifted_blocks)
            self.gap_blocks += count
        self.next_commit = min((written // BLOCK_TOKENS + 1) * BLOCK_TOKENS, self._policy.next_shift(written))

    def release(self) -> None:
        """Free all blocks of a sequence that has ended."""
        self._release(0, len(self.blocks), self._unshifted_blocks)
        self.gap_blocks = self.capacity = 0

    def release_for_recompute(self, written: int) -> None:
        """Free all blocks of a preempted sequence, but cache the full ones for `match` to find again."""
        full_blocks = written // BLOCK_TOKENS
        for index, block in enumerate(self.blocks):
            if (number := self._number(index)) < full_blocks:
                self._pool.publish(block, self._key(number))
        self._release(0, len(self.blocks), full_blocks)
        self.gap_blocks = self.capacity = 0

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

    def _key(self, number: int) -> bytes:
        keys, policy = self._keys, self._policy
        while len(keys) <= number:
            start = len(keys) * BLOCK_TOKENS
            content = self._tokens[start : start + BLOCK_TOKENS].tobytes()
            if len(keys) == self._unshifted_blocks:
                content += ascii((policy.n_ctx, policy.n_keep, policy.n_discard)).encode()
            keys.append(sha256((keys[-1] if keys else self._root) + content).digest())
        return keys[number]
