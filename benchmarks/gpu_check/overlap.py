"""Overlapped steps must give the tokens of serial ones, also where a draw depends on the tokens before it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any
from unittest import mock

from benchmarks.gpu_check.checks import Row, passed_if
from benchmarks.gpu_check.client import (
    generate,
    has_grammars,
    make_request,
    random_core,
    random_prompt,
    schema_settings,
)
from benchmarks.gpu_check.tokenizer import character_token
from model_runtime.engine.engine import Engine
from model_runtime.models.loading import Checkpoint
from slotwise_kernels.backend import Decoder, Step
from slotwise_kernels.batch import Chunk
from slotwise_kernels.sampling import Draw

_LEAST_OVERLAP = 0.95
_UNAVOIDABLE_SERIAL_STEPS = 2  # the first, and one more if the first request's prompt ran alone
_LETTERS = "abc"
# Among a whole vocabulary a random model never repeats itself, and no penalty would change a token.
_FEW_LETTERS = {
    "logit_bias": tuple((character_token(letter), 200.0) for letter in _LETTERS),
    "temperature": 8.0,
}
_STAGES: dict[str, dict[str, Any]] = {
    "penalties": {"repeat_penalty": 1.05, "frequency_penalty": 2.0},
    "DRY": {"dry_multiplier": 10.0},
    "bad_words": {"bad_words": ("aa", "abc", "bb", "cc")},
}
# For a short answer. With every pair of the letters banned, its second token differs from the plain one.
_PAIRS = tuple(first + second for first in _LETTERS for second in _LETTERS)
COMBINED = {"penalties, DRY and bad_words": _STAGES["penalties"] | _STAGES["DRY"] | {"bad_words": _PAIRS}}


def each_feature(output_tokens: int) -> dict[str, dict[str, Any]]:
    features = _STAGES | {"Mirostat": {"mirostat": 2, "mirostat_tau": 0.8, "mirostat_eta": 1.0}}
    return features | ({"schema": schema_settings(output_tokens)} if has_grammars() else {})


def overlapped_against_serial(
    checkpoint: Checkpoint,
    options: dict[str, Any],
    features: dict[str, dict[str, Any]],
    prompt_lengths: Sequence[int],
    output_tokens: int,
) -> Iterator[Row]:
    """Each feature runs on the same prompts and seeds, so its tokens must also differ from the plain ones."""
    # The two runs batch the requests differently, which only `deterministic` keeps out of the logits.
    core = random_core(checkpoint, deterministic=True, **options)
    features = {"plain": {}, **features}
    prompts = [random_prompt(length, checkpoint.spec.vocab_size, length) for length in prompt_lengths]
    with closing(Engine(core)) as engine:

        def run(overlaps: bool) -> tuple[dict[str, list[list[int]]], list[bool]]:
            requests = [
                make_request(engine, prompt, output_tokens, seed, **_FEW_LETTERS | settings)
                for settings in features.values()
                for seed, prompt in enumerate(prompts)
            ]
            watch = _Watch(core.decoder)
            with mock.patch.multiple(core.decoder, overlaps=overlaps, launch=watch.launch):
                answers = iter(generate(engine, requests))
            return {name: [next(answers).tokens for _ in prompts] for name in features}, watch.ahead

        (serial, serial_steps), (overlapped, steps) = run(overlaps=False), run(overlaps=True)

    for name, tokens in overlapped.items():
        differing = sum(ours != theirs for ours, theirs in zip(tokens, serial[name], strict=True))
        idle = name != "plain" and tokens == overlapped["plain"]
        note = "the setting changed no token, so this proves nothing" if idle else ""
        unit = f"of {len(tokens)} answers differ"
        yield Row(name, passed_if(not differing and not idle), differing, unit, target="none", note=note)
    if not has_grammars():
        yield Row("schema", "skipped", note="llguidance is not installed")
    least = min(_LEAST_OVERLAP * len(steps), len(steps) - _UNAVOIDABLE_SERIAL_STEPS)
    yield Row(
        "steps launched ahead",
        passed_if(sum(steps) >= max(least, 1) and not any(serial_steps)),
        sum(steps),
        f"of {len(steps)}",
        target=f"{_LEAST_OVERLAP:.0%}, and none in the serial run",
    )


class _Watch:
    """Notes for each launch whether it takes a token that is still on the device."""

    def __init__(self, decoder: Decoder) -> None:
        self._launch = decoder.launch
        self.ahead: list[bool] = []

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> Step:
        self.ahead.append(any(chunk.token_ids[0] < 0 for chunk in chunks))
        return self._launch(chunks, draws)
