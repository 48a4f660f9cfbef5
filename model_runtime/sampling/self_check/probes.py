"""Draws that exercise every stage, for a sampler's check at start."""

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.sampling import Chain, Draw, Edits, Kind, Stage


def probes(vocab_size: int) -> tuple[NDArray[np.float32], list[Draw]]:
    """Logits [rows, vocab], and a draw for each row."""
    random = np.random.default_rng(0)
    hot, cool = Stage(Kind.TEMPERATURE, 3.0), Stage(Kind.TEMPERATURE, 0.8)
    top_k, top_p = Stage(Kind.TOP_K, 40), Stage(Kind.TOP_P, 0.95)
    chains = [
        Chain(top_logprobs=5),
        Chain((hot,)),
        Chain((Stage(Kind.TOP_K, 1),)),
        Chain((cool, top_k, top_p)),
        Chain((top_p,), top_logprobs=3, post_sampling=True),
        Chain((Stage(Kind.MIN_P, 0.02), Stage(Kind.TEMPERATURE, 1.0, 0.5, 1.0)), min_keep=3),
        Chain((Stage(Kind.TOP_N_SIGMA, 1.5), hot, Stage(Kind.TYP_P, 0.7))),
        Chain((top_k, Stage(Kind.TFS_Z, 0.9), Stage(Kind.XTC, 1.0, 0.05, 1))),
        Chain((top_k, Stage(Kind.PENALTIES, 1.3, 0.2, 0.4), Stage(Kind.DRY)), 1, 5, post_sampling=True),
        Chain((cool, Stage(Kind.MIROSTAT_1, 5.0, 0.1))),
        Chain((Stage(Kind.MIROSTAT_2, 5.0, 0.1),)),
    ]
    logits = random.normal(0, 2.5, (len(chains), vocab_size)).astype(np.float32)
    logits[1::2] = np.round(logits[1::2] * 16) / 16  # ties, as a model in bfloat16 gives

    draws = []
    for row, chain in enumerate(chains):
        likely = np.argsort(-logits[row])[:12].astype(np.int32)
        draw = Draw(0x9E3779B97F4A7C15 + row, row % 3, row, chain)
        draw.seen = Edits(likely[::2].copy(), np.arange(len(likely[::2]), dtype=np.float32))
        draw.repeats = Edits(likely[::3].copy(), np.full(len(likely[::3]), 0.8, np.float32))
        if row % 3 == 2:
            draw.bias = Edits(likely[:2].copy(), np.array([-np.inf, 1.5], np.float32))
        if row % 4 == 3:
            draw.mask = random.bytes(4 * -(-vocab_size // 32))
        if chain.stages and chain.stages[-1].kind >= Kind.MIROSTAT_1:
            draw.mirostat_mu = 10.0
        draws.append(draw)
    return logits, draws
