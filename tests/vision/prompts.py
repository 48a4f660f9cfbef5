"""Requests with pictures for an engine, made as an ingress makes them."""

import queue
import time
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from model_runtime.context import ContextPolicy
from model_runtime.models.vision.layouts import read_vision
from model_runtime.options import RuntimeOptions
from model_runtime.request import GenerationRequest
from model_runtime.settings import Settings
from serve_app.generation.chat.pictures import Eyes
from tests.decoders import log_softmax
from tests.vision.models import file_of, logits_with_pictures, noise

IMAGES = [noise(50, 30), noise(24, 41, seed=1)]
WIDE = ContextPolicy(256, 4, 16)


def options_for(folder, kernels, **changes):
    usual = {
        "weights": "fp32",
        "ctx_size": 256,
        "kv_tokens": 1024,
        "slots": 2,
        "step_tokens": 24,
        "threads": 1,
    }
    return RuntimeOptions(model=str(folder), kernels=kernels, **usual | changes)


def request_with(folder, images, text="Look:{}and{}What is it?", max_tokens=6, **changes):
    """And the prompt as transformers takes it."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    vision = read_vision(folder)
    eyes = Eyes(vision, tokenizer.id_to_token, 4096)
    shown = [eyes.look(file_of(image), "here", "default", low_detail=False) for image in images]
    tokens = tokenizer.encode(
        eyes.expand(text.format(*[vision.inline(tokenizer.id_to_token)] * len(images)), shown)
    ).ids
    pictures = eyes.place(prompt := list(tokens), shown)
    # None of the tokens for pictures may be drawn, or transformers would expect one more.
    settings = Settings(
        ignore_eos=True, top_logprobs=5, logit_bias=tuple((n, -100.0) for n in range(384, 400))
    )
    request = GenerationRequest(
        request_id="r", prompt=tuple(prompt), settings=settings, context=WIDE, seed=1, max_tokens=max_tokens,
        deadline=time.time() + 600, pictures=pictures,
    )  # fmt: skip
    return replace(request, **changes), tokens


def answer(engine, request):
    """Its log probabilities, and its finish."""
    inbox, logprobs = queue.SimpleQueue(), []
    engine.submit(request, inbox.put)
    while True:
        logprobs += (delta := inbox.get(timeout=300)).logprobs
        if delta.finish:
            assert delta.finish.error is None
            return logprobs, delta.finish


def error_against_transformers(model, folder, prompt, images, logprobs):
    tokens = prompt + [each.token for each in logprobs]
    expected = log_softmax(logits_with_pictures(model, folder, tokens[:-1], images)[len(prompt) - 1 :])
    pairs = zip(logprobs, expected, strict=True)
    return np.max([abs(logprob - row[token]) for each, row in pairs for token, logprob in each.top])
