"""Perplexity on real text past the window, on the CPU kernels in fp32.

python -m benchmarks.context_quality
"""

import math
import sys

from model_runtime.context import ContextPolicy, resolve_context
from model_runtime.models.checkpoint import resolve
from model_runtime.models.tokenizer import load_tokenizer
from model_runtime.settings import Settings
from model_runtime.startup.host import allowed_cores
from model_runtime.text.vocabulary import Vocabulary
from tests.decoders import NO_SHIFT, Feed, log_softmax, open_decoder
from tests.resources import SMOL, real_text

BLOCKS = 260
CHUNK_TOKENS = 64
MOST_LOST_TO_SHIFTS = 1.15


def in_force(window: int, **settings: int) -> ContextPolicy:
    return resolve_context(Settings(**settings), window, prompt_tokens=1)[0]


def perplexities(model: str, scored: range, policies: dict[str, ContextPolicy]) -> dict[str, float]:
    path = resolve(model)
    tokens = Vocabulary(load_tokenizer(path)).encode(real_text())[: scored.stop]
    decoder = open_decoder(path, "cpu", "fp32", BLOCKS, threads=allowed_cores())
    print(f"\n{model}, tokens {scored.start:,} to {scored.stop:,}")
    results = {}
    for name, policy in policies.items():
        feed, free, total = Feed(tokens[:-1], policy), list(range(BLOCKS)), 0.0
        while feed.done < len(feed.tokens):
            chunk = feed.next_chunk(CHUNK_TOKENS, free)
            step = decoder.launch([chunk], [])
            for row, predicted in enumerate(range(chunk.start + 1, feed.done + 1)):
                if predicted in scored:
                    total -= log_softmax(step.logits(row))[tokens[predicted]]
        results[name] = math.exp(total / len(scored))
        print(f"  {name:<58}{results[name]:8.2f}", flush=True)
    decoder.close()
    return results


def main() -> int:
    shift = perplexities(
        SMOL,
        range(256, 1024),
        {
            "full context": NO_SHIFT,
            "n_ctx 256": in_force(256),
            "n_ctx 256, n_discard 126": in_force(256, n_discard=126),
            "n_ctx 256, n_keep 192": in_force(256, n_keep=192),
            "n_ctx 256, n_keep 0, n_discard 31 (which the clamp forbids)": ContextPolicy(256, 0, 31),
        },
    )
    extend = perplexities(
        "EleutherAI/pythia-70m",
        range(2560, 4096),
        {
            "n_ctx 4096 (beyond the trained 2048, which is refused)": NO_SHIFT,
            "n_ctx 2048": in_force(2048),
            "n_ctx 4096, grp_attn_n 4": in_force(4096, grp_attn_n=4),
            "n_ctx 3072, grp_attn_n 4": in_force(3072, grp_attn_n=4),
        },
    )
    ratio = shift["n_ctx 256"] / shift["full context"]
    print(f"\nShifting has {ratio:.3f} times the full context's perplexity (at most {MOST_LOST_TO_SHIFTS})")
    return int(ratio > MOST_LOST_TO_SHIFTS or extend["n_ctx 4096, grp_attn_n 4"] > max(extend.values()) / 2)


if __name__ == "__main__":
    sys.exit(main())
