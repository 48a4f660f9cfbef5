"""A sequence's recurrent state, and the copies of it that let a cache hit or a rejected draft go back."""

from collections.abc import Iterable

from model_runtime.engine.kv.block_pool import BlockPool
from model_runtime.engine.kv.keys import BlockKeys
from slotwise_kernels.batch import BLOCK_TOKENS, NO_STATE, Chunk


class StateTable:
    """One sequence's entries in the pool of states. It implements `block_table.Companion`.

    The sequence has one entry of its own, which each chunk overwrites. A *copy* is an entry that a chunk
    writes once, with the state at some position. Copies at block boundaries are published under the key of
    the block before. They are made for the checkpoints, which stay in the cache, and for the latest
    boundary, which replaces the one before it. A copy for the cache is skipped if no entry is available.
    """

    def __init__(self, pool: BlockPool, keys: BlockKeys, checkpoints: set[int]) -> None:
        self.pool, self._keys, self._checkpoints = pool, keys, checkpoints
        self._own = NO_STATE
        self._copies: dict[int, int] = {}  # by position; each is held until the sequence has gone beyond it
        self._for_drafts: list[int] = []  # reserved for the next chunk
        self._has_drafts = False  # whether the chunk in flight has
        self._latest = 0  # the position of the last copy that it published for no checkpoint

    def held(self) -> Iterable[int]:
        return [] if self._own == NO_STATE else [self._own, *self._copies.values(), *self._for_drafts]

    def keys_at(self, position: int) -> Iterable[bytes]:
        return [self._key(position)]

    def can_adopt(self, position: int, num_blocks: int, spare_blocks: int) -> bool:
        source = self.pool.find(self._key(position)) if position else None
        return self.pool.num_available > (source is not None and not self.pool.is_held(source))

    def adopt(self, position: int, gap_blocks: int) -> None:
        if position:
            self._copies[position] = self.pool.share_key(self._key(position))
        self._own = self.pool.allocate()

    def can_hold(self, num_blocks: int) -> bool:
        return True

    def hold(self, num_blocks: int) -> None:
        """A state does not grow."""

    def reserve_drafts(self, count: int) -> int:
        """Each draft needs a copy, since any may be the last accepted. Half the pool stays for the cache."""
        self._release_reserved()  # those of a step that the sequence sat out
        count = min(count, self.pool.num_available - self.pool.num_blocks // 2)
        self._for_drafts = [self.pool.allocate() for _ in range(count)]
        return len(self._for_drafts)

    def describe(self, chunk: Chunk) -> None:
        start, copies = chunk.start, self._copies
        chunk.state_source = copies.get(start, self._own if start else NO_STATE)
        end = start + len(chunk.token_ids)
        certain = start + 1 if self._for_drafts else end  # the positions after this one follow drafts
        self._has_drafts = certain < end
        written = {position: self._for_drafts.pop() for position in range(certain + 1, end + 1)}
        self._release_reserved()  # a grammar may have forbidden some drafts
        if (boundary := certain - certain % BLOCK_TOKENS) > start:
            for position in sorted({boundary, *(at for at in self._checkpoints if start < at < boundary)}):
                if self.pool.num_available:
                    written[position] = self.pool.allocate()
        copies.update(written)
        written.setdefault(certain, self._own)
        chunk.state_targets = sorted((position - start - 1, entry) for position, entry in written.items())

    def commit(self, written: int, gap_blocks: int) -> None:
        for position in sorted(self._copies):
            entry = self._copies[position]
            if position <= written and position % BLOCK_TOKENS == 0:
                self._publish(entry, position)
            # Beyond `written` lie rejected drafts, or else the copies of a step that is still in flight.
            if position < written or (position > written and self._has_drafts):
                self.pool.release(self._copies.pop(position))
        self._has_drafts = False

    def release(self, resume_at: int | None) -> None:
        self._release_reserved()
        while self._copies:
            self.pool.release(self._copies.popitem()[1])
        if self._own != NO_STATE:
            self.pool.release(self._own)
        self._own = NO_STATE
        if resume_at is None and self._latest > self._keys.shareable_blocks * BLOCK_TOKENS:
            self.pool.discard(self._key(self._latest))

    def _publish(self, entry: int, position: int) -> None:
        if self.pool.find(self._key(position)) is not None:
            return
        if self._latest:
            self.pool.discard(self._key(self._latest))
        self.pool.publish(entry, self._key(position), self._keys.owner)
        self._latest = 0 if position in self._checkpoints else position

    def _release_reserved(self) -> None:
        while self._for_drafts:
            self.pool.release(self._for_drafts.pop())

    def _key(self, position: int) -> bytes:
        return self._keys[position // BLOCK_TOKENS - 1]
