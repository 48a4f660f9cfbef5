"""The engine without its thread: each call of `step` plans, runs and records."""

import time
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

from model_runtime.engine.adapters import AdapterStore
from model_runtime.engine.block_pool import BlockPool
from model_runtime.engine.block_table import window_blocks
from model_runtime.engine.fairness import OUTPUT_TOKEN_COST, FairQueue
from model_runtime.engine.jobs import Jobs
from model_runtime.engine.pacing import Pacer
from model_runtime.engine.plan import Assignment, StepPlan
from model_runtime.engine.runner import build_chunks, build_draws
from model_runtime.engine.scheduler import Scheduler, StepLimits
from model_runtime.engine.sequence import Ending, Sequence, sampler_failure
from model_runtime.engine.slots import Slots
from model_runtime.engine.speculation import Speculator
from model_runtime.request import TokenLogprobs
from model_runtime.sampling.guard import SamplerGuard
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.backend import Decoder, Step
from slotwise_kernels.sampling import Drawn


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    window: int
    trained_tokens: int
    num_slots: int
    num_blocks: int  # at least one window's
    limits: StepLimits
    doubling_context: float  # the context at which attention doubles a token's cost
    speculation: bool = True
    description: str = ""


class LaunchedStep(NamedTuple):
    plan: StepPlan
    step: Step
    planned_at: float


class EngineCore:
    """One thread owns all of it. `clock` times steps, and decides only their size."""

    def __init__(
        self,
        config: EngineConfig,
        decoder: Decoder,
        guard: SamplerGuard,
        vocabulary: Vocabulary,
        adapters: AdapterStore,
        clock: abc.Callable[[], float] = time.perf_counter,
    ) -> None:
        self.config, self.decoder, self.guard, self.vocabulary = config, decoder, guard, vocabulary
        self.adapters = adapters
        self.pool = BlockPool(config.num_blocks)
        self.queue = FairQueue()
        self.slots = Slots(config.num_slots, self.pool, self.queue)
        self.jobs = Jobs(vocabulary, self.pool, self.queue, self.slots, adapters)
        self.speculator = Speculator() if config.speculation else None
        self._pacer = Pacer(config.doubling_context)
        self._scheduler = Scheduler(
            config.limits, self.pool, self.queue, self.slots, self._pacer, self.speculator, self.jobs.admitted
        )
        self._clock = clock
        self._finished_at = clock()
        self.in_flight: LaunchedStep | None = None

    def step(self) -> bool:
        """Advance by one step. False if nothing can happen before a request, a deadline or an adapter comes.

        With a decoder that overlaps, it leaves a step in flight, and the next call records that.
        """
        self.jobs.expire(time.time())
        if self.in_flight is not None:
            self.in_flight = self._overlap(self.in_flight)
            return True
        if self.adapters.has_news:
            self.jobs.load_adapters()
        planned_at, overlaps = self._clock(), self.guard.overlaps(self.decoder)
        plan = self._scheduler.plan(overlaps=overlaps)
        if plan is None:
            return self.adapters.has_news
        draws = build_draws(plan)
        launched = LaunchedStep(plan, self.guard.launch(self.decoder, build_chunks(plan), draws), planned_at)
        if overlaps:
            self.in_flight = launched
        else:
            self._finish(launched)
        return True

    def check_integrity(self) -> None:
        sequences = [sequence for job in self.jobs.open for sequence in job.sequences]
        self.pool.check_integrity(sequence.table.blocks for sequence in sequences)
        assert len(self.slots.running) <= self.config.num_slots
        tenants = self.queue.tenants.values()
        assert set(self.slots.running) == {sequence for tenant in tenants for sequence in tenant.running}
        assert len(sequences) == sum(len(tenant.running) + len(tenant.waiting) for tenant in tenants)
        for sequence in sequences:
            assert sequence.has_slot == (sequence in self.slots.running)
            assert sequence.has_slot != (sequence in sequence.tenant.waiting)
            assert sequence.has_slot or bool(sequence.table.blocks) == (sequence in self.slots.paused)
            # A step that is planned ahead comes before the blocks of the last shift are freed.
            assert self.in_flight or len(sequence.table.blocks) <= window_blocks(sequence.policy.n_ctx)

    def _overlap(self, running: LaunchedStep) -> LaunchedStep | None:
        """Queue the next forward pass behind `running`, record that, and then launch the next sampler.

        Returns the next step, or None if it cannot be planned before `running` is recorded.
        """
        planned_at, decoder = self._clock(), self.decoder
        if (
            self.guard.overlaps(decoder)
            and not self.adapters.has_news
            and (plan := self._scheduler.plan_ahead(running.plan))
        ):
            forward = decoder.launch(build_chunks(plan), ())
            self._finish(running)
            return LaunchedStep(plan, self.guard.sample(forward, build_draws(plan)), planned_at)
        self._finish(running)
        return None

    def _finish(self, launched: LaunchedStep) -> None:
        """Wait for a step, and record its time and its tokens."""
        plan, drawn = launched.plan, launched.step.result()
        now = self._clock()
        seconds, self._finished_at = now - max(launched.planned_at, self._finished_at), now
        self._pacer.record(plan, seconds)
        if self.speculator is not None:
            self.speculator.record(plan, seconds)
        start = 0
        for assignment in plan.assignments:
            end = start + len(assignment.scored) + assignment.num_draws
            if not assignment.sequence.ended:
                self._record(assignment, drawn[start:end])
            start = end

    def _record(self, assignment: Assignment, drawn: list[Drawn]) -> None:
        sequence, error = assignment.sequence, assignment.error
        output = sequence.output
        if assignment.scored and error is None:
            scores, drawn = drawn[: len(assignment.scored)], drawn[len(assignment.scored) :]
            error = next((score.error for score in scores if score.error), None)
            output.prompt_logprobs += [
                TokenLogprobs(score.token, score.logprob, score.top) for score in scores
            ]
        if error is None:
            if sequence.reached < sequence.given_tokens:
                self._charge_prompt(sequence, min(assignment.end, sequence.given_tokens) - sequence.reached)
            written = assignment.end
            if drawn:
                known = len(sequence.tokens)
                error = self._accept(sequence, drawn, assignment.drafts)
                if assignment.drafts:  # those that were right are written too
                    written = sequence.launched = written + max(len(sequence.tokens) - known - 1, 0)
            sequence.reached = max(sequence.reached, written)

        if error is not None:
            self.jobs.end_sequence(sequence, Ending("error", error))
            return
        sequence.table.commit(written)
        if output.ended:
            self.jobs.end_sequence(sequence, Ending(output.ended))
        elif drawn:
            self.jobs.send(sequence.job, output.take_delta())
        if sequence.job.unstarted and written >= output.prompt_tokens:
            self.jobs.start_next_choice(sequence.job, after=sequence)

    def _charge_prompt(self, sequence: Sequence, count: int) -> None:
        """Each choice's own work counts against its tenant's share, but a prompt is billed only once."""
        count = max(count, 0)
        self.queue.charge(sequence, count)
        if sequence.pays_for_prompt:
            sequence.computed_tokens += count
            sequence.tenant.prompt_tokens += count

    def _accept(self, sequence: Sequence, drawn: list[Drawn], drafts: abc.Sequence[int]) -> str | None:
        """Take each draw for as long as the drafts before it were right. Returns an error, if any."""
        output, tenant = sequence.output, sequence.tenant
        sequence.undrawn -= 1
        sequence.replaying = False
        sequence.first_token_at = sequence.first_token_at or time.monotonic()
        known, shifts, error = len(sequence.tokens), output.shifts, None
        for index, draw in enumerate(drawn):
            if draw.error is not None and output.limit:
                error = draw.error
                break
            output.accept(draw)
            if output.ended:
                break
            try:
                sequence.sampler.accept(draw)
            except Exception as failure:
                error = sampler_failure(failure)
                break
            if index == len(drafts) or draw.token != drafts[index]:
                break
        count = len(sequence.tokens) - known
        self.queue.charge(sequence, OUTPUT_TOKEN_COST * count)
        tenant.output_tokens += count
        tenant.shifts += output.shifts - shifts
        if drafts and self.speculator is not None:
            self.speculator.drafted += len(drafts)
            self.speculator.accepted += max(count - 1, 0)
        return error
