"""Plans each step under one token budget: running sequences get their token, and prompts fill the rest.

Interactive sequences are planned first, and then flex ones in the room that those leave.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from model_runtime.engine.allowance import Allowances
from model_runtime.engine.fairness import Queues
from model_runtime.engine.flex import FlexRoom
from model_runtime.engine.pacing import TARGET_STEP_S, Pacer
from model_runtime.engine.plan import Prefill, StepPlan
from model_runtime.engine.prompts import PromptPlanner, Room
from model_runtime.engine.sequence import Sequence
from model_runtime.engine.slots import Slots, StepInFlight
from model_runtime.engine.speculation.speculator import Speculator

Proposals = dict[Sequence, list[int]]


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    """The most tokens and rows of logits in a step. Each is at least the number of slots."""

    tokens: int
    outputs: int


class Scheduler:
    """Planning assigns slots and blocks but advances no sequence, so a plan can be discarded."""

    def __init__(
        self,
        limits: StepLimits,
        queues: Queues,
        slots: Slots,
        pacer: Pacer,
        speculator: Speculator | None,
        prompts: PromptPlanner,
        is_ready: Callable[[Sequence], bool],
    ) -> None:
        """`is_ready` tells whether a step may count on the draw of a sequence whose sampler is costly."""
        self._limits, self._queues, self._slots = limits, queues, slots
        self._pacer, self._speculator, self._prompts, self._is_ready = pacer, speculator, prompts, is_ready
        self.flex_room = FlexRoom()

    def plan(self, *, overlaps: bool) -> StepPlan | None:
        """The next step, when none is in flight. None if there is nothing to do.

        `overlaps` tells whether the step after it could be planned ahead, which drafts would prevent.
        """
        allowances = Allowances()
        plan, proposals = self._plan(allowances, overlaps=overlaps, may_preempt=True)
        for sequence, drafts in proposals.items():
            del drafts[allowances.take(sequence, len(drafts)) :]
            if count := sequence.table.reserve_drafts(sequence.launched, len(drafts)):
                plan.drafts[sequence] = drafts[:count]
        return None if plan.is_empty else plan

    def plan_ahead(self, in_flight: StepPlan) -> StepPlan | None:
        """The step after one whose tokens are not known yet. None if it has to wait for them."""
        if any(in_flight.drafts.values()):  # the next positions depend on how many drafts are accepted
            return None
        try:
            plan, proposals = self._plan(Allowances(), overlaps=True, may_preempt=False)
        except StepInFlight:
            return None
        # Drafts must follow a known token. If they would pay off, wait for the running step instead.
        return None if proposals or plan.is_empty else plan

    def _plan(
        self, allowances: Allowances, *, overlaps: bool, may_preempt: bool
    ) -> tuple[StepPlan, Proposals]:
        queue = self._queues.interactive
        decoding, prefilling = self._runnable(allowances, flex=False, may_preempt=may_preempt)
        room = self._room_beside(decoding)
        counts = self._prompts.fill(queue, decoding, prefilling, room, may_preempt=may_preempt)
        plan = self._assemble(decoding, counts, allowances, may_preempt=may_preempt)
        proposals = self._propose_drafts(plan, overlaps=overlaps)
        if not plan.prefills and not proposals:
            plan.interactive_rows = len(plan.decodes)
            if self._queues.flex.has_sequences:
                unlimited = self._add_flex(plan, allowances, may_preempt=may_preempt)
                proposals = self._propose_drafts(plan, overlaps=overlaps) if unlimited else {}
        # Group by adapter: for adjacent rows the kernels read an adapter's weights once.
        if [s for s in plan.decodes if s.adapter]:
            plan.decodes.sort(key=lambda sequence: sequence.adapter or "")
        return plan, proposals

    def _add_flex(self, plan: StepPlan, allowances: Allowances, *, may_preempt: bool) -> bool:
        """Returns whether flex work has the replica to itself."""
        rows, tokens, work = len(plan.decodes), math.inf, self._pacer.flex_step_work()
        if rows:
            tokens, work = self.flex_room.tokens(rows), math.inf
        elif self._queues.interactive.has_sequences:  # they sit this step out, and may be back for the next
            work = min(work, max(self._pacer.units(TARGET_STEP_S), 1))
        if not tokens:
            return False
        decoding, prefilling = self._runnable(allowances, flex=True, may_preempt=may_preempt)
        limited = min(tokens, work) < math.inf
        if limited:
            decoding = self._first_in_line(decoding, prefilling, tokens, work)
        room = self._room_beside(plan.decodes + decoding)
        room.tokens = int(min(room.tokens, tokens - len(decoding)))
        if work < math.inf:
            spare = work - self._pacer.decode_work(decoding)
            room.work = min(room.work, spare)
            room.tokens = min(room.tokens, max(int(spare), 0 if decoding else 1))
        room.may_admit = self._queues.interactive.next_tenant() is None
        counts = self._prompts.fill(self._queues.flex, decoding, prefilling, room, may_preempt=may_preempt)
        flex = self._assemble(decoding, counts, allowances, may_preempt=may_preempt)
        plan.decodes += flex.decodes
        plan.prefills = flex.prefills
        plan.flex_tokens = len(flex.decodes) + sum(prefill.end - prefill.start for prefill in flex.prefills)
        return not limited

    def _first_in_line(
        self, decoding: list[Sequence], prefilling: list[Sequence], tokens: float, work: float
    ) -> list[Sequence]:
        """The flex streams that fit a small room. Half of it is left for a prompt that goes before them."""
        decoding = sorted(decoding, key=_place_in_line)
        if tenant := self._queues.flex.next_tenant():
            prefilling = [*prefilling, tenant.waiting.first()]
        if decoding and prefilling and min(map(_place_in_line, prefilling)) < _place_in_line(decoding[0]):
            tokens, work = tokens / 2, work / 2
        for count, sequence in enumerate(decoding):
            work -= self._pacer.token_work(sequence, sequence.launched)
            if count >= tokens or (count and work < 0):
                return decoding[:count]
        return decoding

    def _room_beside(self, decoding: list[Sequence]) -> Room:
        return Room(self._limits.tokens - len(decoding), self._limits.outputs - len(decoding))

    def _runnable(
        self, allowances: Allowances, *, flex: bool, may_preempt: bool
    ) -> tuple[list[Sequence], list[Sequence]]:
        """One tier's running sequences that can decode, and those that read a prompt. Each has its blocks."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in list(self._slots.running):
            if sequence.flex is not flex:
                continue
            launched = sequence.launched
            if sequence.pending_draws and launched < sequence.table.capacity and launched < sequence.end:
                decoding.append(sequence)  # a shortcut for nearly every sequence of an overlapped step
                continue
            pending = sequence.pending
            if not pending or not sequence.has_slot or sequence.load:
                continue
            if launched + pending > sequence.table.capacity:
                self._slots.ensure_blocks(sequence, sequence.max_chunk_end(), may_preempt=may_preempt)
            (decoding if pending == 1 else prefilling).append(sequence)
        decoding = [
            s
            for s in decoding
            if (s.job.tokens_left is None and not s.sampler.is_costly) or self._may_draw(s, allowances)
        ]
        return decoding, prefilling

    def _may_draw(self, sequence: Sequence, allowances: Allowances) -> bool:
        if sequence.sampler.is_costly and not self._is_ready(sequence):
            return False
        return allowances.take(sequence) > 0

    def _assemble(
        self,
        decoding: list[Sequence],
        counts: dict[Sequence, int],
        allowances: Allowances,
        *,
        may_preempt: bool,
    ) -> StepPlan:
        for sequence, count in counts.items():
            if sequence.launched + count == len(sequence.tokens) and not self._may_draw(sequence, allowances):
                counts[sequence] -= 1  # the last token, which draws, has to wait
        # Planning may have paused some of them. One that then got a slot again is in `counts`.
        decodes = [s for s in decoding if s.has_slot and s not in counts] if may_preempt else decoding
        return StepPlan(decodes, [_prefill(s, count) for s, count in counts.items() if count and s.has_slot])

    def _propose_drafts(self, plan: StepPlan, *, overlaps: bool) -> Proposals:
        if self._speculator is None or plan.prefills or not plan.decodes:
            return {}
        spare_rows = min(self._limits.tokens, self._limits.outputs) - len(plan.decodes)
        return self._speculator.propose(plan.decodes, spare_rows, ends_overlap=overlaps)


def _place_in_line(sequence: Sequence) -> tuple[float, int]:
    return sequence.tenant.counter, sequence.priority


def _prefill(sequence: Sequence, count: int) -> Prefill:
    start, end, unscored = sequence.launched, sequence.launched + count, sequence.unscored
    scored = range(unscored.start, min(end, unscored.stop))
    return Prefill(sequence, start, end, scored, draws=end == len(sequence.tokens))
