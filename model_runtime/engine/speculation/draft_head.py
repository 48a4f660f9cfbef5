"""Guesses with a checkpoint's own multi-token head.

The head reads a token together with the model's final state from which that was drawn, and predicts the next
token. For a further guess, it reads its own guess and its own final state. Only drawn tokens have a state,
so it never sees a prompt.
"""

from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_runtime.engine.plan import StepPlan
from model_runtime.engine.sequence import Sequence
from model_runtime.engine.speculation.draft_model import MOST_STREAMS, Context, DraftModel
from model_runtime.engine.speculation.tally import MAX_DRAFTS, Tally
from slotwise_kernels.backend import Decoder, Step
from slotwise_kernels.batch import EMBEDDING, PICTURE_FIELDS, Chunk, ChunkPictures

HEAD_STEP_TOKENS = MOST_STREAMS * (MAX_DRAFTS + 1)


class _Unread(NamedTuple):
    position: int  # of the token
    states: Callable[[], NDArray[np.float32]]  # its step's; on a GPU, a call waits for the device
    output: int


class DraftHead(DraftModel):
    def __init__(self, decoder: Decoder, vocab_size: int, window: int) -> None:
        super().__init__(decoder, vocab_size, window)
        self._unread_tokens: dict[Sequence, deque[_Unread]] = {}
        self._own_states: dict[Sequence, NDArray[np.float32]] = {}  # behind each one's latest guess

    def observe(self, plan: StepPlan, step: Step, lengths: Mapping[Sequence, int]) -> None:
        before, self._unread_tokens = self._unread_tokens, {}
        if not 0 < len(lengths) <= MOST_STREAMS:
            return
        states = cache(step.states())
        for sequence, output in plan.first_draws().items():
            unread = before.get(sequence) or deque(maxlen=MAX_DRAFTS + 1)
            drawn = range(lengths[sequence], len(sequence.tokens))
            unread += (_Unread(position, states, output + index) for index, position in enumerate(drawn))
            if drawn and not sequence.ended:
                self._unread_tokens[sequence] = unread

    def propose(self, rooms: dict[Sequence, int], tally: Tally) -> dict[Sequence, list[int]]:
        rooms = {sequence: room for sequence, room in rooms.items() if sequence in self._unread_tokens}
        return super().propose(rooms, tally)

    def _chunk(self, sequence: Sequence, context: Context, most: int) -> Chunk:
        """The head's blocks hold the tokens that it has read, one after the other, and then its guesses."""
        if context.guesses:
            start = context.length + len(context.guesses) - 1
            tokens, states = [context.guesses[-1][0]], self._own_states[sequence][None]
        else:
            unread = self._unread_tokens.pop(sequence)
            tokens = [sequence.tokens[each.position] for each in unread]
            states = np.stack([each.states()[each.output] for each in unread])
            start = context.length if context.length + len(tokens) + MAX_DRAFTS <= self._window else 0
            context.length, context.num_read = start + len(tokens), len(sequence.tokens)
        table = np.zeros((len(tokens), PICTURE_FIELDS), np.int32)
        table[:, EMBEDDING] = np.arange(len(tokens))
        return Chunk(tokens, start, list(context.blocks), pictures=ChunkPictures(table, states[:, None], ""))

    def _after_step(self, step: Step, drawing: list[Sequence]) -> None:
        self._own_states = dict(zip(drawing, step.states()(), strict=True))
