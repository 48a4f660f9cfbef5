"""Hands out slots and blocks, and takes them back: admission, pausing and preemption."""

import time
from collections import Counter

from model_runtime.engine.fairness import Queues
from model_runtime.engine.kv.block_table import Match
from model_runtime.engine.offloading import Offloading
from model_runtime.engine.sequence import LOADS_PER_START, Sequence, Tenant


class StepInFlight(Exception):
    """A running sequence would have to be paused or preempted, but a step is still using it."""


class Slots:
    """Without `may_preempt`, a call that would have to stop a running sequence raises StepInFlight.

    A flex sequence takes nothing from one that is not, and gives up all that such a one needs.
    """

    def __init__(self, num_slots: int, queues: Queues, offloading: Offloading | None) -> None:
        self.num_slots = num_slots
        self.running: dict[Sequence, None] = {}  # in the order in which they got their slots
        self.paused: dict[Sequence, None] = {}
        self.preemptions = self.pool_hit_blocks = self.cold_reads = self.cold_tokens = 0
        self.short_of_blocks: Sequence | None = (
            None  # the last one refused for lack of blocks, while it waits
        )
        self._queues, self._offloading = queues, offloading

    def cached_position(self, sequence: Sequence) -> int:
        """How much of a sequence's prompt is in the cache, in any tier."""
        if self._offloading:
            return self._offloading.reach(sequence)
        return sequence.table.match(sequence.reusable_tokens()).position

    def collect_loads(self) -> None:
        """A sequence whose blocks have come goes to the front of its line, and finds them in the cache."""
        for sequence in self._offloading.collect() if self._offloading else ():
            self._pause(sequence)

    def admit(self, sequence: Sequence, *, may_preempt: bool) -> bool:
        """Give the next waiting sequence a slot, and blocks for its known tokens. False if it must wait."""
        while True:
            full = len(self.running) >= self.num_slots
            if full and self._choose_victim(sequence, loses_blocks=False) is None:
                return False
            match = None if sequence in self.paused else sequence.table.match(sequence.reusable_tokens())
            short = not self._has_room(sequence, match)
            if not full and not short:
                self._start(sequence, match)
                return True
            if not full and self._preempt_paused(sequence):
                continue
            victim = self._choose_victim(sequence, loses_blocks=short)
            if victim is None:
                if short and not sequence.flex:
                    self.short_of_blocks = sequence
                return False
            if not may_preempt:
                raise StepInFlight
            self._pause(victim)

    def ensure_blocks(self, sequence: Sequence, end: int, *, may_preempt: bool) -> None:
        """Find blocks for a running sequence's positions before `end`, or else preempt it."""
        while not sequence.table.can_grow(end):
            if self._preempt_paused(sequence):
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
        if sequence not in self.paused:  # it was waiting for a load, and held no blocks
            return
        del self.paused[sequence]
        sequence.table.release_for_recompute(sequence.launched)
        sequence.launched = 0
        sequence.recomputing = True
        self.preemptions += 1
        sequence.preemptions += 1

    def release(self, sequence: Sequence) -> None:
        """Take back all that a sequence holds, in whatever state it is."""
        self.running.pop(sequence, None)
        self.paused.pop(sequence, None)
        sequence.has_slot = False
        self._abandon_load(sequence)
        sequence.table.release()
        if self._offloading:
            self._offloading.save(sequence)
        self._queues[sequence.flex].remove(sequence)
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
        if match is None:
            del self.paused[sequence]
        elif not (self._offloading and self._offloading.restore(sequence, match.position)):
            self._adopt(sequence, match)
        if not sequence.load:
            sequence.table.grow(sequence.max_chunk_end())
        sequence.has_slot = True
        sequence.admitted_at = sequence.admitted_at or time.monotonic()
        self.running[sequence] = None
        self._queues[sequence.flex].grant(sequence)
        self._stop_waiting(sequence)
        sequence.job.update_waiting()

    def _adopt(self, sequence: Sequence, match: Match) -> None:
        job = sequence.job
        sequence.table.adopt(match)
        sequence.launched = match.position
        cached = min(match.position, sequence.output.prompt_tokens) - sequence.charged_until
        if sequence.is_first and cached > 0:
            job.cached_tokens += cached
            sequence.tenant.cached_tokens += cached if sequence.pays_for_prompt else 0
        sequence.output.cached_tokens = job.cached_tokens
        sequence.charged_until = max(sequence.charged_until, match.position)
        self.pool_hit_blocks += max(len(match.blocks) - sequence.loaded_blocks, 0)
        sequence.loads_left, sequence.loaded_blocks = LOADS_PER_START, 0
        if (uncached := sequence.output.prompt_tokens - match.position) > sequence.policy.n_ctx:
            self.cold_reads += 1
            self.cold_tokens += uncached

    def _abandon_load(self, sequence: Sequence) -> None:
        if sequence.load:
            sequence.load.abandoned, sequence.load = True, None

    def _pause(self, sequence: Sequence) -> None:
        del self.running[sequence]
        if not sequence.load:
            self.paused[sequence] = None
        self._abandon_load(sequence)
        sequence.has_slot = False
        self._queues[sequence.flex].enqueue(sequence, front=True)
        sequence.job.update_waiting()

    def _choose_victim(self, claimant: Sequence, *, loses_blocks: bool) -> Sequence | None:
        if not claimant.flex and (victim := self._queues.flex.least_urgent()):
            return victim
        return self._queues[claimant.flex].choose_victim(claimant.tenant, loses_blocks=loses_blocks)

    def _preempt_paused(self, claimant: Sequence) -> bool:
        """One that is not flex keeps its blocks for as long as any flex sequence has some."""
        others = [sequence for sequence in reversed(self.paused) if sequence is not claimant]
        victim = next((sequence for sequence in others if sequence.flex), None)
        if victim is None and others and self._queues.flex.least_urgent() is None and not claimant.flex:
            victim = others[0]
        if victim is not None:
            self.preempt(victim)
        return victim is not None

    def _cheapest_to_preempt(self) -> Sequence:
        """The least urgent, youngest sequence of the tenant that holds the most blocks for its weight.

        Flex sequences go first. To ensure progress, one that is recomputing is not preempted again unless
        all in its tier are recomputing.
        """
        tier = [sequence for sequence in self.running if sequence.flex] or list(self.running)
        candidates = [sequence for sequence in reversed(tier) if not sequence.recomputing]
        if not candidates:
            return tier[-1]
        held: Counter[Tenant] = Counter()
        for sequence in tier:
            held[sequence.tenant] += len(sequence.table.blocks)
        return max(candidates, key=lambda each: (held[each.tenant] / each.tenant.share.weight, each.priority))
