"""Hands out slots and blocks, and takes them back: admission, pausing and preemption."""

import time
from collections import Counter

from model_runtime.engine.fairness import FairQueue, Tenant
from model_runtime.engine.kv.block_pool import BlockPool
from model_runtime.engine.kv.block_table import Match, blocks_for, window_blocks
from model_runtime.engine.sequence import Sequence


class StepInFlight(Exception):
    """A running sequence would have to give way, which it cannot while a step is using it."""


class Slots:
    """Calls that take `displace` raise StepInFlight, without it, rather than disturb a running sequence."""

    def __init__(self, num_slots: int, pool: BlockPool, queue: FairQueue) -> None:
        self.num_slots = num_slots
        self.running: dict[Sequence, None] = {}  # in the order in which they got their slots
        self.paused: dict[Sequence, None] = {}
        self.preemptions = 0
        self.short_of_blocks: Sequence | None = None  # the latest to be refused for that, while it waits
        self._pool, self._queue = pool, queue

    def admit(self, sequence: Sequence, *, displace: bool) -> bool:
        """Give a slot, and blocks for all that it knows so far, to the sequence that is first in line."""
        tenant = sequence.tenant
        while True:
            full = len(self.running) >= self.num_slots
            if full and self._queue.must_yield_to(tenant, loses_blocks=False) is None:
                return False
            match = None if sequence in self.paused else sequence.table.match(sequence.reusable_tokens())
            short = self._blocks_to_start(sequence, match) > self._pool.num_available
            if not full and not short:
                self._start(sequence, match)
                return True
            if not full and self._preempt_paused(but=sequence):
                continue
            victim = self._queue.must_yield_to(tenant, loses_blocks=short)
            if victim is None:
                if short:
                    self.short_of_blocks = sequence
                return False
            if not displace:
                raise StepInFlight
            self._pause(victim)

    def provide(self, sequence: Sequence, end: int, *, displace: bool) -> None:
        """Find blocks for a running sequence's positions before `end`, or else preempt it."""
        while sequence.table.shortfall(end) > self._pool.num_available:
            if self._preempt_paused():
                continue
            if not displace:
                raise StepInFlight
            victim = self._cheapest_to_preempt()
            self.preempt(victim)
            if victim is sequence:
                return
        sequence.table.grow(end)

    def preempt(self, sequence: Sequence) -> None:
        """Take a sequence's blocks. It waits, and later recomputes what the cache no longer has."""
        if sequence.has_slot:
            self._pause(sequence)
        del self.paused[sequence]
        sequence.table.release_for_replay(sequence.launched)
        sequence.launched = 0
        sequence.replaying = True
        self.preemptions += 1

    def release(self, sequence: Sequence) -> None:
        """Take back all that a sequence holds, in whatever state it is."""
        self.running.pop(sequence, None)
        self.paused.pop(sequence, None)
        sequence.has_slot = False
        sequence.table.release()
        self._queue.remove(sequence)
        self._stop_waiting(sequence)

    def _stop_waiting(self, sequence: Sequence) -> None:
        if self.short_of_blocks is sequence:
            self.short_of_blocks = None

    def _blocks_to_start(self, sequence: Sequence, match: Match | None) -> int:
        if match is None:
            return sequence.table.shortfall(sequence.horizon())
        peak = min(blocks_for(len(sequence.tokens)), window_blocks(sequence.policy.n_ctx))
        # Leave a block for each that runs, or this one would soon be preempted for them.
        return peak - sum(map(self._pool.is_held, match.blocks)) + len(self.running)

    def _start(self, sequence: Sequence, match: Match | None) -> None:
        job = sequence.job
        if match is None:
            del self.paused[sequence]
        else:
            sequence.table.adopt(match)
            sequence.launched = match.position
            cached = min(match.position, sequence.output.prompt_tokens) - sequence.reached
            if sequence.is_first and cached > 0:
                job.cached_tokens += cached
                sequence.tenant.cached_tokens += cached if sequence.pays_for_prompt else 0
            sequence.output.cached_tokens = job.cached_tokens
            sequence.reached = max(sequence.reached, match.position)
        sequence.table.grow(sequence.horizon())
        sequence.has_slot = True
        sequence.admitted_at = sequence.admitted_at or time.monotonic()
        self.running[sequence] = None
        self._queue.grant(sequence)
        self._stop_waiting(sequence)
        job.update_waiting()

    def _pause(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.paused[sequence] = None
        sequence.has_slot = False
        self._queue.enqueue(sequence, front=True)
        sequence.job.update_waiting()

    def _preempt_paused(self, but: Sequence | None = None) -> bool:
        victim = next((sequence for sequence in reversed(self.paused) if sequence is not but), None)
        if victim is not None:
            self.preempt(victim)
        return victim is not None

    def _cheapest_to_preempt(self) -> Sequence:
        """The youngest of the tenant that holds the most blocks for its weight.

        A replay is spared until its next new token. Should only replays be left, the oldest is.
        """
        candidates = [sequence for sequence in reversed(self.running) if not sequence.replaying]
        if not candidates:
            return next(reversed(self.running))
        held: Counter[Tenant] = Counter()
        for sequence in self.running:
            held[sequence.tenant] += len(sequence.table.blocks)
        return max(candidates, key=lambda sequence: held[sequence.tenant] / sequence.tenant.share.weight)
