"""Fills a step with chunks of prompts, tenant by tenant, and admits waiting sequences as it reaches them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from model_runtime.engine.encoding import Encoder
from model_runtime.engine.fairness import FairQueue
from model_runtime.engine.pacing import FEWEST_TOKENS, Pacer
from model_runtime.engine.sequence import Sequence, Tenant
from model_runtime.engine.slots import Slots

# Looking a long prompt up in the cache takes milliseconds. Further sequences wait for the next step.
MOST_ADMITTING_S = 0.01
_MOST_SHIFTS = 64  # of one prompt in one step; each begins a chunk, which has its own copy of the block table
BUSY_STREAMS = 4  # a tenant with more streams than this may sit out the step of a light tenant's prompt


@dataclass(slots=True)
class Room:
    """What a step has left for prompts."""

    tokens: int
    outputs: int
    work: float = math.inf
    may_admit: bool = True


class PromptPlanner:
    def __init__(
        self,
        slots: Slots,
        pacer: Pacer,
        on_admitted: Callable[[Sequence], None],
        clock: Callable[[], float],
        encoder: Encoder | None = None,
    ) -> None:
        self._slots, self._pacer, self._on_admitted, self._clock = slots, pacer, on_admitted, clock
        self._encoder, self._shortest_first = encoder, False
        self._streams_sat_out = False  # in the last step

    def fill(
        self,
        queue: FairQueue,
        decoding: list[Sequence],
        prefilling: list[Sequence],
        room: Room,
        *,
        may_preempt: bool,
    ) -> dict[Sequence, int]:
        """How many tokens each prompt gets. For a light tenant's, it may take streams out of `decoding`.

        A sequence is admitted only when its first chunk runs, so that it finds in the cache what those
        before it have computed.
        """
        counts: dict[Sequence, int] = {}
        may_sit_out, self._streams_sat_out = not self._streams_sat_out, False
        next_waiting = queue.next_tenant() if room.may_admit else None
        if next_waiting is None and not prefilling:
            return counts
        admit_until = self._clock() + MOST_ADMITTING_S
        room.work = min(room.work, self._pacer.spare_work(decoding))
        decode_work, prompt_work = self._pacer.decode_work(decoding), 0.0
        self._shortest_first = not self._shortest_first
        first_done: Tenant | None = None  # the tenant of the first prompt that this step completes
        while room.tokens > 0 and room.outputs > 0:
            sequence = self._next_prompt(
                [s for s in prefilling if s.has_slot and s not in counts], next_waiting
            )
            if sequence is None:
                break
            if first_done and len(sequence.tenant.running) > 2 * len(first_done.running):
                break  # do not delay that first token with the prompt of a far busier tenant
            step_work = math.inf if sequence.flex else self._pacer.step_work(sequence.tenant)
            work = min(room.work, max(step_work / 2, step_work - min(decode_work, step_work))) - prompt_work
            if prompt_work and work < 1:
                break
            if not sequence.has_slot:
                if not self._admit(sequence, may_preempt=may_preempt):
                    next_waiting = None  # admit no other, or a large request could starve
                    continue
                next_waiting = queue.next_tenant() if self._clock() < admit_until else None
                if sequence.load:
                    continue
            if sequence.pictures and self._encoder and not self._encoder.can_read(sequence):
                counts[sequence] = 0
                continue
            if self._is_urgent(sequence, room):
                work = room.work - prompt_work
                if not prompt_work and may_sit_out and self._clear_step_for(sequence, decoding):
                    return {sequence: sequence.pending}
            token_work = self._pacer.token_work(sequence, sequence.launched)
            most = min(room.tokens, room.outputs) if sequence.unscored else room.tokens
            count = counts[sequence] = _fitting(
                sequence, int(min(most, max(work / token_work, FEWEST_TOKENS)))
            )
            if sequence.pictures:
                start = sequence.launched
                furthest = min(start + room.tokens, sequence.max_chunk_end())
                count = counts[sequence] = sequence.pictures.fit(start, start + count, furthest) - start
            room.tokens -= count
            room.outputs -= count if sequence.unscored else 1
            prompt_work += count * token_work
            if first_done is None and count == sequence.pending:
                first_done = sequence.tenant
        return counts

    def _admit(self, sequence: Sequence, *, may_preempt: bool) -> bool:
        is_new = sequence.is_first and sequence.admitted_at is None
        if not self._slots.admit(sequence, may_preempt=may_preempt):
            return False
        if is_new and not sequence.flex:
            self._pacer.note_arrival(sequence)
        self._on_admitted(sequence)
        return True

    def _is_urgent(self, sequence: Sequence, room: Room) -> bool:
        """Whether it is a light tenant's prompt, and short enough for one step."""
        return (
            not sequence.flex
            and sequence.tenant.is_light
            and not sequence.unscored
            and not (sequence.pictures and sequence.pictures.next_from(sequence.launched))
            and sequence.pending == sequence.max_chunk_end() - sequence.launched <= room.tokens
            and self._pacer.fits_one_step(self._pacer.prompt_work(sequence))
        )

    def _clear_step_for(self, sequence: Sequence, decoding: list[Sequence]) -> bool:
        """Give an urgent prompt a step of its own, if only busy tenants that are ahead of it would wait."""
        if not decoding or not self._pacer.is_efficient(self._pacer.prompt_work(sequence)):
            return False
        rank = sequence.tenant.prompt_rank
        if any(len(s.tenant.running) <= BUSY_STREAMS or s.tenant.counter < rank for s in decoding):
            return False
        decoding.clear()
        self._streams_sat_out = True
        return True

    def _next_prompt(self, prefilling: list[Sequence], next_waiting: Tenant | None) -> Sequence | None:
        """The tenant with the lowest rank goes first. Its own prompts go by priority, and then by age.

        In every other step a much shorter prompt overtakes, so that it need not wait for a long one.
        """
        tenants = [sequence.tenant for sequence in prefilling] + ([next_waiting] if next_waiting else [])
        if not tenants:
            return None
        tenant = min(tenants, key=attrgetter("prompt_rank"))
        own = [sequence for sequence in prefilling if sequence.tenant is tenant]
        if tenant is next_waiting:
            own.append(tenant.waiting.first())
        priority = min(sequence.priority for sequence in own)
        own = [sequence for sequence in own if sequence.priority == priority]
        shortest = min(own, key=attrgetter("pending"))
        return shortest if self._shortest_first and 2 * shortest.pending < own[0].pending else own[0]


def _fitting(sequence: Sequence, most: int) -> int:
    """How many tokens a prompt takes of `most`.

    Stopping at each shift would make a long one's steps small.
    """
    one_chunk = sequence.max_chunk_end() - sequence.launched
    count = min(sequence.pending, most, one_chunk + _MOST_SHIFTS * sequence.policy.n_discard)
    return (
        count
        if count <= one_chunk or sequence.table.reserve_across_shifts(sequence.launched + count)
        else one_chunk
    )
