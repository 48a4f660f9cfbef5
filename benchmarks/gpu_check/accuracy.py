"""The whole engine against transformers on the same weights, by the log probabilities that it reports.

The reference computes in float32. The tolerance is a multiple of the error that transformers itself makes
in bf16. Each case has a control: a reference with the wrong positions, which must be far outside it.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.gpu_check.checks import Row, error_row, passed_if
from benchmarks.gpu_check.client import (
    Answer,
    generate,
    make_request,
    random_core,
    random_prompt,
    release_memory,
)
from benchmarks.gpu_check.models import random_checkpoint, transformers_model
from benchmarks.gpu_check.timing import DEVICE
from model_runtime.context import ContextPolicy
from model_runtime.engine.engine import Engine
from tests.dense import dense_logits, transformers_logits

Logits = NDArray[np.float32]

_TOP = 20  # the likeliest tokens of each position are compared
_CONTROL_MARGIN = 2.0  # times the tolerance
_UNIT = "RMS error in log probability"


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    prompt_tokens: int
    output_tokens: int
    settings: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 2.0  # times transformers' own error


def engine_against_transformers(
    name: str, layers: int | None, options: dict[str, Any], cases: Sequence[Case]
) -> Iterator[Row]:
    answers = _generate(name, layers, options, cases)
    release_memory()
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers_model(name, layers, torch.bfloat16, **eager)
    # One figure for all cases: a mixture's error comes mostly from a few tokens that take another expert.
    own_error = _rms(torch.tensor([_own_error(answer, model) for answer in answers]))
    for case, answer in zip(cases, answers, strict=True):
        yield from _judge(case, answer, model, own_error)


def _generate(name: str, layers: int | None, options: dict[str, Any], cases: Sequence[Case]) -> list[Answer]:
    """All cases share their steps."""
    checkpoint = random_checkpoint(name, layers)
    with closing(Engine(random_core(checkpoint, **options))) as engine:
        requests = []
        for seed, case in enumerate(cases):
            prompt = random_prompt(case.prompt_tokens, checkpoint.spec.vocab_size, seed)
            # At a lower temperature a random model may repeat one token, and then order would not matter.
            settings = {"top_logprobs": _TOP, "temperature": 4.0, **case.settings}
            requests.append(make_request(engine, prompt, case.output_tokens, seed, **settings))
        return generate(engine, requests)


def _own_error(answer: Answer, model: Any) -> float:
    """transformers in bf16 against transformers in float32, on the answer's tokens."""
    tokens, count = _evaluated(answer), len(answer.tokens)
    rounded = _logprobs(transformers_logits(model, tokens, count))
    with _in_float32(model):
        exact, ids = _logprobs(transformers_logits(model, tokens, count)).topk(_TOP)
    return _rms(rounded.gather(-1, ids) - exact)


def _judge(case: Case, answer: Answer, model: Any, own_error: float) -> Iterator[Row]:
    top = torch.tensor([position.top for position in answer.logprobs], dtype=torch.float64, device=DEVICE)
    ids, logprobs = top[..., 0].long(), top[..., 1]
    with _in_float32(model):
        expected, controls = _references(answer, model)

    def error(logits: Logits) -> float:
        return _rms(logprobs - _logprobs(logits).gather(-1, ids))

    tolerance, shifts = case.tolerance * own_error, answer.request.context.shifts(len(_evaluated(answer)) - 1)
    note = f"transformers in bf16: {own_error:.3g}; {len(ids)} positions, {shifts} shifts"
    yield error_row(case.name, error(expected), tolerance, _UNIT, note)
    least = _CONTROL_MARGIN * tolerance
    for control, logits in controls.items():
        name, found = f"{case.name}, control: {control}", error(logits)
        yield Row(name, passed_if(found >= least), found, _UNIT, target=f"at least {least:.3g}")


def _references(answer: Answer, model: Any) -> tuple[Logits, dict[str, Logits]]:
    """The logits that the answer should have come from, and the controls' by name."""
    policy, tokens, count = answer.request.context, _evaluated(answer), len(answer.tokens)

    def under(policy: ContextPolicy) -> Logits:
        if len(tokens) <= policy.n_ctx and policy.group == 1:
            return transformers_logits(model, tokens, count)
        return dense_logits(model, tokens, policy, count)

    controls = {}
    if len(tokens) > policy.n_ctx:
        controls["without the shift"] = under(replace(policy, n_ctx=len(tokens)))
    if policy.group > 1:
        controls["without Self-Extend"] = under(replace(policy, group=1))
    if not controls:
        reordered = tokens[:-count][::-1] + tokens[-count:]
        controls["with the prompt reversed"] = transformers_logits(model, reordered, count)
    return under(policy), controls


def _evaluated(answer: Answer) -> list[int]:
    """The last token is drawn, but never goes through the model."""
    return [*answer.request.prompt, *answer.tokens[:-1]]


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Widens each module's weights only while it runs, so a large model needs no more memory than in bf16."""

    def convert(module: torch.nn.Module, dtype: torch.dtype) -> None:
        # A recurrent layer reads its convolution's weight without running that module.
        for parameter in module.parameters(recurse=hasattr(module, "conv1d")):
            parameter.data = parameter.data.to(dtype)

    hooks = []
    for module in model.modules():
        hooks.append(module.register_forward_pre_hook(lambda module, _: convert(module, torch.float32)))
        hooks.append(module.register_forward_hook(lambda module, *_: convert(module, torch.bfloat16)))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _logprobs(logits: Logits) -> Tensor:
    return torch.from_numpy(logits).to(DEVICE).double().log_softmax(-1)


def _rms(errors: Tensor) -> float:
    return float(errors.square().mean().sqrt())
