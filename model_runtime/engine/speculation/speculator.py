"""Decides which guesses are worth a row of the step, from their chances and the row's measured cost."""

from itertools import islice, takewhile

from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Drafter, Sequence
from model_runtime.engine.speculation.ngrams import NgramDrafter

MAX_DRAFTS = 15
LOWEST_CHANCE = 0.3
MARGIN = 1.1  # a row must be expected to earn this many times its cost
# After this many steps with drafts, one runs without, to measure the time of a plain step again.
BASELINE_INTERVAL = 64
# Each step without drafts multiplies a row's estimated cost by this, so that drafts are tried again.
COST_DECAY = 0.998
# A step with drafts cannot overlap with its neighbours, so the whole batch waits for the host. On a decoder
# that overlaps, drafts must be expected to add at least this share to the step's tokens.
LEAST_GAIN_OVER_OVERLAP = 0.25
# Searching for guesses costs the host about a microsecond a token. So a large batch is first judged by a
# sample of its streams, and after falling short it skips a step for every few streams.
SAMPLED_STREAMS = 8
STREAMS_PER_SKIPPED_STEP, MOST_SKIPPED_STEPS = 4, 16
# The other streams' drafters fall behind meanwhile. One search catches up on about this many tokens.
MOST_TOKENS_A_SEARCH = 8192


class Speculator:
    """Drafts never change the output, only its speed, so these estimates need not be exact."""

    def __init__(self) -> None:
        self.drafted = self.accepted = 0
        self._plain_rows = 0  # the batch size that `_plain_s` is known for
        self._plain_s = 0.0
        self._steps_since_plain = self._steps_to_skip = 0
        # Decaying sums of the time that steps took beyond a plain one, and of their draft rows.
        self._extra_s = 0.0
        self._extra_rows = 8.0  # rows are taken to be free, until a few steps have shown otherwise

    def propose(
        self, decoding: list[Sequence], max_rows: int, *, ends_overlap: bool
    ) -> dict[Sequence, list[int]]:
        """Drafts for a step that holds these sequences and no prompt."""
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return {}
        least_gain = LEAST_GAIN_OVER_OVERLAP * len(decoding) if ends_overlap else 0
        sampled = ends_overlap and len(decoding) > SAMPLED_STREAMS
        if sampled and (max_rows <= least_gain or not _drafts_could_pay(decoding[:SAMPLED_STREAMS])):
            self._back_off(len(decoding))
            return {}
        guessing = _with_guesses(decoding, MOST_TOKENS_A_SEARCH)
        if len(decoding) != self._plain_rows or self._steps_since_plain >= BASELINE_INTERVAL:
            return {}

        row_s = max(self._extra_s, 0.0) / self._extra_rows
        step_s, expected_tokens = self._plain_s, float(len(decoding))
        proposals = {}
        for sequence, drafter in guessing:
            if sequence.job.request.settings.mirostat:  # each of its draws depends on the logits before
                continue
            position = len(sequence.tokens) - 1
            end = min(sequence.end, sequence.policy.next_shift(position))
            room = min(MAX_DRAFTS, max_rows, end - position - 1)
            drafts: list[int] = []
            for token, chance in drafter.guesses():
                pays = chance * step_s > MARGIN * row_s * expected_tokens
                if len(drafts) >= room or chance < LOWEST_CHANCE or not pays:
                    break
                drafts.append(token)
                step_s += row_s
                expected_tokens += chance
            if drafts:
                proposals[sequence] = drafts
                max_rows -= len(drafts)
        if expected_tokens < len(decoding) + least_gain:
            self._back_off(len(decoding))
            return {}
        return proposals

    def record(self, plan: StepPlan, seconds: float) -> None:
        if plan.prefills:
            return
        rows = len(plan.decodes)
        draft_rows = sum(map(len, plan.drafts.values()))
        if draft_rows:
            # No row costs much more than the average one, but drafts can cost a step its fast path
            # (planning ahead, a CUDA graph). Anything beyond that is noise.
            most_s = self._plain_s * (1 + 2 * draft_rows / rows)
            self._extra_s = 0.9 * self._extra_s + min(seconds - self._plain_s, most_s)
            self._extra_rows = 0.9 * self._extra_rows + draft_rows
            self._steps_since_plain += 1
            return
        if rows == self._plain_rows:
            self._plain_s += 0.25 * (min(seconds, 2 * self._plain_s) - self._plain_s)
        else:
            self._plain_rows, self._plain_s = rows, seconds
        self._extra_s *= COST_DECAY
        self._steps_since_plain = 0

    def _back_off(self, streams: int) -> None:
        self._steps_to_skip = min(streams // STREAMS_PER_SKIPPED_STEP, MOST_SKIPPED_STEPS)


def _with_guesses(sequences: list[Sequence], max_tokens: int) -> list[tuple[Sequence, Drafter]]:
    """The sequences that have a guess. Their drafters read their new tokens, until `max_tokens` are read."""
    guessing = []
    for sequence in sequences:
        if max_tokens <= 0:
            break
        start = max(len(sequence.tokens) - sequence.policy.n_ctx, 0)  # a history can be far longer
        max_tokens -= len(sequence.tokens) - (sequence.drafter.num_read if sequence.drafter else start)
        if sequence.drafter is None:
            sequence.drafter = NgramDrafter(sequence.tokens, start)
        if sequence.drafter.catch_up():
            guessing.append((sequence, sequence.drafter))
    return guessing


def _drafts_could_pay(sample: list[Sequence]) -> bool:
    """Whether drafts for these sequences could make up for losing overlap, if their rows cost nothing."""
    gain = 0.0
    for _, drafter in _with_guesses(sample, MOST_TOKENS_A_SEARCH):
        chances = (chance for _, chance in islice(drafter.guesses(), MAX_DRAFTS))
        gain += sum(takewhile(lambda chance: chance >= LOWEST_CHANCE, chances))
    return gain >= LEAST_GAIN_OVER_OVERLAP * len(sample)
