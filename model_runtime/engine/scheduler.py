"""Plans each step under one token budget: running sequences get their token, and prompts fill the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from model_runtime.engine.allowance import Allowances
from model_runtime.engine.fairness import FairQueue
from model_runtime.engine.pacing import FEWEST_TOKENS, Pacer
from model_runtime.engine.plan import Prefill, StepPlan
from model_runtime.engine.sequence import Sequence, Tenant
from model_runtime.engine.slots import Slots, StepInFlight
from model_runtime.engine.speculation.speculator import Speculator


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    """The most tokens and rows of logits in a step. Each is at least the number of slots."""

    tokens: int
    outputs: int


class Scheduler:
    def __init__(
        self,
        limits: StepLimits,
        queue: FairQueue,
        slots: Slots,
        pacer: Pacer,
        speculator: Speculator | None,
        on_admitted: Callable[[Sequence], None],
    ) -> None:
        self._limits, self._queue, self._slots = limits, queue, slots
        self._pacer, self._speculator, self._on_admitted = pacer, speculator, on_admitted
        self._shortest_first = False

    def plan(self, *, overlaps: bool) -> StepPlan | None:
        """The next step, when none is in flight. None if there is nothing to do.

        `overlaps` tells whether the step after it could be planned ahead, which drafts would prevent.
        """
        allowances = Allowances()
        plan = self._plan(allowances, may_preempt=True)
        if plan is not None and (proposals := self._propose_drafts(plan, overlaps=overlaps)):
            self._add_drafts(plan, proposals, allowances)
        return plan

    def plan_ahead(self, in_flight: StepPlan) -> StepPlan | None:
        """The step after one whose tokens are not known yet. None if it has to wait for them."""
        if any(in_flight.drafts.values()):  # the next positions depend on how many drafts are accepted
            return None
        try:
            plan = self._plan(Allowances(), may_preempt=False)
        except StepInFlight:
            return None
        # Drafts must follow a known token. If they would pay off, wait for the running step instead.
        return None if plan is not None and self._propose_drafts(plan, overlaps=True) else plan

    def _plan(self, allowances: Allowances, *, may_preempt: bool) -> StepPlan | None:
        """It assigns slots and blocks but advances no sequence, so the plan can be discarded."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in list(self._slots.running):
            launched = sequence.launched
            if sequence.pending_draws and launched < sequence.table.capacity and launched < sequence.end:
                decoding.append(sequence)  # a shortcut for nearly every sequence of an overlapped step
                continue
            pending = sequence.pending
            if not pending or not sequence.has_slot:
                continue
            if launched + pending > sequence.table.capacity:
                self._slots.ensure_blocks(sequence, sequence.max_chunk_end(), may_preempt=may_preempt)
            (decoding if pending == 1 else prefilling).append(sequence)

        decoding = [s for s in decoding if s.job.tokens_left is None or allowances.take(s)]
        counts = self._fill(decoding, prefilling, may_preempt=may_preempt)
        for sequence, count in counts.items():
            if sequence.launched + count == len(sequence.tokens) and not allowances.take(sequence):
                counts[sequence] -= 1  # the last token, which draws, has to wait
        # Planning may have paused some of them. One that then got a slot again is in `counts`.
        decodes = [s for s in decoding if s.has_slot and s not in counts] if may_preempt else decoding
        prefills = [_prefill(s, count) for s, count in counts.items() if count and s.has_slot]
        # Group by adapter: for adjacent rows the kernels read an adapter's weights once.
        if [s for s in decodes if s.adapter]:
            decodes.sort(key=lambda sequence: sequence.adapter or "")
        return StepPlan(decodes, prefills) if decodes or prefills else None

    def _fill(
        self, decoding: list[Sequence], prefilling: list[Sequence], *, may_preempt: bool
    ) -> dict[Sequence, int]:
        """Spend the rest of the budget on prompts, tenant by tenant: how many tokens each gets.

        A sequence is admitted only when its first chunk runs, so that it finds in the cache what those
        before it have computed.
        """
        counts: dict[Sequence, int] = {}
        next_waiting = self._queue.next_tenant()
        if next_waiting is None and not prefilling:
            return counts
        tokens = self._limits.tokens - len(decoding)
        outputs = self._limits.outputs - len(decoding)
        work = self._pacer.spare_work(decoding)
        self._shortest_first = not self._shortest_first
        first_done: Tenant | None = None  # the tenant of the first prompt that this step completes
        while tokens > 0 and outputs > 0 and (work >= 1 or not counts):
            sequence = self._next_prompt(
                [s for s in prefilling if s.has_slot and s not in counts], next_waiting
            )
            if sequence is None:
                break
            if first_done and len(sequence.tenant.running) > 2 * len(first_done.running):
                break  # do not delay that first token with the prompt of a far busier tenant
            if not sequence.has_slot:
                if not self._slots.admit(sequence, may_preempt=may_preempt):
                    next_waiting = None  # admit no other, or a large request could starve
                    continue
                self._on_admitted(sequence)
                next_waiting = self._queue.next_tenant()
            token_work = self._pacer.token_work(sequence, sequence.launched)
            count = min(
                sequence.max_chunk_end() - sequence.launched, outputs if sequence.unscored else tokens
            )
            count = counts[sequence] = int(min(count, tokens, max(work / token_work, FEWEST_TOKENS)))
            tokens -= count
            outputs -= count if sequence.unscored else 1
            work -= count * token_work
            if first_done is None and count == sequence.pending:
                first_done = sequence.tenant
        return counts

    def _next_prompt(self, prefilling: list[Sequence], next_waiting: Tenant | None) -> Sequence | None:
        """The tenant with the lowest rank goes first, and within a tenant the oldest sequence.

        In every other step a much shorter prompt overtakes, so that it need not wait for a long one.
        """
        tenants = [sequence.tenant for sequence in prefilling] + ([next_waiting] if next_waiting else [])
        if not tenants:
            return None
        tenant = min(tenants, key=attrgetter("prompt_rank"))
        own = [sequence for sequence in prefilling if sequence.tenant is tenant]
        if tenant is next_waiting:
            own.append(next(iter(tenant.waiting)))
        shortest = min(own, key=attrgetter("pending"))
        return shortest if self._shortest_first and 2 * shortest.pending < own[0].pending else own[0]

    def _propose_drafts(self, plan: StepPlan, *, overlaps: bool) -> dict[Sequence, list[int]]:
        if self._speculator is None or plan.prefills:
            return {}
        spare_rows = min(self._limits.tokens, self._limits.outputs) - len(plan.decodes)
        return self._speculator.propose(plan.decodes, spare_rows, ends_overlap=overlaps)

    def _add_drafts(
        self, plan: StepPlan, proposals: dict[Sequence, list[int]], allowances: Allowances
    ) -> None:
        for sequence, drafts in proposals.items():
            del drafts[allowances.take(sequence, len(drafts)) :]
            if count := sequence.table.reserve_drafts(sequence.launched, len(drafts)):
                plan.drafts[sequence] = drafts[:count]


def _prefill(sequence: Sequence, count: int) -> Prefill:
    start, end, unscored = sequence.launched, sequence.launched + count, sequence.unscored
    scored = range(unscored.start, min(end, unscored.stop))
    return Prefill(sequence, start, end, scored, draws=end == len(sequence.tokens))
