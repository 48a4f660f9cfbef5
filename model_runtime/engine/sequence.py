"""The engine's two nouns: a job is one request, and a sequence is one of its choices."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from model_runtime.engine.kv.block_table import BlockTable
from model_runtime.engine.output import Output
from model_runtime.engine.waiting import WaitingRoom
from model_runtime.request import Delta, Finish, GenerationRequest, Resume, StopReason
from model_runtime.sampling.state import RequestSampler
from model_runtime.status import SlotStatus, TenantWork
from slotwise_kernels.batch import Chunk

if TYPE_CHECKING:
    from model_runtime.engine.fairness import Tenant
    from model_runtime.engine.speculation.ngrams import NgramDrafter

logger = logging.getLogger(__name__)

Sink = Callable[[Delta], None]


class Ending(NamedTuple):
    reason: StopReason
    error: str | None = None
    replica_failed: bool = False
    no_token_left: bool = False


def sampler_failure(error: Exception) -> str:
    """Log an error in one request's sampler state, which must not harm the others, and describe it."""
    logger.error("A request's sampler failed", exc_info=error)
    return f"the sampler failed: {type(error).__name__}"


class Job:
    """An accepted request, which has entered `room`.

    Its choices become sequences one at a time: the first alone, until it has put the prompt in the cache,
    and each further one when the one before gets a slot. So waiting choices take no memory.
    """

    def __init__(
        self, request: GenerationRequest, sampler: RequestSampler, sink: Sink, room: WaitingRoom
    ) -> None:
        self.request, self.sampler, self.sink = request, sampler, sink
        self.unstarted = deque(request.resume or map(Resume, range(request.settings.n)))
        self.sequences: dict[Sequence, None] = {}  # started and not ended
        self.newest: Sequence | None = None
        self.cache_root = b""
        self.cached_tokens = 0
        # After a failover, the prompt was paid for if any choice came far enough to show it.
        self.pays_for_prompt = len(self.unstarted) == request.settings.n and not any(
            resume.tokens for resume in self.unstarted
        )
        self.arrived_at = time.monotonic()
        self._room = room
        self._in_room = True

    @property
    def is_open(self) -> bool:
        return bool(self.sequences or self.unstarted)

    def update_waiting(self) -> None:
        """To be called when one of its choices gains or loses a slot, or ends."""
        waiting = self.is_open and not any(sequence.has_slot for sequence in self.sequences)
        if waiting and not self._in_room:
            self._room.enter(self.request.share.tenant, returning=True)
        elif self._in_room and not waiting:
            self._room.leave(self.request.share.tenant)
        self._in_room = waiting

    def abandon(self, ending: Ending) -> None:
        """Send each open choice's last delta and give nothing back: for an engine that has failed."""
        for sequence in self.sequences:
            self.sink(sequence.last_delta(ending))
        for resume in self.unstarted:
            self.sink(self.unstarted_delta(resume, ending))

    def unstarted_delta(self, resume: Resume, ending: Ending) -> Delta:
        """The last delta of a choice that never became a sequence."""
        policy, prompt_tokens = self.request.context, len(self.request.prompt)
        shifts = policy.shifts(prompt_tokens + len(resume.tokens) - 2)
        finish = Finish(
            **ending._asdict(),
            prompt_tokens=prompt_tokens,
            cached_tokens=self.cached_tokens,
            output_tokens=len(resume.tokens),
            shifts=shifts,
            dropped_tokens=shifts * policy.n_discard,
            queue_s=time.monotonic() - self.arrived_at,
        )
        return Delta(resume.choice, mirostat_mu=resume.mirostat_mu, finish=finish)


class Sequence:
    """Waiting (no slot, no blocks), running (both), paused (blocks alone) or ended."""

    def __init__(self, job: Job, tenant: "Tenant", resume: Resume, output: Output, table: BlockTable) -> None:
        request = job.request
        policy, adapter = request.context, request.adapter
        self.job, self.tenant, self.output, self.table = job, tenant, output, table
        self.policy, self.adapter = policy, adapter
        self.tokens = output.tokens
        self.sampler = job.sampler.choice(resume.choice, resume if request.resume else None)
        self.drafter: NgramDrafter | None = None
        # Filled in again for each step, which takes half as long as making a new one.
        self.chunk = Chunk(
            (), 0, (), n_keep=policy.n_keep, group=policy.group, neighbours=policy.neighbours, adapter=adapter
        )
        self.is_first = job.newest is None
        self.has_slot = False
        self.ended = False

        # Positions. The last token of the output is never evaluated.
        self.end = output.prompt_tokens + max(output.limit - 1, 0)
        self.given_tokens = len(output.tokens)  # the prompt, and what was resumed
        self.launched = 0  # those before it are in its blocks, or will be once the launched steps complete
        self.reached = 0  # how far it has ever come through those given; going there again is free
        self.undrawn = 0  # tokens that launched steps have yet to deliver
        self.draw_index = 0  # where the latest of them will be among its step's draws
        wants_scores = request.prompt_logprobs and resume.choice == 0 and not resume.tokens
        self.unscored = range(output.prompt_tokens - 1 if wants_scores else 0)

        self.replaying = False  # from preemption until its next new token
        self.served_in_slot = 0  # in the units of the tenant's counter, since it last got a slot
        self.computed_tokens = 0  # of the prompt, if it pays for that
        self.pays_for_prompt = self.is_first and job.pays_for_prompt
        self._resumed_shifts = output.shifts
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None

    @property
    def pending(self) -> int:
        """How many positions could be evaluated now: 1 while it decodes."""
        return min(len(self.tokens) + self.undrawn, self.end) - self.launched

    def horizon(self) -> int:
        """Where its next chunk ends at the latest."""
        return min(self.launched + self.pending, self.policy.next_shift(self.launched))

    def reusable_tokens(self) -> int:
        """How many may come from the cache: never the last, nor any whose logits are still wanted."""
        if self.is_first and not self.reached and not self.job.request.settings.cache_prompt:
            return 0
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def status(self) -> SlotStatus:
        """Safe to call from another thread."""
        output, seen = self.output, self.launched
        shifts = self.policy.shifts(seen - 1)
        dropped = shifts * self.policy.n_discard
        kept = self.policy.n_keep if shifts else 0
        return SlotStatus(
            request_id=self.job.request.request_id,
            tenant=self.tenant.share.tenant,
            state="prefill" if self.first_token_at is None or self.replaying else "decode",
            n_ctx=self.policy.n_ctx,
            prompt_tokens=output.prompt_tokens,
            output_tokens=output.num_tokens,
            kept_tokens=kept,
            dropped_tokens=dropped,
            active_tokens=seen - kept - dropped,
            shifts=shifts,
        )

    def last_delta(self, ending: Ending) -> Delta:
        output, now = self.output, time.monotonic()
        admitted_at = self.admitted_at or now
        first_token_at = self.first_token_at or now
        finish = Finish(
            **ending._asdict(),
            stop_text=output.stop_text if ending.reason == "stop" else None,
            prompt_tokens=output.prompt_tokens,
            cached_tokens=self.job.cached_tokens,
            output_tokens=output.num_tokens,
            shifts=output.shifts,
            dropped_tokens=output.shifts * self.policy.n_discard,
            queue_s=admitted_at - self.job.arrived_at,
            prompt_s=first_token_at - admitted_at,
            output_s=now - first_token_at,
            work=TenantWork(
                self.computed_tokens,
                self.job.cached_tokens if self.pays_for_prompt else 0,
                len(self.tokens) - self.given_tokens,
                output.shifts - self._resumed_shifts,
            ),
        )
        return output.take_delta(finish)
