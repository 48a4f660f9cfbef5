"""Decides which guesses are worth a row of the step, from their chances and the row's measured cost."""

from itertools import islice, takewhile

from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Drafter, Sequence
from model_runtime.engine.speculation.draft_model import MOST_STREAMS, DraftModel
from model_runtime.engine.speculation.ngrams import NgramDrafter
from model_runtime.engine.speculation.tally import LOWEST_CHANCE, MAX_DRAFTS, Tally

SURE_CHANCE = 0.8  # a guess from the context that is this likely spares the draft model's work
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

    def __init__(self, model: DraftModel | None = None) -> None:
        self.model = model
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

        tally = Tally(self._plain_s, len(decoding), max(self._extra_s, 0.0) / self._extra_rows, max_rows)
        modelled = self._for_the_model(decoding, guessing, tally)
        proposals = {}
        for sequence, drafter in guessing:
            guesses = islice(drafter.guesses(), 0 if sequence in modelled else _room(sequence))
            if drafts := [token for token, _ in takewhile(lambda guess: tally.take(guess[1]), guesses)]:
                proposals[sequence] = drafts
        if self.model and modelled:
            if any(
                sequence.pending_draws for sequence in modelled
            ):  # this makes the scheduler wait for those
                return {sequence: [] for sequence in modelled}
            return proposals | self.model.propose(modelled, tally)
        if tally.tokens < len(decoding) + least_gain:
            self._back_off(len(decoding))
            return {}
        return proposals

    def _for_the_model(
        self, decoding: list[Sequence], guessing: list[tuple[Sequence, Drafter]], tally: Tally
    ) -> dict[Sequence, int]:
        """The sequences for which the draft model should guess, and the most drafts of each."""
        if self.model is None or len(decoding) > MOST_STREAMS:
            return {}
        sure = {sequence for sequence, drafter in guessing if next(drafter.guesses())[1] >= SURE_CHANCE}
        # A costly sampler, such as a grammar's, may run only in the pool of threads.
        rooms = {
            s: room for s in decoding if s not in sure and not s.sampler.is_costly and (room := _room(s))
        }
        return rooms if self.model.could_pay(list(rooms), tally) else {}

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


def _room(sequence: Sequence) -> int:
    """The most drafts that its next step may have."""
    if sequence.job.request.settings.mirostat:  # each of its draws depends on the logits before
        return 0
    position = len(sequence.tokens) - 1
    return max(min(MAX_DRAFTS, min(sequence.end, sequence.policy.next_shift(position)) - position - 1), 0)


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
