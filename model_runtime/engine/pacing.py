"""Sizes steps by time, so that they hold up neither the streams in them nor the requests that arrive."""

import math
from typing import NamedTuple

from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Sequence, Tenant

# The step time to aim for. It is short because a new request has to wait for the current step.
TARGET_STEP_S = 0.06
# A step may take this long if that is what an efficient chunk needs.
LONGEST_STEP_S = 0.22
# A light tenant's prompt may have a step of its own for this long. Only busy tenants wait for it.
LONGEST_OWN_STEP_S = 0.5
EFFICIENT_WORK = 72  # 64 tokens with some context
FEWEST_TOKENS = 4  # prompts advance even when decoding alone takes too long

# While requests that should not wait keep coming, other steps take this share of their prompts' time.
ARRIVAL_WAIT_SHARE = 0.25
ARRIVAL_MEMORY_S = 20.0
# A step is efficient from this multiple of the lightest step's time, which is nearly all fixed cost.
# Flex work has no claim to efficiency, so its steps may be shorter.
EFFICIENT_STEPS, FLEX_STEPS = 4.0, 1.5


class _Arrival(NamedTuple):
    tenant: Tenant
    at: float
    work: float  # of its prompt, averaged with those before


class Pacer:
    """Estimates the time of a unit of work from past steps. A unit is one token with no context."""

    def __init__(self, doubling_context: float) -> None:
        """A token with `doubling_context` tokens in its window costs two units."""
        self._doubling_context = doubling_context
        self._unit_s: float | None = None
        self.decode_step_s = 0.0  # the usual time of a step without prompts
        self._lightest_s, self._lightest_rows = math.inf, math.inf
        self._now = 0.0  # when the last step ended
        self._arrival: _Arrival | None = None  # the latest that is not flex
        self._light_arrivals: list[_Arrival] = []  # the latest of the last two light tenants

    def token_work(self, sequence: Sequence, position: int) -> float:
        return 1 + min(position, sequence.policy.n_ctx) / self._doubling_context

    def prompt_work(self, sequence: Sequence) -> float:
        """Of all that the sequence has yet to read."""
        return sequence.pending * self.token_work(sequence, sequence.launched + sequence.pending // 2)

    def units(self, seconds: float) -> float:
        """The work that the device does in that time. It is 0 until a step has been measured."""
        return seconds / self._unit_s if self._unit_s else 0.0

    def spare_work(self, decoding: list[Sequence]) -> float:
        """The prompt work that a step may hold beside these sequences."""
        if not decoding or self._unit_s is None:
            return math.inf
        taken = self.decode_work(decoding)
        efficient = min(EFFICIENT_WORK, LONGEST_STEP_S / self._unit_s - taken)
        return max(TARGET_STEP_S / self._unit_s - taken, efficient)

    def fits_one_step(self, work: float) -> bool:
        return work <= self.units(LONGEST_OWN_STEP_S)

    def is_efficient(self, work: float) -> bool:
        """Whether a step with this much work would gain little from more."""
        return self._lightest_s < math.inf and work >= self.units(EFFICIENT_STEPS * self._lightest_s)

    def note_arrival(self, sequence: Sequence) -> None:
        """Call it when a request that is not flex first gets a slot."""
        tenant, work = sequence.tenant, self.prompt_work(sequence)
        self._arrival = self._averaged(self._arrival, tenant, work)
        if tenant.is_light:
            own = next((each for each in self._light_arrivals if each.tenant is tenant), None)
            others = [each for each in self._light_arrivals if each is not own]
            self._light_arrivals = [*others[-1:], self._averaged(own, tenant, work)]

    def step_work(self, tenant: Tenant) -> float:
        """The most work of a step that reads this tenant's prompts, given who else may arrive."""
        others = [each for each in self._light_arrivals if each.tenant is not tenant]
        return self._short_step(others[-1] if others else None, EFFICIENT_STEPS)

    def flex_step_work(self) -> float:
        """The most work of a step that holds only flex sequences."""
        return self._short_step(self._arrival, FLEX_STEPS)

    def work_by_sequence(self, plan: StepPlan) -> dict[Sequence, float]:
        works = {s: self.token_work(s, len(s.tokens)) for s in plan.decodes}
        for sequence, drafts in plan.drafts.items():
            works[sequence] *= 1 + len(drafts)
        for prefill in plan.prefills:
            middle = (prefill.start + prefill.end) // 2
            works[prefill.sequence] = (prefill.end - prefill.start) * self.token_work(
                prefill.sequence, middle
            )
        return works

    def advance(self, now: float) -> None:
        self._now = now

    def record(self, plan: StepPlan, seconds: float) -> None:
        if not plan.prefills and not plan.drafts:
            self._record_decode_step(len(plan.decodes), seconds)
        if not plan.prefills and self._unit_s is not None:
            return
        work = self.decode_work(plan.decodes)
        work += sum((p.end - p.start) * self.token_work(p.sequence, p.start) for p in plan.prefills)
        unit_s = max(seconds, 1e-9) / work
        if self._unit_s is not None and unit_s < self._unit_s:
            self._unit_s = math.sqrt(unit_s * self._unit_s)
        # A short step's time is mostly fixed cost, and so no sign that the machine has become slower.
        elif self._unit_s is None or seconds > TARGET_STEP_S / 2:
            self._unit_s = unit_s

    def decode_work(self, decoding: list[Sequence]) -> float:
        """The sum of `token_work` over the sequences, inlined because it runs in every step."""
        contexts = [s.launched if s.launched < s.policy.n_ctx else s.policy.n_ctx for s in decoding]
        return len(decoding) + sum(contexts) / self._doubling_context

    def _record_decode_step(self, rows: int, seconds: float) -> None:
        self.decode_step_s += 0.25 * (seconds - self.decode_step_s)
        if rows < self._lightest_rows:
            self._lightest_s, self._lightest_rows = seconds, rows
        elif rows == self._lightest_rows:
            self._lightest_s += 0.25 * (seconds - self._lightest_s)

    def _averaged(self, earlier: _Arrival | None, tenant: Tenant, work: float) -> _Arrival:
        """The geometric mean keeps one long prompt from outweighing many short ones."""
        return _Arrival(tenant, self._now, earlier.work**0.75 * work**0.25 if earlier else work)

    def _short_step(self, arrival: _Arrival | None, least_steps: float) -> float:
        if arrival is None or self._now - arrival.at > ARRIVAL_MEMORY_S or self._unit_s is None:
            return math.inf
        wanted = min(ARRIVAL_WAIT_SHARE * arrival.work, self.units(LONGEST_STEP_S))
        return max(wanted, self.units(least_steps * self._lightest_s))
