"""A seed fixes the answer on the real CPU kernels, whatever else the engine is doing."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from model_runtime.options import RuntimeOptions
from model_runtime.settings import Grammar
from model_runtime.startup.build import build_core
from tests.decoders import log_softmax
from tests.dense import dense_logits
from tests.engine.rig import Rig
from tests.resources import SMOL, real_text
from tests.tiny_models import write_tiny_model

WORDS = Grammar("regex", "([a-z]{1,9} )+")


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, 384), k=length)


def open_rig(model, **options):
    defaults = {"kernels": "cpu", "threads": 1, "ctx_size": 256, "kv_tokens": 2048}
    rig = Rig(build_core(RuntimeOptions(model=str(model), **defaults | options)))
    yield rig
    rig.core.guard.wait()
    rig.core.decoder.close()
    assert rig.core.guard.faults == 0


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True)


@pytest.fixture(scope="module")
def tiny(tiny_model):
    yield from open_rig(tiny_model)


@pytest.fixture(scope="module")
def tiny_fp32(tiny_model):
    yield from open_rig(tiny_model, weights="fp32")


@pytest.fixture(scope="module")
def smol():
    yield from open_rig(SMOL)


def cold_and_alone(rig, prompt, **fields):
    rig.evict_cache()
    answer = rig.generate(prompt, **fields)
    assert answer.finish.reason == "max_tokens" and answer.finish.cached_tokens == 0
    return answer


def preempt_at(rig, answer, counts, evict):
    for count in counts:
        rig.run_until(lambda count=count: len(answer.tokens) >= count)
        rig.preempt_all()
        if evict:
            rig.evict_cache()


def test_a_seed_fixes_the_answer_alone_among_15_from_the_cache_and_after_preemption(smol):
    prompt = smol.core.vocabulary.encode(real_text()[:400])[:40]
    fields = {"max_tokens": 16, "seed": 7, "temperature": 0.9, "top_p": 0.95}
    alone = cold_and_alone(smol, prompt, **fields)

    warm = smol.generate(prompt, **fields)
    assert warm.finish.cached_tokens == 32

    smol.evict_cache()
    for seed in range(15):
        smol.submit(prompt_of(1 + seed % 5, seed), max_tokens=4 + seed, seed=seed)
    crowded = smol.submit(prompt, **fields)
    smol.run_until(lambda: len(smol.core.slots.running) == 16)
    smol.drain()

    preempted = smol.submit(prompt, **fields)
    preempt_at(smol, preempted, [9], evict=True)
    smol.drain()

    assert warm.scored == crowded.scored == preempted.scored == alone.scored
    assert smol.generate(prompt, **fields | {"seed": 8}).tokens != alone.tokens


@pytest.mark.parametrize("grammar", [None, WORDS], ids=["free", "grammar"])
@pytest.mark.parametrize("group", [1, 4], ids=["plain", "extended"])
@pytest.mark.parametrize("n_ctx", [256, 52], ids=["unshifted", "shifted"])
def test_every_combination_equals_a_cold_run_alone(tiny, n_ctx, group, grammar):
    prompt = prompt_of(49)
    context = {"grp_attn_n": group, "grp_attn_w": 10, "n_ctx": n_ctx, "n_keep": 19, "n_discard": 12}
    fields = context | {"max_tokens": 60, "seed": 3, "grammar": grammar}
    sibling_prompt, sibling_fields = prompt[:40] + prompt_of(5, seed=1), fields | {"seed": 4, "n_keep": 5}
    cold = cold_and_alone(tiny, prompt, **fields)
    cold_sibling = cold_and_alone(tiny, sibling_prompt, **sibling_fields)
    assert (cold.finish.shifts > 0) == (n_ctx == 52)

    for cached, preemption, beside in itertools.product(
        [0, 16, 48], [None, "kept", "evicted"], [False, True]
    ):
        tiny.evict_cache()
        tiny.generate(prompt[: cached + 1], max_tokens=0, **context)
        answer = tiny.submit(prompt, **fields)
        tiny.step()
        sibling = tiny.submit(sibling_prompt, **sibling_fields) if beside else None
        preempt_at(tiny, answer, [2, 40] if preemption else [], evict=preemption == "evicted")
        tiny.drain()
        assert (answer.scored, answer.finish.cached_tokens) == (cold.scored, cached)
        assert sibling is None or (sibling.scored, sibling.finish.cached_tokens) == (cold_sibling.scored, 32)


@pytest.mark.parametrize(
    "fields",
    [{}, {"grammar": WORDS}, {"mirostat": 2}, {"repeat_penalty": 1.3, "dry_multiplier": 0.8}],
    ids=["plain", "grammar", "Mirostat", "penalties"],
)
def test_a_resumed_request_goes_on_as_it_would_have(tiny, fields):
    fields = fields | {"max_tokens": 70, "n_ctx": 40, "n": 2}
    whole = cold_and_alone(tiny, prompt_of(20), **fields)
    first = tiny.submit(prompt_of(20), **fields)
    tiny.run_until(lambda: len(first.tokens) >= 40)
    resume = tuple(choice.resume() for choice in first.choices.values())
    sent = [choice.text for choice in first.choices.values()]
    tiny.cancel(first)
    tiny.evict_cache()
    second = tiny.submit_request(replace(first.request, resume=resume))
    tiny.drain()
    for index in range(2):
        assert first.choices[index].scored + second.choices[index].scored == whole.choices[index].scored
        assert sent[index] + second.choices[index].text == whole.choices[index].text


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 1.5, "logit_bias": ((70, 12.0), (71, 9.0))},
        {"temperature": 0.7, "frequency_penalty": 0.01, "logit_bias": ((70, 7.0), (71, 5.0))},
        {"grammar": Grammar("regex", "(012345678901(2|3|4))+")},
    ],
    ids=["greedy", "hot", "penalties", "grammar"],
)
def test_speculation_changes_no_token(tiny_model, fields, monkeypatch):
    fields = fields | {"max_tokens": 300, "n_ctx": 64, "n_keep": 9, "n_discard": 21}
    # Whether drafts are tried must not depend on this machine's speed.
    monkeypatch.setattr("model_runtime.engine.speculation.tally.MARGIN", 0)
    answers = []
    for speculation in (False, True):
        for rig in open_rig(tiny_model, speculation=speculation):
            answers.append(cold_and_alone(rig, prompt_of(20), **fields).scored)
    assert 10 < rig.core.speculator.accepted < rig.core.speculator.drafted
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("context", "count", "shifts"),
    [
        ({"n_ctx": 10}, 1002, 1000),
        ({"n_ctx": 70, "n_keep": 21, "n_discard": 18, "grp_attn_n": 3, "grp_attn_w": 11}, 200, 8),
    ],
)
def test_log_probabilities_equal_a_dense_reference(tiny_fp32, tiny_model, context, count, shifts):
    answer = tiny_fp32.generate(prompt_of(9), max_tokens=count, prompt_logprobs=True, **context)
    tokens = prompt_of(9) + answer.tokens
    dense = log_softmax(dense_logits(tiny_model, tokens[:-1], answer.request.context))
    reported = [entry.logprob for entry in answer.prompt_logprobs + answer.logprobs]
    assert answer.finish.shifts == shifts
    assert np.abs(dense[np.arange(len(dense)), tokens[1:]] - reported).max() < 1e-3


@pytest.mark.slow
def test_self_extend_beyond_the_trained_length_with_a_long_prompt_and_then_a_longer(tiny_model):
    extended = {"grp_attn_n": 4, "grp_attn_w": 1024}
    for rig in open_rig(tiny_model, ctx_size=5120, kv_tokens=5152, **extended):
        cold = cold_and_alone(rig, prompt_of(5100), max_tokens=40, **extended)
        cold_and_alone(rig, prompt_of(4800), **extended)
        warm = rig.generate(prompt_of(5100), max_tokens=40, **extended)
        assert (warm.scored, warm.finish.cached_tokens, warm.finish.shifts) == (cold.scored, 4800, 1)
