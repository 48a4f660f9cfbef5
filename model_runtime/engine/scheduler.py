"""Plans each step under one token budget: running sequences get their token, and prompts fill the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from model_runtime.engine.fairness import FairQueue, Tenant
from model_runtime.engine.kv.block_pool import BlockPool
from model_runtime.engine.pacing import FEWEST_TOKENS, Pacer
from model_runtime.engine.plan import Prefill, StepPlan
from model_runtime.engine.sequence import Sequence
from model_runtime.engine.slots import Slots, StepInFlight
from model_runtime.engine.speculation.speculator import Speculator


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    """Both exceed the number of slots, so that every running sequence gets its token."""

    tokens: int
    outputs: int


class Scheduler:
    def __init__(
        self,
        limits: StepLimits,
        pool: BlockPool,
        queue: FairQueue,
        slots: Slots,
        pacer: Pacer,
        speculator: Speculator | None,
        on_admitted: Callable[[Sequence], None],
    ) -> None:
        self._limits, self._pool, self._queue, self._slots = limits, pool, queue, slots
        self._pacer, self._speculator, self._on_admitted = pacer, speculator, on_admitted
        self._shortest_first = False

    def plan(self, *, overlaps: bool) -> StepPlan | None:
        """The next step, when none is in flight. None if there is nothing to do.

        `overlaps` tells whether the step after it could be planned ahead, which drafts would prevent.
        """
        plan = self._plan(displace=True)
        if plan is not None and (proposals := self._propose_drafts(plan, overlaps=overlaps)):
            self._add_drafts(plan, proposals)
        return plan

    def plan_ahead(self, in_flight: StepPlan) -> StepPlan | None:
        """The step after one whose tokens are not known yet. None if it has to wait for them."""
        if any(in_flight.drafts.values()):  # where its sequences go on depends on how many are accepted
            return None
        try:
            plan = self._plan(displace=False)
        except StepInFlight:
            return None
        # A draft has to follow a known token, so drafts that pay are worth the wait.
        return None if plan is not None and self._propose_drafts(plan, overlaps=True) else plan

    def _plan(self, *, displace: bool) -> StepPlan | None:
        """Changes who holds slots and blocks, but nothing else, so a plan may be thrown away."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in list(self._slots.running):
            launched = sequence.launched
            if sequence.undrawn and launched < sequence.table.capacity and launched < sequence.end:
                decoding.append(sequence)  # a shortcut for nearly every sequence of an overlapped step
                continue
            pending = sequence.pending
            if not pending or not sequence.has_slot:
                continue
            if launched + pending > sequence.table.capacity:
                self._slots.provide(sequence, sequence.horizon(), displace=displace)
            (decoding if pending == 1 else prefilling).append(sequence)

        counts = self._fill(decoding, prefilling, displace=displace)
        # Some may have lost their slot on the way; one that was given it back is in `counts`.
        decodes = [s for s in decoding if s.has_slot and s not in counts] if displace else decoding
        prefills = [_prefill(s, count) for s, count in counts.items() if s.has_slot]
        # Neighbours with the same adapter share one reading of its weights.
        if [s for s in decodes if s.adapter]:
            decodes.sort(key=lambda sequence: sequence.adapter or "")
        return StepPlan(decodes, prefills) if decodes or prefills else None

    def _fill(
        self, decoding: list[Sequence], prefilling: list[Sequence], *, displace: bool
    ) -> dict[Sequence, int]:
        """Spend the rest of the budget on prompts, tenant by tenant: how many tokens each gets.

        A sequence is admitted only when its first chunk runs, so that it finds in the cache what those
        before it have computed.
        """
        counts: dict[Sequence, int] = {}
        line = self._queue.first_in_line()
        if line is None and not prefilling:
            return counts
        tokens = self._limits.tokens - len(decoding)
        outputs = self._limits.outputs - len(decoding)
        work = self._pacer.spare_work(decoding)
        self._shortest_first = not self._shortest_first
        answered: Tenant | None = None  # the first whose prompt this step completes
        while tokens > 0 and outputs > 0 and (work >= 1 or not counts):
            sequence = self._next_prompt([s for s in prefilling if s.has_slot and s not in counts], line)
            if sequence is None:
                break
            if answered and len(sequence.tenant.running) > 2 * len(answered.running):
                break  # a first token does not wait for the prompt of a far busier tenant
            if not sequence.has_slot:
                if not self._slots.admit(sequence, displace=displace):
                    line = None  # nobody may overtake it, or a large request would wait for ever
                    continue
                self._on_admitted(sequence)
                line = self._queue.first_in_line()
            token_work = self._pacer.token_work(sequence, sequence.launched)
            count = min(sequence.horizon() - sequence.launched, outputs if sequence.unscored else tokens)
            count = counts[sequence] = int(min(count, tokens, max(work / token_work, FEWEST_TOKENS)))
            tokens -= count
            outputs -= count if sequence.unscored else 1
            work -= count * token_work
            if answered is None and count == sequence.pending:
                answered = sequence.tenant
        return counts

    def _next_prompt(self, prefilling: list[Sequence], line: Tenant | None) -> Sequence | None:
        """The tenant with the lowest rank goes first, and within a tenant the oldest sequence.

        In every other step a much shorter prompt overtakes, so that it need not wait for a long one.
        """
        tenants = [sequence.tenant for sequence in prefilling] + ([line] if line else [])
        if not tenants:
            return None
        tenant = min(tenants, key=attrgetter("prompt_rank"))
        own = [sequence for sequence in prefilling if sequence.tenant is tenant]
        if tenant is line:
            own.append(next(iter(tenant.waiting)))
        shortest = min(own, key=attrgetter("pending"))
        return shortest if self._shortest_first and 2 * shortest.pending < own[0].pending else own[0]

    def _propose_drafts(self, plan: StepPlan, *, overlaps: bool) -> dict[Sequence, list[int]]:
        if self._speculator is None or plan.prefills:
            return {}
        spare_rows = min(self._limits.tokens, self._limits.outputs) - len(plan.decodes)
        return self._speculator.propose(plan.decodes, spare_rows, ends_overlap=overlaps)

    def _add_drafts(self, plan: StepPlan, proposals: dict[Sequence, list[int]]) -> None:
        for sequence, drafts in proposals.items():
            end = sequence.launched + 1 + len(drafts)
            # A guess is no reason to preempt anybody.
            if sequence.table.shortfall(end) <= self._pool.num_available:
                sequence.table.grow(end)
                plan.drafts[sequence] = drafts


def _prefill(sequence: Sequence, count: int) -> Prefill:
    start, end, unscored = sequence.launched, sequence.launched + count, sequence.unscored
    scored = range(unscored.start, min(end, unscored.stop))
    return Prefill(sequence, start, end, scored, draws=end == len(sequence.tokens))
