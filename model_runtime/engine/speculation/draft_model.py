"""Guesses a few sequences' next tokens with a smaller model of the same vocabulary.

It draws with each request's own sampler and random numbers, so it tends to agree at any temperature. Its
cache is its own: a fixed range of blocks for each sequence, which holds only the latest tokens.
"""

import math
import time
from bisect import bisect_right
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from model_runtime.engine.kv.block_pool import blocks_for
from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Sequence
from model_runtime.engine.speculation.tally import MAX_DRAFTS, Tally
from slotwise_kernels.backend import Decoder, Step
from slotwise_kernels.batch import Chunk
from slotwise_kernels.sampling import Chain, Draw

MOST_STREAMS = 4  # a larger batch has no arithmetic to spare
MOST_CONTEXT = 2048
STEP_TOKENS = 256  # a longer prompt is read over several of the engine's steps
# A guess that the draft model itself finds likely is more often right, so each band has its own hit rate.
BAND_STARTS = (0.2, 0.4, 0.6, 0.8, 0.95)
FIRST_HIT_RATES = (0.3, 0.4, 0.55, 0.7, 0.85, 0.95)
FIRST_HIT_RATE = 0.65
LEARNING_RATE = 0.05
RECOVERY_RATE = 0.002  # each step without guesses lowers their estimated cost, so that they are tried again


@dataclass(slots=True)
class Context:
    """What the draft model holds of one sequence."""

    blocks: range
    chain: Chain | None = None
    first: int = 0  # the sequence's position that lies at the start of the blocks
    length: int = 0  # for a draft head, in place of `first`: the tokens in the blocks, without guesses
    num_read: int = 0  # the tokens before this position are in the blocks, as are all guesses but the last
    guesses: list[tuple[int, int]] = field(default_factory=list)  # (token, band), from `num_read` on
    hit_rate: float = FIRST_HIT_RATE
    hit_rates: list[float] = field(default_factory=lambda: list(FIRST_HIT_RATES))

    def score_guesses(self, tokens: abc.Sequence[int]) -> None:
        came = tokens[self.num_read : self.num_read + len(self.guesses)]
        for index, (token, (guess, band)) in enumerate(zip(came, self.guesses, strict=False)):
            hit = token == guess
            self.hit_rate += LEARNING_RATE * (hit - self.hit_rate)
            self.hit_rates[band] += LEARNING_RATE * (hit - self.hit_rates[band])
            if not hit:
                break
            self.num_read += index + 1 < len(self.guesses)
        self.guesses.clear()
        self.num_read = min(self.num_read, len(tokens) - 1)  # the last is needed for its logits


class DraftModel:
    def __init__(
        self, decoder: Decoder, vocab_size: int, window: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """`vocab_size` is the smaller of the two models', which may differ in their padding."""
        self.decoder, self._vocab_size, self._clock = decoder, vocab_size, clock
        self._window = max(min(window, MOST_CONTEXT), 4 * MAX_DRAFTS)
        size = blocks_for(self._window)
        decoder.allocate(MOST_STREAMS * size)
        self._free = [range(index * size, (index + 1) * size) for index in range(MOST_STREAMS)]
        self._contexts: dict[Sequence, Context] = {}
        self._step_s = 0.0
        self._unreported_s = 0.0

    def take_seconds(self) -> float:
        """The time of its steps since the last call."""
        seconds, self._unreported_s = self._unreported_s, 0.0
        return seconds

    def observe(self, plan: StepPlan, step: Step, lengths: Mapping[Sequence, int]) -> None:
        """Called after each of the engine's steps, with the former lengths of the sequences that drew."""

    def could_pay(self, sequences: list[Sequence], tally: Tally) -> bool:
        """Whether a first guess for each would earn its time. Each refusal makes the next less likely."""
        known = [self._contexts[sequence] for sequence in sequences if sequence in self._contexts]
        hits = sum(context.hit_rate for context in known) + FIRST_HIT_RATE * (len(sequences) - len(known))
        if tally.pays(hits, len(sequences), self._step_s):
            return True
        self._step_s *= 1 - RECOVERY_RATE
        return False

    def propose(self, rooms: dict[Sequence, int], tally: Tally) -> dict[Sequence, list[int]]:
        """Guess for as long as it pays. `rooms` has each sequence's most drafts."""
        contexts = self._assign(rooms)
        for sequence, context in contexts.items():
            context.score_guesses(sequence.tokens)
        proposals: dict[Sequence, list[int]] = {}
        chances = dict.fromkeys(contexts, 1.0)  # that all of a sequence's drafts so far are right
        while chances and tally.pays(
            sum(chance * contexts[s].hit_rate for s, chance in chances.items()), len(chances), self._step_s
        ):
            guessed = self._guess(list(chances))
            tally.step_s += self._step_s
            before, chances = chances, {}
            for sequence in guessed:
                token, band = contexts[sequence].guesses[-1]
                chance = before[sequence] * contexts[sequence].hit_rates[band]
                if tally.take(chance):
                    proposals.setdefault(sequence, []).append(token)
                    if len(proposals[sequence]) < rooms[sequence]:
                        chances[sequence] = chance
        return proposals

    def _assign(self, rooms: dict[Sequence, int]) -> dict[Sequence, Context]:
        for sequence in rooms:
            if sequence not in self._contexts:
                if not self._free:
                    idle = [each for each in self._contexts if each not in rooms]
                    self._free.append(self._contexts.pop(max(idle, key=lambda each: each.ended)).blocks)
                self._contexts[sequence] = Context(self._free.pop())
        return {sequence: self._contexts[sequence] for sequence in rooms}

    def _guess(self, sequences: list[Sequence]) -> list[Sequence]:
        """Run one step. Returns the sequences that have one more guess."""
        began, chunks, draws = self._clock(), [], {}
        for sequence in sequences:
            context = self._contexts[sequence]
            chunks.append(self._chunk(sequence, context, STEP_TOKENS // len(sequences)))
            draw = self._draw(sequence, context) if context.num_read == len(sequence.tokens) else None
            if draw:
                draws[sequence], chunks[-1].num_outputs = draw, 1
        step = self.decoder.launch(chunks, list(draws.values()))
        results = step.result()
        self._after_step(step, list(draws))
        seconds = self._clock() - began
        self._unreported_s += seconds
        if all(len(chunk.token_ids) <= 2 for chunk in chunks):
            self._step_s += 0.25 * (min(seconds, 2 * self._step_s or seconds) - self._step_s)
        guessed = []
        for sequence, drawn in zip(draws, results, strict=True):
            if drawn.error is None and 0 <= drawn.token < self._vocab_size:
                band = bisect_right(BAND_STARTS, math.exp(min(drawn.logprob, 0)))
                self._contexts[sequence].guesses.append((drawn.token, band))
                guessed.append(sequence)
        return guessed

    def _chunk(self, sequence: Sequence, context: Context, most: int) -> Chunk:
        start, tokens = self._unread(sequence, context, most)
        known = [token if token < self._vocab_size else 0 for token in tokens]
        return Chunk(known, start - context.first, list(context.blocks))

    def _after_step(self, step: Step, drawing: list[Sequence]) -> None:
        """A draft head needs more of its step than the draws."""

    def _unread(self, sequence: Sequence, context: Context, most: int) -> tuple[int, abc.Sequence[int]]:
        """The position and the tokens of its next chunk, which then count as read."""
        if context.guesses:
            return context.num_read + len(context.guesses) - 1, [context.guesses[-1][0]]
        if len(sequence.tokens) + MAX_DRAFTS - context.first > self._window:
            context.first = context.num_read = len(sequence.tokens) - self._window // 2
        start = context.num_read
        context.num_read = min(start + most, len(sequence.tokens))
        return start, sequence.tokens[start : context.num_read]

    def _draw(self, sequence: Sequence, context: Context) -> Draw | None:
        try:
            draw = sequence.sampler.draws([token for token, _ in context.guesses])[-1]
        except Exception:  # the step's own draw fails too, and ends that request alone
            return None
        for edits in draw.bias, draw.seen, draw.repeats:
            if edits is not None and edits.tokens.max(initial=0) >= self._vocab_size:
                return None
        context.chain = context.chain or replace(draw.chain, top_logprobs=0, post_sampling=False)
        return replace(draw, chain=context.chain, mask=None)  # a mask has the size of the other vocabulary
