"""Turns a plan into the decoder's chunks and draws."""

from collections import abc
from dataclasses import replace

from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Sequence, sampler_failure
from model_runtime.sampling.state import scoring_draw
from slotwise_kernels.batch import Chunk
from slotwise_kernels.sampling import Draw

# Every output needs a draw, also that of a sequence that has ended or failed. Its result is ignored.
_DUMMY_DRAW = Draw(seed=0, choice=0, position=0)


def build_chunks(plan: StepPlan) -> list[Chunk]:
    """The forward pass's input. This advances each sequence's `launched`, so the caller must launch it.

    The chunks and their tables are valid during that launch only.
    """
    chunks: list[Chunk] = []
    drafts, num_outputs = plan.drafts, 0
    for sequence in plan.decodes:
        token_ids = [-1 - sequence.draw_index if sequence.pending_draws else sequence.tokens[-1]]
        if drafts:
            token_ids += drafts.get(sequence, ())
        count = len(token_ids)
        chunks.append(_chunk(sequence, token_ids, count))
        num_outputs += count
        sequence.launched += 1
        sequence.pending_draws += 1
        sequence.draw_index = num_outputs - 1
    for prefill in plan.prefills:
        sequence = prefill.sequence
        while sequence.launched < prefill.end:  # a chunk never spans a shift
            end = min(sequence.policy.next_shift(sequence.launched), prefill.end)
            tokens = sequence.tokens[sequence.launched : end]
            outputs = min(max(prefill.num_outputs - (prefill.end - end), 0), len(tokens))
            chunk = _chunk(sequence, tokens, outputs)
            chunks.append(chunk if end == prefill.end else replace(chunk, table_id=0))
            sequence.launched = end
        num_outputs += prefill.num_outputs
        sequence.unscored = sequence.unscored[len(prefill.scored) :]
        if prefill.draws:
            sequence.pending_draws += 1
            sequence.draw_index = num_outputs - 1
    return chunks


def _chunk(sequence: Sequence, token_ids: abc.Sequence[int], num_outputs: int) -> Chunk:
    chunk, start = sequence.chunk, sequence.launched
    chunk.token_ids, chunk.start, chunk.num_outputs = token_ids, start, num_outputs
    sequence.table.describe(chunk)
    chunk.dropped = 0 if start < sequence.policy.n_ctx else sequence.policy.dropped(start)
    if sequence.pictures:
        sequence.pictures.describe(chunk)
    return chunk


def build_draws(plan: StepPlan) -> list[Draw]:
    """The sampler's input, one draw for each output. Every earlier step must have been recorded.

    It drops the drafts that a grammar forbids, so for a plan with drafts it comes before `build_chunks`.
    """
    draws: list[Draw] = []
    drafts = plan.drafts
    for sequence in plan.decodes:
        if plan.draws and sequence in plan.draws:
            draws += plan.draws[sequence] or [_DUMMY_DRAW]
        elif drafts and sequence in drafts:
            draws += _draft_draws(plan, sequence)
        else:
            draws.append(_next_draw(plan, sequence))
    for prefill in plan.prefills:
        sequence = prefill.sequence
        top = sequence.job.request.settings.top_logprobs
        draws += [scoring_draw(sequence.tokens[position + 1], top) for position in prefill.scored]
        if prefill.draws and sequence in plan.draws:
            draws += plan.draws[sequence] or [_DUMMY_DRAW]
        elif prefill.draws:
            draws.append(_next_draw(plan, sequence))
    return draws


def _next_draw(plan: StepPlan, sequence: Sequence) -> Draw:
    try:
        if sequence.ended or (plan.unsampled and sequence in plan.unsampled):
            return _DUMMY_DRAW
        return sequence.sampler.next_draw()
    except Exception as error:
        plan.errors[sequence] = sampler_failure(error)
        return _DUMMY_DRAW


def _draft_draws(plan: StepPlan, sequence: Sequence) -> list[Draw]:
    drafts = plan.drafts[sequence]
    try:
        draws = sequence.sampler.draws(drafts)
    except Exception as error:
        plan.errors[sequence] = sampler_failure(error)
        draws = [_DUMMY_DRAW]
    del drafts[len(draws) - 1 :]
    return draws
