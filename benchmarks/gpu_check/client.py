"""Starts an engine on random weights, sends it requests, and records what comes back and when."""

import gc
import importlib.util
import json
import random
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.gpu_check.tokenizer import character_token, made_up_tokenizer
from model_runtime.context import resolve_context
from model_runtime.engine.core import EngineCore
from model_runtime.engine.engine import Engine
from model_runtime.models.loading import Checkpoint
from model_runtime.options import RuntimeOptions
from model_runtime.request import Delta, Finish, GenerationRequest, TokenLogprobs
from model_runtime.settings import Grammar, Settings
from model_runtime.startup.build import assemble_core

TEMPERATURE, TOP_P = 0.8, 0.95
PENALTIES = {"repeat_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3}

_PATIENCE_S = 300.0
_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "member", "guest"]},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "role", "about"],
    "additionalProperties": False,
}


@dataclass
class Answer:
    """Filled on the engine's thread. Times are `time.perf_counter`'s."""

    request: GenerationRequest
    sent_at: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    token_times: list[float] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish: Finish | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def receive(self, delta: Delta) -> None:
        self.tokens += delta.tokens
        self.token_times += [time.perf_counter()] * len(delta.tokens)
        self.logprobs += delta.logprobs
        if delta.finish is not None:
            self.finish = delta.finish
            self.ended.set()


def release_memory() -> None:
    """An engine or a model that was dropped holds its GPU memory in reference cycles."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def random_core(checkpoint: Checkpoint, **options: Any) -> EngineCore:
    """Drafts are off: a random model's text would say nothing of how often they are right."""
    release_memory()
    runtime = RuntimeOptions(model="random", kernels="gpu", speculation=False, **options)
    return assemble_core(runtime, checkpoint, made_up_tokenizer(checkpoint.spec.vocab_size))


def random_prompt(count: int, vocab_size: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(vocab_size), k=count)


def has_grammars() -> bool:
    return importlib.util.find_spec("llguidance") is not None


def schema_settings(output_tokens: int) -> dict[str, Any]:
    """A list of records that cannot end within `output_tokens`, so the answer is as long as a plain one."""
    schema = {"type": "array", "items": _RECORD, "minItems": output_tokens}
    # Without the bias a random model would never close its first string.
    return {
        "grammar": Grammar("json_schema", json.dumps(schema)),
        "logit_bias": ((character_token('"'), 14.0),),
    }


def make_request(
    engine: Engine, prompt: Sequence[int], output_tokens: int, seed: int, **settings: Any
) -> GenerationRequest:
    """It samples with top-p, takes nothing from the cache, and runs to its cap, unless `settings` differ."""
    usual = {"temperature": TEMPERATURE, "top_p": TOP_P, "ignore_eos": True, "cache_prompt": False}
    chosen = Settings(**usual | settings)
    return GenerationRequest(
        request_id=uuid.uuid4().hex,
        prompt=tuple(prompt),
        settings=chosen,
        context=resolve_context(chosen, engine.window, len(prompt))[0],
        seed=seed,
        max_tokens=output_tokens,
        deadline=time.time() + _PATIENCE_S,
    )


def generate(engine: Engine, requests: Sequence[GenerationRequest]) -> list[Answer]:
    """Send all at once."""
    answers = [Answer(request) for request in requests]
    for answer in answers:
        engine.submit(answer.request, answer.receive)
    wait_for(engine, answers)
    return answers


def wait_for(engine: Engine, answers: Sequence[Answer]) -> None:
    """Raises unless each answer has its full length, and came from the GPU's sampler."""
    for answer in answers:
        if not answer.ended.wait(_PATIENCE_S):
            raise TimeoutError(f"a request has not ended after {_PATIENCE_S:g} s")
    status = engine.status()
    if status.failure:
        raise RuntimeError(status.failure)
    if status.sampler_faults:
        raise RuntimeError("the GPU's sampler disagreed with the reference, which took over")
    for answer in answers:
        if len(answer.tokens) != answer.request.max_tokens:
            raise RuntimeError(f"a request ended early, after {len(answer.tokens)} tokens: {answer.finish}")
