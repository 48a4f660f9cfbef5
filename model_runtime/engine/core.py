"""The engine without its thread: each call of `step` plans, runs and records."""

import time
from collections import abc
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from model_runtime.engine.adapters import AdapterStore
from model_runtime.engine.device_time import share_out
from model_runtime.engine.encoding import Encoder, PictureTower
from model_runtime.engine.fairness import FairQueue, Queues
from model_runtime.engine.jobs import Jobs
from model_runtime.engine.kv.block_pool import blocks_for
from model_runtime.engine.kv.block_table import window_blocks
from model_runtime.engine.kv.cache import KvCache
from model_runtime.engine.kv.offload.copier import Copier
from model_runtime.engine.kv.offload.tiers import Tier
from model_runtime.engine.offloading import Offloading
from model_runtime.engine.pacing import Pacer
from model_runtime.engine.plan import StepPlan
from model_runtime.engine.pooled_draws import TOO_SLOW, PooledDraws
from model_runtime.engine.prompts import PromptPlanner
from model_runtime.engine.recorder import Recorder
from model_runtime.engine.runner import build_chunks, build_draws
from model_runtime.engine.scheduler import Scheduler, StepLimits
from model_runtime.engine.sequence import Ending, Sequence
from model_runtime.engine.slots import Slots
from model_runtime.engine.speculation.draft_model import DraftModel
from model_runtime.engine.speculation.speculator import Speculator
from model_runtime.sampling.self_check.guard import SamplerGuard
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.backend import Decoder, Step
from slotwise_kernels.layers.spec import PictureSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    window: int
    trained_tokens: int
    num_slots: int
    num_blocks: int  # at least one window's
    sliding_blocks: int = 0  # in the sliding layers' pool; with 0, they use the other layers' blocks
    sliding_window: int = 0  # the widest of those layers'
    num_states: int = 0  # in the pool of recurrent states
    limits: StepLimits
    doubling_context: float  # the context at which attention doubles a token's cost
    speculation: bool = True
    ranks: int = 1
    pictures: PictureSpec | None = None
    description: str = ""


class LaunchedStep(NamedTuple):
    plan: StepPlan
    step: Step
    planned_at: float


class EngineCore:
    """Not thread-safe. `clock` measures steps; their times decide the sizes of chunks and drafts only."""

    def __init__(
        self,
        config: EngineConfig,
        decoder: Decoder,
        guard: SamplerGuard,
        vocabulary: Vocabulary,
        adapters: AdapterStore,
        clock: Callable[[], float] = time.perf_counter,
        tiers: abc.Sequence[Tier] = (),
        tower: PictureTower | None = None,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.config, self.decoder, self.guard, self.vocabulary = config, decoder, guard, vocabulary
        self.adapters = adapters
        self.cache = KvCache(
            config.num_blocks,
            config.sliding_blocks,
            config.sliding_window,
            config.num_states,
            config.limits.tokens,
            decoder,
        )
        self.pool = self.cache.blocks
        self.queues = Queues(FairQueue(), FairQueue())
        self._pacer = Pacer(config.doubling_context)
        self.offloading = Offloading(Copier(decoder, tiers), self._pacer) if tiers else None
        self.slots = Slots(config.num_slots, self.queues, self.offloading)
        self.jobs = Jobs(vocabulary, self.cache, self.queues, self.slots, adapters, config.pictures)
        self.encoder = Encoder(tower) if tower else None
        self._draft_model = draft_model
        self.speculator = Speculator(draft_model) if config.speculation else None
        self.draws = PooledDraws(self._pacer)
        prompts = PromptPlanner(self.slots, self._pacer, self.jobs.admitted, clock, self.encoder)
        self._scheduler = Scheduler(
            config.limits, self.queues, self.slots, self._pacer, self.speculator, prompts, self.draws.is_ready
        )
        self._recorder = Recorder(self.jobs, self.queues, self._pacer, self.speculator)
        self._clock = clock
        self._finished_at = clock()
        self._busy_since: float | None = None  # the start of the time that no step has accounted for yet
        self.busy_s = 0.0
        self.in_flight: LaunchedStep | None = None

    def step(self) -> bool:
        """Advance by one step. False if nothing can happen before a request, deadline, load or draw comes.

        With a decoder that overlaps, it leaves a step in flight, and the next call records that.
        """
        self.jobs.expire(time.time())
        self.slots.collect_loads()
        if self.encoder:
            self._collect_pictures(self.encoder)
        for job in self.draws.sweep():
            self.jobs.end_job(job, TOO_SLOW)
        if self.in_flight is not None:
            self.in_flight = self._overlap(self.in_flight)
            return True
        if self.adapters.needs_update:
            self.jobs.load_adapters()
        planned_at, overlaps = self._clock(), self.guard.overlaps(self.decoder)
        self._pacer.advance(planned_at)
        plan = self._scheduler.plan(overlaps=overlaps)
        if plan is None:
            self._busy_since = None
            return self.adapters.needs_update
        if self._busy_since is None:
            self._busy_since = planned_at
        if self._draft_model:  # its time is billed with the step's, but says nothing of the model's speed
            planned_at += self._draft_model.take_seconds()
        if costly := plan.costly():
            planned_at += self._gather(plan, costly, overlaps=overlaps)
            if plan.is_empty:
                return True
        draws = build_draws(plan)
        launched = LaunchedStep(plan, self.guard.launch(self.decoder, build_chunks(plan), draws), planned_at)
        if overlaps:
            self.in_flight = launched
        else:
            self._finish(launched)
        return True

    def drop_cache(self, tenant: str, done: Future[None]) -> None:
        """Forget a tenant's cached blocks in every tier. Those that its running requests hold stay."""
        for pool in self.cache.pools:
            pool.drop(tenant)
        if self.encoder:
            self.encoder.drop(tenant)
        if self.offloading:
            self.offloading.copier.drop(tenant, done)
        else:
            done.set_result(None)

    def close(self) -> None:
        self.draws.pool.close()
        if self.encoder:
            self.encoder.pool.close()
        self.guard.wait()
        if self.offloading:
            self.offloading.copier.close()
        if self._draft_model:
            self._draft_model.decoder.close()
        self.decoder.close()

    def check_integrity(self) -> None:
        sequences = [sequence for job in self.jobs.open for sequence in job.sequences]
        lent = list(self.offloading.held()) if self.offloading else []
        self.cache.check_integrity([sequence.table for sequence in sequences], lent)
        assert len(self.slots.running) <= self.config.num_slots
        tenants = [tenant for queue in self.queues for tenant in queue.tenants.values()]
        assert set(self.slots.running) == {sequence for tenant in tenants for sequence in tenant.running}
        assert len(sequences) == sum(len(tenant.running) + len(tenant.waiting) for tenant in tenants)
        for sequence in sequences:
            assert sequence.has_slot == (sequence in self.slots.running)
            assert sequence.has_slot != (sequence in sequence.tenant.waiting)
            assert sequence.has_slot or bool(sequence.table.blocks) == (sequence in self.slots.paused)
            # A step planned ahead allocates before the last shift's blocks are freed, so it may hold more.
            # So may one that reads across shifts.
            ahead = blocks_for(min(self.config.limits.tokens, sequence.pending - 1))
            assert (
                self.in_flight or len(sequence.table.blocks) <= window_blocks(sequence.policy.n_ctx) + ahead
            )

    def _collect_pictures(self, encoder: Encoder) -> None:
        """The tower's time counts as the device's, and costs what the model reads in that time."""
        for sequence, seconds, _, error in encoder.collect():
            self.busy_s += seconds
            share_out(seconds, {sequence: 1.0})
            if not sequence.ended:
                self.queues[sequence.flex].charge(sequence, self._pacer.units(seconds))
                if error:
                    self.jobs.end_job(sequence.job, Ending("error", error))

    def _overlap(self, running: LaunchedStep) -> LaunchedStep | None:
        """Queue the next forward pass behind `running`, record that, and then launch the next sampler.

        Returns the next step, or None if it cannot be planned before `running` is recorded.
        """
        planned_at, decoder = self._clock(), self.decoder
        self._pacer.advance(planned_at)
        if (
            self.guard.overlaps(decoder)
            and not self.adapters.needs_update
            and (plan := self._scheduler.plan_ahead(running.plan))
        ):
            if costly := plan.costly():
                self.draws.gather(plan, costly, overlaps=True)
                costly = plan.costly()
            if not plan.is_empty:
                forward = decoder.launch(build_chunks(plan), ())
                self._finish(running)
                self.draws.gather_rest(plan, costly)
                return LaunchedStep(plan, self.guard.sample(forward, build_draws(plan)), planned_at)
        self._finish(running)
        return None

    def _gather(self, plan: StepPlan, costly: list[Sequence], *, overlaps: bool) -> float:
        """Get a plan's costly draws. The device is idle meanwhile, so that time is theirs. Returns it."""
        began = self._clock()
        self.draws.gather(plan, costly, overlaps=overlaps)
        waited_s = self._clock() - began
        assert self._busy_since is not None
        self._busy_since += waited_s
        self.busy_s += waited_s
        share_out(waited_s, dict.fromkeys(costly, 1.0))
        return waited_s

    def _finish(self, launched: LaunchedStep) -> None:
        """Wait for a step, and record its time and its tokens."""
        plan, drawn = launched.plan, launched.step.result()
        now = self._clock()
        seconds, self._finished_at = now - max(launched.planned_at, self._finished_at), now
        assert self._busy_since is not None
        busy_s, self._busy_since = now - self._busy_since, now  # with the host's work since the last step
        self.busy_s += busy_s
        share_out(busy_s, self._pacer.work_by_sequence(plan))
        self._pacer.record(plan, seconds)
        self._scheduler.flex_room.record(plan, seconds)
        if self.speculator is not None and not (plan.interactive_rows and plan.flex_tokens):
            self.speculator.record(plan, seconds)
        lengths = {each: len(each.tokens) for each in plan.first_draws()} if self._draft_model else {}
        self._recorder.record(plan, drawn)
        if self._draft_model:
            self._draft_model.observe(plan, launched.step, lengths)
