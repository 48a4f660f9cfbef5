"""Inputs that make work for a replica."""

import random
import string
from collections.abc import Callable
from typing import Any

from benchmarks.isolation.load import ADAPTERS, EMBEDDER, SLOTS, WINDOW, Load, Row, plain_body, repeat

_AMBIGUOUS = 'root ::= s "."\ns ::= s s | [a-z ] | s s s | s s s s | s s s s s s s s'


def _heavy_schema() -> dict[str, Any]:
    field = {"type": "string", "pattern": "^[a-z]{1,40}(-[0-9]{1,20}){0,8}$"}
    names = [f"field{random.getrandbits(32)}" for _ in range(1500)]
    return {"type": "object", "properties": dict.fromkeys(names, field), "required": names}


def _many_prompts_with_schema() -> dict[str, Any]:
    return {"prompt": ["a"] * 256, "max_tokens": 8, "stream": True, "json_schema": _heavy_schema()}


def _words(count: int, letters: int, alphabet: str = string.ascii_lowercase) -> list[str]:
    return ["".join(random.choices(alphabet, k=letters)) for _ in range(count)]


def _flood(fields: Callable[[], dict[str, Any]], prompt: int = 8, at_once: int = 2 * SLOTS) -> Load:
    """Requests with these further fields, which are made anew for each."""
    return repeat("/v1/completions", lambda: plain_body(prompt, 64) | fields(), at_once, fresh=True)


def _dry() -> dict[str, Any]:
    """The cached prompt costs no tokens, and repeats itself at every place."""
    breakers = _words(64, 1, string.ascii_letters + " ")
    return {"prompt": [100] * (WINDOW - 100), "dry_multiplier": 0.8, "dry_sequence_breakers": breakers}


def _penalties() -> dict[str, Any]:
    prompt = list(range(10, WINDOW - 100))
    return {"prompt": prompt, "repeat_penalty": 1.1, "repeat_last_n": -1, "frequency_penalty": 0.1}


_LONGEST_CHAIN = {"temperature": 100, "top_p": 0.999, "typical_p": 0.999, "tfs_z": 0.999, "dynatemp_range": 1}
_CONSTRAINED = {"regex": "[a-z ]{400}", "dry_multiplier": 0.8}
_BIASES = {str(token): 0.1 for token in range(40_000)}

ROWS = [
    # Grammars
    Row("ambiguous-grammar", _flood(lambda: {"n": 15, "max_tokens": 256, "grammar": _AMBIGUOUS}, at_once=1)),
    Row("ambiguous-grammars", _flood(lambda: {"grammar": _AMBIGUOUS}), victim=_CONSTRAINED),
    Row(
        "heavy-schema",
        repeat("/v1/completions", _many_prompts_with_schema, 1, fresh=True),
        victim=_CONSTRAINED,
    ),
    Row("heavy-schemas", _flood(lambda: {"json_schema": _heavy_schema()}), victim=_CONSTRAINED),
    # Other sampler state
    Row("dry", _flood(_dry)),
    Row("penalties", _flood(_penalties)),
    Row("bad-words", _flood(lambda: {"bad_words": _words(1024, 16, "etaoin s")})),
    Row("logit-bias", _flood(lambda: {"logit_bias": _BIASES})),
    Row("stop-strings", _flood(lambda: {"stop": _words(64, 256)})),
    Row("longest-chain", _flood(lambda: _LONGEST_CHAIN)),
    Row("logprobs", _flood(lambda: {"logprobs": 20})),
    Row("prompt-logprobs", _flood(lambda: {"logprobs": 20, "echo": True}, WINDOW - 100, 4)),
    # Shapes of work
    Row("many-choices", _flood(lambda: {"n": 256, "max_tokens": 2}, 128, 4)),
    Row("long-prompts", _flood(lambda: {"max_tokens": 1}, WINDOW - 1)),
    Row("cached-prompts", _flood(lambda: {"prompt": [100] * (WINDOW - 1), "max_tokens": 1})),
    Row("constant-shifts", _flood(lambda: {"n_ctx": 16, "n_discard": 1})),
    Row("self-extend", _flood(lambda: {"grp_attn_n": 2, "grp_attn_w": 16}, 128)),
    Row("priorities", _flood(lambda: {"priority": random.randint(-1000, 1000)}, 128, 4 * SLOTS)),
    Row("adapters", _flood(lambda: {"model": random.choice(ADAPTERS)}), needs_adapters=True),
    Row(
        "long-embeddings",
        repeat("/v1/embeddings", lambda: {"model": EMBEDDER, "input": ["word " * 250] * 64}),
        needs_embedder=True,
    ),
]
