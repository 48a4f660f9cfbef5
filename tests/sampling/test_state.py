"""A choice's draws as its output grows, against rules that are computed afresh from the whole history."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_runtime.errors import InvalidRequest
from model_runtime.request import Resume
from model_runtime.sampling.state import SamplerFactory
from slotwise_kernels.sampling import Drawn
from tests.sampling.support import choice, first_draw, request, vocabulary

TEXTS = ["", "a", "b", "ab", "c:", "ba", "cab"]
tokens = st.lists(st.sampled_from([1, 1, 1, 2, 2, 3, 4]), max_size=25)


def as_dict(edits):
    if edits is None:
        return {}
    assert edits.tokens.dtype == np.int32 and edits.values.dtype == np.float32
    assert len(set(edits.tokens.tolist())) == len(edits.tokens)
    return dict(zip(edits.tokens.tolist(), edits.values.tolist(), strict=True))


def plain(draw):
    return replace(draw, **{name: as_dict(getattr(draw, name)) for name in ("bias", "seen", "repeats")})


@given(tokens, tokens, st.sampled_from([None, -1, 1, 4, 100]))
def test_penalties_see_the_right_tokens(prompt, output, last_n):
    draw = first_draw(TEXTS, prompt=prompt, output=output, n_ctx=9, repeat_penalty=2, repeat_last_n=last_n)
    if last_n is None:
        assert as_dict(draw.seen) == dict.fromkeys(prompt, 0) | Counter(output)
    else:
        assert as_dict(draw.seen) == Counter((prompt + output)[-(9 if last_n < 0 else last_n) :])


@settings(max_examples=300)
@given(tokens, tokens, st.sampled_from([-1, 3, 100]), st.integers(0, 3))
def test_dry_penalises_the_longest_repeat(prompt, output, last_n, allowed):
    history, expected = (prompt + output)[-(12 if last_n < 0 else last_n) :], {}
    for place, token in enumerate(history):
        for n in range(allowed, place + 1):
            suffix = history[len(history) - n :]
            if history[place - n : place] == suffix and 4 not in (*suffix, token):
                expected[token] = max(expected.get(token, 0), 0.5 * 1.75 ** (n - allowed))
    draw = first_draw(
        TEXTS, prompt=prompt, output=output, n_ctx=12, dry_multiplier=0.5, dry_penalty_last_n=last_n,
        dry_allowed_length=allowed,
    )  # fmt: skip
    assert as_dict(draw.repeats) == pytest.approx(expected)


def test_dry_stops_short_of_overflow():
    penalty = as_dict(first_draw(TEXTS, prompt=[1] * 4000, dry_multiplier=1).repeats)[1]
    assert 1e29 < penalty < math.inf


@given(st.lists(st.text("abc:", min_size=1, max_size=5), max_size=3), st.lists(st.integers(1, 6), max_size=6))
def test_just_the_tokens_that_would_complete_a_bad_word_are_banned(words, output):
    text = "".join(TEXTS[token] for token in output)
    expected = {
        token: -math.inf
        for token, piece in enumerate(TEXTS)
        if any(word in text[max(len(text) - len(word) + 1, 0) :] + piece for word in words)
    }
    assert as_dict(first_draw(TEXTS, output=output, bad_words=tuple(words)).bias) == expected


@pytest.mark.parametrize(
    ("word", "output", "banned"),
    [
        ("end", [], {"end"}),
        ("think", [], set()),
        ("e<", ["e"], {"<"}),
        ("end", ["e", "<|start|>"], {"end", "nd"}),
        ("end", ["e", "</think>"], {"end"}),
        (">e", ["<|start|>"], set()),
        ("<|end|>", [], {"<|end|>"}),
        ("</think>", [], {"</think>"}),
    ],
)
def test_a_bad_word_bans_a_control_token_only_by_its_whole_spelling(word, output, banned):
    texts = ["<|end|>", "<|start|>", "</think>", "end", "e", "nd", "<"]
    asked = replace(request(bad_words=(word,)), visible_tokens=frozenset({2}))
    sampler = SamplerFactory(vocabulary(texts, special_ids={1})).prepare(asked).choice(0)
    draw = sampler.draws([texts.index(text) for text in output])[-1]
    assert {texts[token] for token in as_dict(draw.bias)} == banned


def test_the_end_of_text_is_banned_until_min_tokens_whatever_its_bias():
    sampler = choice(TEXTS, min_tokens=2, logit_bias=((0, 5.0), (1, -100.0), (1, 7.0), (2, -99.0)))
    others = {1: -math.inf, 2: -99}
    expected = [{0: -math.inf} | others] * 2 + [{0: 5} | others]
    assert [as_dict(draw.bias) for draw in sampler.draws([2, 2])] == expected
    for position, bias in enumerate([*expected, expected[-1]]):
        draw = sampler.next_draw()
        assert (draw.position, as_dict(draw.bias)) == (position, bias)
        sampler.accept(Drawn(2))


@pytest.mark.parametrize(
    "settings", [{"logit_bias": ((7, 1.0),)}, {"logit_bias": ((-1, 1.0),)}, {"bad_words": ("a" * 20_000,)}]
)
def test_what_cannot_apply_is_refused_by_its_field(settings):
    with pytest.raises(InvalidRequest) as refusal:
        choice(TEXTS, **settings)
    assert [refusal.value.param] == list(settings)


@given(tokens, tokens, tokens, st.sampled_from([None, 5]))
def test_drafts_and_resuming_give_the_draws_of_plain_steps(prompt, output, rejected, last_n):
    resume = Resume(3, tuple(output))
    asked = request(
        prompt, n_ctx=10, resume=(resume,), repeat_penalty=1.2, repeat_last_n=last_n, dry_multiplier=1,
        bad_words=("abb",), min_tokens=4,
    )  # fmt: skip
    shared = SamplerFactory(vocabulary(TEXTS)).prepare(asked)
    drafted = shared.choice(3).draws(output)
    stepping, stepped = shared.choice(3), []
    for token in output:
        stepped.append(stepping.draws(rejected)[0])
        stepping.accept(Drawn(token))
    stepped += stepping.draws()
    assert list(map(plain, drafted)) == list(map(plain, stepped))
    assert plain(shared.choice(3, resume).draws()[0]) == plain(stepped[-1])
    assert (stepped[-1].choice, stepped[-1].position) == (3, len(output))


def test_mirostat_carries_mu_and_takes_no_drafts():
    shared = SamplerFactory(vocabulary(TEXTS)).prepare(request(mirostat=2, mirostat_tau=4))
    sampler = shared.choice(0)
    assert [draw.mirostat_mu for draw in sampler.draws([1, 2])] == [8]
    sampler.accept(Drawn(1, mirostat_mu=0.0))
    assert sampler.draws() == shared.choice(0, Resume(0, (1,), 0.0)).draws()
    assert sampler.draws()[0].mirostat_mu == 0
