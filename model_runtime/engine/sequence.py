"""The scheduler's state: a `Job` is a request, a `Sequence` one of its choices, a `Tenant` their owner."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from model_runtime.engine.kv.block_table import BlockTable
from model_runtime.engine.kv.offload.copier import Load
from model_runtime.engine.line import WaitingLine
from model_runtime.engine.output import Output
from model_runtime.engine.pictures import SequencePictures
from model_runtime.engine.waiting import WaitingCounter
from model_runtime.request import Delta, Finish, GenerationRequest, Resume, Share, StopReason
from model_runtime.sampling.state import RequestSampler
from model_runtime.status import SlotStatus, TenantWork
from slotwise_kernels.batch import Chunk

logger = logging.getLogger(__name__)

Sink = Callable[[Delta], None]

# A tenant without a slot may be served this much cost ahead of its share, so that a light user never queues.
HEAD_START = 256
LOADS_PER_START = 2  # since what was loaded can be evicted again before the sequence has a slot


class Ending(NamedTuple):
    """The fields of `Finish` that say why a choice ends."""

    reason: StopReason
    error: str | None = None
    replica_failed: bool = False
    no_token_left: bool = False


def sampler_failure(error: BaseException) -> str:
    """Log an error in one request's sampler state, and return the message that ends that request alone."""
    logger.error("A request's sampler failed", exc_info=error)
    return f"the sampler failed: {type(error).__name__}"


class Drafter(Protocol):
    """Guesses one sequence's next tokens, for speculative decoding."""

    num_read: int  # how many of the sequence's tokens it has seen

    def catch_up(self) -> bool:
        """Read the sequence's new tokens, and tell whether there is a guess."""

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Each next token, with the chance that it and all before it are right. Call `catch_up` first."""


class Tenant:
    """One tenant's sequences in one tier, and how much it has been served. `FairQueue` updates it."""

    def __init__(self, share: Share) -> None:
        self.share = share
        self.counter = 0.0  # the cost of its tokens so far, divided by its weight
        self.waiting: WaitingLine[Sequence] = WaitingLine()
        self.running: dict[Sequence, None] = {}  # in the order in which they got their slots
        self.heap_entry: int | None = None  # the id of its valid entry in `FairQueue._without_slot`
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.shifts = 0
        self.unreported_s = 0.0  # device time of sequences that had ended; the next one to end reports it

    @property
    def rank(self) -> float:
        """The tenant with the lowest rank gets the next slot."""
        return self.counter if self.running else self.counter - HEAD_START / self.share.weight

    @property
    def prompt_rank(self) -> float:
        """The rank for prompt chunks. The head start lasts for as long as it has at most one slot."""
        return self.counter if len(self.running) > 1 else self.counter - HEAD_START / self.share.weight

    @property
    def is_light(self) -> bool:
        return len(self.running) + len(self.waiting) <= 1

    @property
    def wants_slot(self) -> bool:
        limit = self.share.max_slots
        return bool(self.waiting) and (limit is None or len(self.running) < limit)

    def slot_share(self, more: int = 0) -> float:
        return (len(self.running) + more) / self.share.weight

    def work(self) -> TenantWork:
        return TenantWork(self.prompt_tokens, self.cached_tokens, self.output_tokens, self.shifts)


class Job:
    """An accepted request. The caller has already counted it in `waiting_counter`.

    Its choices become sequences one at a time, so that waiting choices take no memory. The second starts once
    the first has put the prompt in the cache, and each further one when the one before it gets a slot.
    """

    def __init__(
        self, request: GenerationRequest, sampler: RequestSampler, sink: Sink, waiting_counter: WaitingCounter
    ) -> None:
        self.request, self.sampler, self.sink = request, sampler, sink
        self.unstarted = deque(request.resume or map(Resume, range(request.settings.n)))
        self.sequences: dict[Sequence, None] = {}  # started and not ended
        self.newest: Sequence | None = None
        self.cache_root = b""
        self.cached_tokens = 0
        # After a failover the prompt has been billed already, if any choice has ended or produced a token.
        self.pays_for_prompt = len(self.unstarted) == request.settings.n and not any(
            resume.tokens for resume in self.unstarted
        )
        self.tokens_left = request.allowance if request.max_tokens else None
        self.allowance_closed = False  # `tokens_left` will not be raised again
        # Processor time for its grammar and draws. The pool adds to it, and the engine's thread charges it.
        self.host_s, self.charged_host_s = sampler.prepare_s, 0.0
        self.overtime_s = 0.0  # how far its latest draws have exceeded their limit, together
        self.arrived_at = time.monotonic()
        self._waiting_counter = waiting_counter
        self._counted_as_waiting = True

    @property
    def is_open(self) -> bool:
        return bool(self.sequences or self.unstarted)

    def update_waiting(self) -> None:
        """To be called when one of its choices gains or loses a slot, or ends."""
        waiting = self.is_open and not any(sequence.has_slot for sequence in self.sequences)
        if waiting and not self._counted_as_waiting:
            self._waiting_counter.enter(self.request, returning=True)
        elif self._counted_as_waiting and not waiting:
            self._waiting_counter.leave(self.request)
        self._counted_as_waiting = waiting

    def abandon(self, ending: Ending) -> None:
        """Send each open choice's last delta without freeing anything, because the engine has failed."""
        for sequence in self.sequences:
            self.sink(sequence.last_delta(ending))
        for resume in self.unstarted:
            self.sink(self.unstarted_delta(resume, ending))

    def unstarted_delta(self, resume: Resume, ending: Ending) -> Delta:
        """The last delta of a choice that never became a sequence."""
        policy, prompt_tokens = self.request.context, len(self.request.prompt)
        shifts = policy.output_shifts(prompt_tokens, len(resume.tokens))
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
    """One choice. It is waiting (no slot, no blocks), running (both), paused (blocks alone) or ended."""

    def __init__(self, job: Job, tenant: Tenant, resume: Resume, output: Output, table: BlockTable) -> None:
        request = job.request
        policy, adapter = request.context, request.adapter
        self.job, self.tenant, self.output, self.table = job, tenant, output, table
        self.policy, self.adapter = policy, adapter
        self.priority, self.flex = request.priority, request.flex
        self.tokens = output.tokens
        self.sampler = job.sampler.choice(resume.choice, resume if request.resume else None)
        self.drafter: Drafter | None = None
        self.pictures: SequencePictures | None = None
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
        self.launched = 0  # positions before this are in its blocks, or in a step that has been launched
        self.charged_until = 0  # given tokens before this were charged or cached; recomputing them is free
        self.pending_draws = 0  # tokens that launched steps will draw
        self.draw_index = 0  # the index of the latest of them among its step's draws
        wants_scores = request.prompt_logprobs and resume.choice == 0 and not resume.tokens
        self.unscored = range(output.prompt_tokens - 1 if wants_scores else 0)

        self.load: Load | None = None  # it holds a slot and no blocks, and waits for these from a lower tier
        self.loads_left, self.loaded_blocks = LOADS_PER_START, 0
        self.preemptions = 0
        self.recomputing = False  # from preemption until its next new token
        self.turn_cost = 0.0  # the cost of its tokens since it last got a slot
        self.device_seconds = 0.0
        self.computed_tokens = 0  # prompt tokens evaluated, if this choice is billed for the prompt
        self.pays_for_prompt = self.is_first and job.pays_for_prompt
        self._resumed_shifts = output.shifts
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None

    @property
    def pending(self) -> int:
        """How many positions could be evaluated now: 1 while it decodes."""
        return min(len(self.tokens) + self.pending_draws, self.end) - self.launched

    def max_chunk_end(self) -> int:
        """The furthest that one chunk may reach: its last known token, or the next shift."""
        return min(self.launched + self.pending, self.policy.next_shift(self.launched))

    def reusable_tokens(self) -> int:
        """How many may come from the cache: never the last, nor any whose logits are still wanted."""
        if self.is_first and not self.charged_until and not self.job.request.settings.cache_prompt:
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
            state="prefill" if self.first_token_at is None or self.recomputing else "decode",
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
        unreported_s, self.tenant.unreported_s = self.tenant.unreported_s, 0.0
        finish = Finish(
            **ending._asdict(),
            stop_text=output.stop_text if ending.reason == "stop" else None,
            prompt_tokens=output.prompt_tokens,
            cached_tokens=self.job.cached_tokens,
            output_tokens=output.num_tokens,
            shifts=output.shifts,
            dropped_tokens=output.shifts * self.policy.n_discard,
            preemptions=self.preemptions,
            queue_s=admitted_at - self.job.arrived_at,
            prompt_s=first_token_at - admitted_at,
            output_s=now - first_token_at,
            device_seconds=self.device_seconds + unreported_s,
            work=TenantWork(
                self.computed_tokens,
                self.job.cached_tokens if self.pays_for_prompt else 0,
                len(self.tokens) - self.given_tokens,
                output.shifts - self._resumed_shifts,
            ),
        )
        return output.take_delta(finish)
