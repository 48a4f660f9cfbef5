"""Turns a plan into the decoder's chunks and draws, and launches it."""

from typing import NamedTuple

from model_runtime.engine.plan import Assignment, StepPlan
from model_runtime.engine.sequence import sampler_failure
from model_runtime.sampling.guard import SamplerGuard
from model_runtime.sampling.state import scoring_draw
from slotwise_kernels.backend import Decoder, Step
from slotwise_kernels.batch import Chunk
from slotwise_kernels.sampling import Draw


class Flight(NamedTuple):
    """A launched step."""

    plan: StepPlan
    step: Step | None  # None if every assignment failed before the launch
    planned_at: float


def launch(plan: StepPlan, decoder: Decoder, guard: SamplerGuard, planned_at: float) -> Flight:
    """Moves each sequence's `launched` position on. The chunks' tables are valid during the call only."""
    chunks: list[Chunk] = []
    draws: list[Draw] = []
    for assignment in plan.assignments:
        try:
            own_draws = _draws(assignment)
        except Exception as error:
            assignment.error = sampler_failure(error)
            continue
        chunks.append(_chunk(assignment, len(own_draws)))
        draws += own_draws
        sequence = assignment.sequence
        sequence.launched = assignment.end
        if assignment.num_draws:
            sequence.undrawn += 1
            sequence.draw_index = len(draws) - 1
    return Flight(plan, guard.launch(decoder, chunks, draws) if chunks else None, planned_at)


def _draws(assignment: Assignment) -> list[Draw]:
    """Also drops the drafts that the sampler rules out."""
    sequence = assignment.sequence
    draws: list[Draw] = []
    if assignment.end == len(sequence.tokens) + sequence.undrawn:
        sampler = sequence.sampler
        draws = [sampler.draw_ahead(1)] if sequence.undrawn else sampler.draws(assignment.drafts)
        del assignment.drafts[len(draws) - 1 :]
        assignment.num_draws = len(draws)
    if sequence.unscored:
        scored = range(sequence.unscored.start, min(assignment.end, sequence.unscored.stop))
        sequence.unscored = sequence.unscored[len(scored) :]
        assignment.num_scores = len(scored)
        top = sequence.job.request.settings.top_logprobs
        return [scoring_draw(sequence.tokens[position + 1], top) for position in scored] + draws
    return draws


def _chunk(assignment: Assignment, num_outputs: int) -> Chunk:
    sequence, start = assignment.sequence, assignment.start
    policy, table = sequence.policy, sequence.table
    known = sequence.tokens[start : assignment.end]
    return Chunk(
        known + assignment.drafts if known else [-1 - sequence.draw_index],
        start,
        table.blocks,
        num_outputs,
        policy.n_keep,
        policy.dropped(start),
        table.gap_blocks,
        policy.group,
        policy.neighbours,
        sequence.job.request.adapter,
    )
