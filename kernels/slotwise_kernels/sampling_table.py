"""The binary layout in which the CPU and GPU samplers receive a step's draws and return their results.

The table starts with a row of ROW_WORDS int32 for each draw. Offsets in it count bytes from the table's
start, are multiples of 8, and are 0 for what is absent. A list of edits is its tokens and then its values.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.sampling import LOWEST_LOGPROB, NOT_FINITE, Draw, Drawn, next_mu

ROW_WORDS = 16
# A count follows each list's offset. MU is a float64, and takes two words.
SEED_LOW, SEED_HIGH, CHOICE, POSITION, CHAIN, MASK, BIAS, _, SEEN, _, REPEATS, _, SCORED, _, MU = range(15)
_ROW = struct.Struct("=Q2I9i4xd")
_PLAIN_ROW = struct.Struct("=Q2Ii28xi12x")  # the same for a draw that has only a chain; faster to pack
# The words at a chain's offset; its stages follow them.
NUM_STAGES, MIN_KEEP, TOP_LOGPROBS, POST_SAMPLING, CHAIN_WORDS = range(5)

# A row of results is float64: these columns, then from TOP on LISTED pairs of token and log probability.
TOKEN, CANDIDATES, FINAL_LOGPROB, LOGPROB, LISTED, TOP = range(6)
TOKEN_NOT_FINITE, TOKEN_NONE_LEFT = -1, -2


def pack_draws(draws: Sequence[Draw]) -> tuple[bytearray, int]:
    """The table, and how many columns its results need."""
    rows: list[bytes] = []
    parts: list[Any] = []
    end, most_listed = _ROW.size * len(draws), 0
    for draw in draws:
        chain, chain_at = draw.chain, end
        packed = chain.packed
        parts.append(packed)
        end += len(packed)
        if chain.top_logprobs:
            most_listed = max(most_listed, chain.top_logprobs)
        unedited = draw.mask is None and draw.bias is None and draw.seen is None and draw.repeats is None
        if unedited and draw.scored_token is None and draw.mirostat_mu is None:
            rows.append(_PLAIN_ROW.pack(draw.seed, draw.choice, draw.position, chain_at, -1))
            continue
        places = [chain_at, 0]
        if draw.mask is not None:
            places[1] = end
            parts += (draw.mask, bytes(-len(draw.mask) % 8))
            end += len(draw.mask) + len(parts[-1])
        for edits in (draw.bias, draw.seen, draw.repeats):
            if edits is None:
                places += (0, 0)
            else:
                places += (end, len(edits.tokens))
                parts += edits
                end += 8 * places[-1]
        scored = -1 if draw.scored_token is None else draw.scored_token
        rows.append(_ROW.pack(draw.seed, draw.choice, draw.position, *places, scored, draw.mirostat_mu or 0))
    return bytearray().join(rows + parts), TOP + 2 * most_listed


def unpack_results(results: NDArray[np.float64], draws: Sequence[Draw]) -> list[Drawn]:
    # A failed draw's other columns are undefined.
    with np.errstate(invalid="ignore"):
        tokens, candidates = results[:, TOKEN : CANDIDATES + 1].T.astype(np.int64).tolist()
    unpacked: list[Drawn] = []
    for draw, token, count in zip(draws, tokens, candidates, strict=True):
        if token < 0:
            drawn = Drawn(0, error=NOT_FINITE if token == TOKEN_NOT_FINITE else draw.dead_end)
        else:
            drawn = Drawn(token, 0.0, (), None, None, count)
            if draw.mirostat_mu is not None or draw.chain.top_logprobs is not None:
                _read_logprobs(results[len(unpacked)].tolist(), draw, drawn)
        unpacked.append(drawn)
    return unpacked


def _read_logprobs(row: list[float], draw: Draw, drawn: Drawn) -> None:
    """Fill in the fields of `drawn` that few draws need: Mirostat's state, and log probabilities."""
    drawn.mirostat_mu = next_mu(draw, row[FINAL_LOGPROB])
    if draw.chain.top_logprobs is not None:
        drawn.logprob = max(row[LOGPROB], LOWEST_LOGPROB)
        pairs = row[TOP : TOP + 2 * int(row[LISTED])]
        # They come in token order, which a stable sort keeps among ties.
        ranked = sorted(zip(pairs[::2], pairs[1::2], strict=True), key=lambda pair: -pair[1])
        drawn.top = tuple((int(other), max(logprob, LOWEST_LOGPROB)) for other, logprob in ranked)
