"""Hands out slots and blocks, and takes them back: admission, pausing and preemption."""

import time
from collections import Counter

from model_runtime.engine.fairness import FairQueue
from model_runtime.engine.kv.block_table import Match
from model_runtime.engine.sequence import Sequence, Tenant


class StepInFlight(Exception):
    """A running sequence would have to be paused or preempted, but a step is still using it."""


class Slots:
    """Without `may_preempt`, a call that would have to stop a running sequence raises StepInFlight."""

    def __init__(self, num_slots: int, queue: FairQueue) -> None:
        self.num_slots = num_slots
        self.running: dict[Sequence, None] = {}  # in the order in which they got their slots
        self.paused: dict[Sequence, None] = {}
        self.preemptions = 0
        self.short_of_blocks: Sequence | None = (
            None  # the last one refused for lack of blocks, while it waits
        )
        self._queue = queue

    def admit(self, sequence: Sequence, *, may_preempt: bool) -> bool:
        """Give the next waiting sequence a slot, and blocks for its known tokens. False if it must wait."""
        tenant = sequence.tenant
        while True:
            full = len(self.running) >= self.num_slots
            if full and self._queue.choose_victim(tenant, loses_blocks=False) is None:
                return False
            match = None if sequence in self.paused else sequence.table.match(sequence.reusable_tokens())
            short = not self._has_room(sequence, match)
            if not full and not short:
                self._start(sequence, match)
                return True
            if not full and self._preempt_paused(exclude=sequence):
                continue
            victim = self._queue.choose_victim(tenant, loses_blocks=short)
            if victim is None:
                if short:
                    self.short_of_blocks = sequence
                return False
            if not may_preempt:
                raise StepInFlight
            self._pause(victim)

    def ensure_blocks(self, sequence: Sequence, end: int, *, may_preempt: bool) -> None:
        """Find blocks for a running sequence's positions before `end`, or else preempt it."""
        while not sequence.table.can_grow(end):
            if self._preempt_paused():
                continue
            if not may_preempt:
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
        sequence.table.release_for_recompute(sequence.launched)
        sequence.launched = 0
        sequence.recomputing = True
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

    def _has_room(self, sequence: Sequence, match: Match | None) -> bool:
        if match is None:
            return sequence.table.can_grow(sequence.max_chunk_end())
        # Leave a spare block for each running sequence, or their growth would soon preempt this one.
        return sequence.table.can_adopt(match, len(sequence.tokens), spare_blocks=len(self.running))

    def _start(self, sequence: Sequence, match: Match | None) -> None:
        job = sequence.job
        if match is None:
            del self.paused[sequence]
        else:
            sequence.table.adopt(match)
            sequence.launched = match.position
            cached = min(match.position, sequence.output.prompt_tokens) - sequence.charged_until
            if sequence.is_first and cached > 0:
                job.cached_tokens += cached
                sequence.tenant.cached_tokens += cached if sequence.pays_for_prompt else 0
            sequence.output.cached_tokens = job.cached_tokens
            sequence.charged_until = max(sequence.charged_until, match.position)
        sequence.table.grow(sequence.max_chunk_end())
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

    def _preempt_paused(self, exclude: Sequence | None = None) -> bool:
        victim = next((sequence for sequence in reversed(self.paused) if sequence is not exclude), None)
        if victim is not None:
            self.preempt(victim)
        return victim is not None

    def _cheapest_to_preempt(self) -> Sequence:
        """The youngest sequence of the tenant that holds the most blocks for its weight.

        To ensure progress, one that is recomputing is not preempted again unless all are recomputing.
        """
        candidates = [sequence for sequence in reversed(self.running) if not sequence.recomputing]
        if not candidates:
            return next(reversed(self.running))
        held: Counter[Tenant] = Counter()
        for sequence in self.running:
            held[sequence.tenant] += len(sequence.table.blocks)
        return max(candidates, key=lambda sequence: held[sequence.tenant] / sequence.tenant.share.weight)
