"""Turns a plan into the decoder's chunks and draws."""

from model_runtime.engine.plan import Assignment, StepPlan
from model_runtime.engine.sequence import sampler_failure
from model_runtime.sampling.state import scoring_draw
from slotwise_kernels.batch import Chunk
from slotwise_kernels.sampling import Draw

# Every output needs a draw, also that of a sequence that has ended or failed. Its result is ignored.
_DUMMY_DRAW = Draw(seed=0, choice=0, position=0)


def build_chunks(plan: StepPlan) -> list[Chunk]:
    """The forward pass's input, which must be launched at once: each sequence's `launched` moves on."""
    chunks: list[Chunk] = []
    num_outputs = 0
    for assignment in plan.assignments:
        sequence, start = assignment.sequence, assignment.start
        policy, table = sequence.policy, sequence.table
        known = sequence.tokens[start : assignment.end]
        chunk = Chunk(
            [*known, *assignment.drafts] if known else [-1 - sequence.draw_index],
            start,
            table.blocks,
            len(assignment.scored) + assignment.num_draws,
            policy.n_keep,
            policy.dropped(start),
            table.gap_blocks,
            policy.group,
            policy.neighbours,
            sequence.job.request.adapter,
            table.table_id,
        )
        chunks.append(chunk)
        num_outputs += chunk.num_outputs
        sequence.launched = assignment.end
        sequence.unscored = sequence.unscored[len(assignment.scored) :]
        if assignment.num_draws:
            sequence.undrawn += 1
            sequence.draw_index = num_outputs - 1
    return chunks


def build_draws(plan: StepPlan) -> list[Draw]:
    """The sampler's input, one draw for each output. Every earlier step must have been recorded.

    It drops the drafts that a grammar forbids, so for a plan with drafts it comes before `build_chunks`.
    """
    draws: list[Draw] = []
    for assignment in plan.assignments:
        sequence = assignment.sequence
        if assignment.scored:
            top = sequence.job.request.settings.top_logprobs
            draws += [scoring_draw(sequence.tokens[position + 1], top) for position in assignment.scored]
        if assignment.num_draws:
            draws += _token_draws(assignment)
    return draws


def _token_draws(assignment: Assignment) -> list[Draw]:
    draws = [_DUMMY_DRAW]
    if not assignment.sequence.ended:
        try:
            draws = assignment.sequence.sampler.draws(assignment.drafts)
        except Exception as error:
            assignment.error = sampler_failure(error)
    assignment.set_drafts(assignment.drafts[: len(draws) - 1])
    return draws
