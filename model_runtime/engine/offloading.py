"""Decides what goes to the cache's lower tiers, and what comes back from them."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from model_runtime.engine.kv.block_pool import BlockPool
from model_runtime.engine.kv.offload.copier import Copier, Entry, Load
from model_runtime.engine.kv.offload.tiers import Name
from model_runtime.engine.pacing import Pacer
from model_runtime.engine.sequence import Sequence
from model_runtime.status import CacheTier

STUCK_S = 5.0  # after one copy has taken this long, requests compute their prompts instead of waiting
_FIXED_S = 0.002  # of any load


class _Restore(NamedTuple):
    sequence: Sequence
    held: list[tuple[BlockPool, int]]


class Offloading:
    """All methods are for the engine's thread.

    A request's blocks are copied down when it ends. A copy at eviction would hold up the step that needs the
    block, and a restart would lose all that is still in the pool.
    """

    def __init__(self, copier: Copier, pacer: Pacer) -> None:
        self.copier, self._pacer = copier, pacer
        self.hit_blocks: Counter[CacheTier] = Counter()
        self._restores: dict[Load, _Restore] = {}

    def held(self) -> Iterator[tuple[BlockPool, int]]:
        return (each for restore in self._restores.values() for each in restore.held)

    def save(self, sequence: Sequence) -> None:
        """Call it once the sequence has released its blocks."""
        if sequence.admitted_at is not None:
            owner, kept = sequence.tenant.share, sequence.table.worth_saving(sequence.launched)
            self.copier.save(owner, (_entry(pool, block, owner.tenant, key) for pool, key, block in kept))

    def reach(self, sequence: Sequence) -> int:
        """The furthest position from which the sequence could go on, with what all tiers hold."""
        tenant, holds = sequence.tenant.share.tenant, self.copier.holds

        def has(pool: BlockPool, key: bytes) -> bool:
            return pool.find(key) is not None or holds(Name(tenant, pool.name, key))

        return sequence.table.locate(sequence.reusable_tokens(), has)[0]

    def restore(self, sequence: Sequence, cached_position: int) -> bool:
        """Begin to load more of its prompt than the pools have, if that is faster than computing it."""
        if sequence.loads_left <= 0 or self._is_stuck():
            return False
        position = self.reach(sequence)
        if position <= cached_position:
            return False
        wanted = [(pool, key, pool.find(key)) for pool, key in sequence.table.needed_at(position)]
        seconds = (
            sum(pool.entry_bytes for pool, _, block in wanted if block is None) / self.copier.bytes_per_s
        )
        work = (position - cached_position) * self._pacer.token_work(sequence, cached_position)
        taken = Counter(pool for pool, _, _ in wanted)
        if self._pacer.units(_FIXED_S + seconds) >= work or any(
            count > pool.spare for pool, count in taken.items()
        ):
            return False
        held = [(pool, pool.share_key(key)) for pool, key, block in wanted if block is not None]
        tenant = sequence.tenant.share.tenant
        missing = [_entry(pool, pool.allocate(), tenant, key) for pool, key, block in wanted if block is None]
        held += [(entry.pool, entry.block) for entry in missing]
        for pool, _ in held:
            pool.lent += 1
        load = sequence.load = Load(deque(missing))
        sequence.loads_left -= 1
        self._restores[load] = _Restore(sequence, held)
        self.copier.load(load)
        return True

    def collect(self) -> list[Sequence]:
        """Put what has been loaded in the cache. Returns the sequences that have no more to wait for."""
        ready = []
        while not self.copier.finished.empty():
            load = self.copier.finished.get()
            sequence, held = self._restores.pop(load)
            for entry in load.filled:
                entry.pool.publish(entry.block, entry.name.key, sequence.tenant.share)
            for pool, block in reversed(held):
                pool.lent -= 1
                pool.release(block)
            self.hit_blocks = self.hit_blocks + load.by_tier  # a new one, since other threads read it
            sequence.loaded_blocks += len(load.filled)
            ready += [sequence] * (sequence.load is load)
        if self._restores and self._is_stuck():
            ready += [each.sequence for load, each in self._restores.items() if each.sequence.load is load]
        return ready

    def _is_stuck(self) -> bool:
        since = self.copier.busy_since
        return since is not None and time.monotonic() - since > STUCK_S


def _entry(pool: BlockPool, block: int, tenant: str, key: bytes) -> Entry:
    return Entry(pool, block, Name(tenant, pool.name, key), pool.versions[block])
