"""Every setting counts, alike on every route. The cases come from the settings' own declaration."""

import math
from dataclasses import replace

import pytest

from model_runtime.settings import DECLARATIONS, Grammar, Settings
from serve_app.config.fields import MAX_STRINGS, TYPES, parse_settings
from tests.api_fixtures import model_config, serving
from tests.api_support import ROUTES, WAYS, ScriptedEngine, answer_of, ask, error_of, post

BASE = {"seed": 7, "max_tokens": 32, "return_tokens": True}
EOS = 2
EAGER_TO_END = {"logit_bias": {str(EOS): 50}}
SHIFTING = {"n_ctx": 40, "ignore_eos": True}
REPEATING = {"logit_bias": {"70": 8, "71": 8}, "ignore_eos": True}
DRY = REPEATING | {"dry_multiplier": 0.8}
LETTERS = {"regex": "[a-d]{30}"}

# Setting -> a value for it, and the other fields under which that value makes a difference.
EXAMPLES = {
    "preset": ("llama.cpp", {}),
    "samplers": (["temperature"], {"top_k": 2}),
    "seed": (8, {}),
    "temperature": (0.3, {}),
    "dynatemp_range": (0.9, {}),
    "dynatemp_exponent": (9.0, {"dynatemp_range": 0.9}),
    "top_k": (3, {}),
    "top_p": (0.3, {}),
    "min_p": (0.4, {}),
    "typical_p": (0.2, {}),
    "tfs_z": (0.5, {}),
    "top_n_sigma": (0.5, {}),
    "xtc_probability": (1.0, {"temperature": 0.4}),
    "xtc_threshold": (0.01, {"xtc_probability": 1}),
    "min_keep": (20, {"top_p": 0.01}),
    "repeat_penalty": (3.0, REPEATING),
    "frequency_penalty": (2.0, REPEATING),
    "presence_penalty": (6.0, REPEATING),
    "repeat_last_n": (1, REPEATING | {"presence_penalty": 6}),
    "dry_multiplier": (5.0, REPEATING),
    "dry_base": (30.0, DRY),
    "dry_allowed_length": (30, DRY),
    "dry_penalty_last_n": (2, DRY),
    "dry_sequence_breakers": (list("abcdefg"), DRY),
    "mirostat": (2, {}),
    "mirostat_tau": (1.0, {"mirostat": 2}),
    "mirostat_eta": (1.0, {"mirostat": 2}),
    "logit_bias": ([[70, 20.0]], {}),
    "bad_words": (["a"], LETTERS),
    "ignore_eos": (True, EAGER_TO_END),
    "min_tokens": (5, EAGER_TO_END),
    "grammar": ('root ::= "yes" | "no"', {}),
    "max_tokens": (3, {}),
    "thinking_budget": (3, {}),
    "stop": (["b"], LETTERS),
    "stop_token_ids": ([70], {"logit_bias": {"70": 5}}),
    "include_stop_str_in_output": (True, LETTERS | {"stop": ["b"]}),
    "n": (2, {}),
    "top_logprobs": (2, {}),
    "post_sampling_probs": (True, {"top_logprobs": 1, "top_k": 2}),
    "return_tokens": (False, {}),
    "n_ctx": (40, {"ignore_eos": True}),
    "context_shift": (False, SHIFTING),
    "n_keep": (12, SHIFTING),
    "n_discard": (9, SHIFTING),
    "max_shifts": (1, SHIFTING),
    "loop_guard": (False, {"logit_bias": {"70": 100}, "n_ctx": 40, "max_tokens": 1500}),
    "truncation": ("auto", {"n_ctx": 16}),
    "grp_attn_n": (4, {"grp_attn_w": 4}),
    "grp_attn_w": (4, {"grp_attn_n": 4}),
    "cache_prompt": (False, {}),
    "cache_salt": ("pepper", {}),
}
# What these change is not the answer, or not the same in a chat, so they have tests of their own below.
SEEN_ELSEWHERE = ("cache_prompt", "cache_salt", "truncation")


def parsed(value):
    if isinstance(value, list):
        return tuple(map(parsed, value))
    return Grammar("gbnf", value) if isinstance(value, str) and "::=" in value else value


def comparable(answer):
    """A chat has its own default for n_keep, which the examples must not depend on."""
    return replace(
        answer, report={key: answer.report.get(key) for key in ("tokens", "stop_reason", "shifts")}
    )


# `thinking_budget` needs a model that thinks, so test_thinking.py holds this for it.
@pytest.mark.parametrize("name", [name for name in DECLARATIONS if name != "thinking_budget"])
def test_a_setting_reaches_the_engine_and_changes_the_answer_alike_everywhere(client, submitted, name):
    value, others = EXAMPLES[name]
    fields = BASE | ({"n_keep": 4} if "n_ctx" in {name, *others} else {}) | others
    if name == "truncation":
        fields = BASE  # a chat of one turn has nothing to drop
    answers = []
    for route, stream in WAYS:
        answers.append(ask(client, route, stream, **fields | {name: value}))
        assert getattr(submitted[-1].settings, name) == parsed(value), (route, stream)
        assert name not in answers[-1].report["ignored"]
    assert len({request.settings for request in submitted}) == 1
    assert all(comparable(answer) == comparable(answers[0]) for answer in answers)
    if name not in SEEN_ELSEWHERE:
        assert comparable(answers[0]) != comparable(ask(client, "completions", **fields))


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_cache_settings_decide_what_is_reused(client, route, stream):
    def cached(**fields):
        question = f"{route} {stream} " + "Tell me about the data model. " * 4
        return ask(client, route, stream, question=question, max_tokens=1, **fields).timings["cache_n"]

    assert cached() == 0
    assert cached() > 0
    assert cached(cache_prompt=False) == 0
    assert cached(cache_salt="pepper") == 0
    assert cached(cache_salt="pepper") > 0


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_truncation_turns_a_refusal_into_an_answer(client, route, stream):
    fields = {"n_ctx": 48, "max_tokens": 1, "question": "word " * 40}
    if route == "chat":
        fields["messages"] = [{"role": role, "content": "word " * 3} for role in ("user", "assistant") * 4][
            :-1
        ]
    assert error_of(post(client, route, stream, **fields))["code"] == "context_length_exceeded"
    assert ask(client, route, stream, truncation="auto", **fields).report["truncated_tokens"] > 0


@pytest.mark.parametrize("name", [name for name, declared in DECLARATIONS.items() if declared.aliases])
def test_every_spelling_works_on_every_route(client, submitted, name):
    value = EXAMPLES[name][0]
    for alias in DECLARATIONS[name].aliases:
        for route in ROUTES:
            answer_of(post(client, route, **{alias: value}))
            assert getattr(submitted[-1].settings, name) == parsed(value), (alias, route)


def test_triton_takes_settings_under_parameters(client, submitted):
    answer_of(
        post(client, "triton", parameters={"temperature": 0.5, "stop_words": "", "stream": False}, top_k=3)
    )
    assert (submitted[-1].settings.temperature, submitted[-1].settings.top_k) == (0.5, 3)
    assert error_of(post(client, "triton", parameters={"top_k": 2}, top_k=3))["param"] == "parameters"


def wrong_values(name):
    declared, kind = DECLARATIONS[name], TYPES[name]
    yield {"a": {}}
    if kind in (int, float):
        yield from ("1", True, math.nan, math.inf, 0.5 if kind is int else 10**400)
    if kind is bool:
        yield from (1, "true")
    if declared.minimum is not None:
        yield declared.minimum - 1
    if declared.maximum is not None:
        yield declared.maximum + 1
    if name in MAX_STRINGS:
        yield from ([1], ["x" * 257], ["x"] * (MAX_STRINGS[name] + 1))
    yield from {
        "logit_bias": ({"384": 1}, {"-1": 1}, {"5": math.nan}, {"5": True}, [[5]]),
        "samplers": (["top_z"], "top_k;nothing"),
        "grammar": ("root ::= missing", "x" * (256 * 1024 + 1)),
        "seed": (2**64,),
    }.get(name, ())


@pytest.mark.parametrize("name", DECLARATIONS)
def test_a_wrong_value_is_refused_by_name_before_the_engine(client, submitted, name):
    for spelling in (name, *DECLARATIONS[name].aliases):
        for number, value in enumerate(wrong_values(name)):
            route, stream = WAYS[number % len(WAYS)]
            assert error_of(post(client, route, stream, **{spelling: value}))["param"] == spelling, value
    assert not submitted


def test_null_is_absent(client, submitted):
    nulls = dict.fromkeys(
        [*DECLARATIONS, "tools", "response_format", "stream_options", "logprobs", "unheard_of"]
    )
    for route in ROUTES:
        assert ask(client, route, **nulls).report["ignored"] == []
    assert {request.settings for request in submitted} == {Settings()}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"seed": -1, "n_predict": -1}, {"seed": None, "max_tokens": None}),
        ({"max_tokens": 5, "n_predict": 5.0}, {"max_tokens": 5}),
        ({"max_tokens": 5, "n_predict": -1}, {"max_tokens": 5}),
        ({"top_k": 10**20}, {"top_k": 2**31 - 1}),
        ({"stop": "", "bad_words": ["", "x"]}, {"stop": (), "bad_words": ("x",)}),
        ({"logit_bias": {"5": False, "6": -500}}, {"logit_bias": ((5, -100), (6, -100))}),
        ({"logit_bias": [[5, False], [5, 1], [6, 500], [6, -100]]}, {"logit_bias": ((5, -100), (6, -100))}),
        ({"logit_bias": [[5, 2], [5, 1], [6, -60], [6, -60]]}, {"logit_bias": ((5, 3), (6, -100))}),
        ({"logit_bias": [[5, 1e308], [5, 1e308]]}, {"logit_bias": ((5, math.nextafter(math.inf, 0)),)}),
        ({"n_probs": 0}, {"top_logprobs": None}),
        ({"logprobs": 0}, {"top_logprobs": 0}),
        ({"logprobs": True, "n_probs": 0}, {"top_logprobs": 0}),
        ({"logprobs": False, "top_logprobs": 0}, {"top_logprobs": None}),
        (
            {"grammar": "", "response_format": {"type": "text"}, "regex": "a"},
            {"grammar": Grammar("regex", "a")},
        ),
    ],
)
def test_values_as_clients_write_them(given, expected):
    assert parse_settings(given) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 5, "max_completion_tokens": 6},
        {"regex": "a", "json_schema": {}},
        {"logprobs": False, "top_logprobs": 2},
    ],
)
def test_spellings_that_disagree_are_refused(client, fields):
    assert error_of(post(client, "chat", **fields))["param"] == list(fields)[1]


def test_a_picked_seed_is_reported_and_repeats_the_answer(client):
    first, second = ask(client, "chat"), ask(client, "chat", seed=-1)
    assert first.report["seed"] != second.report["seed"]
    assert ask(client, "triton", True, seed=first.report["seed"]).texts == first.texts


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_the_response_tells_what_was_clamped_or_had_no_effect(client, route, stream):
    fields = {
        "store": True,
        "unheard_of": 1,
        "samplers": "t",
        "typ_p": 0.5,
        "mirostat_tau": 3,
        "max_shifts": 2,
    }
    report = ask(
        client, route, stream, n_ctx=64, n_keep=1000, n_predict=10**9, ignore_eos=True, **fields
    ).report
    assert report["adjusted"] == {"n_keep": 48, "max_tokens": 32768}
    assert sorted(report["ignored"]) == ["mirostat_tau", "store", "typ_p", "unheard_of"]
    assert (report["stop_reason"], report["shifts"], report["dropped_tokens"]) == ("max_shifts", 2, 4)


def test_a_request_beats_the_servers_default_which_beats_the_preset(tiny_folder):
    engine = ScriptedEngine()
    defaults = parse_settings({"preset": "llama.cpp", "top_k": 5, "top_p": 0.5, "seed": 3})
    model = model_config(tiny_folder, "tiny", defaults=defaults, n_predict=9)
    with serving(model, engines={"tiny": engine}, strict_fields=True) as server:
        answer_of(post(server.client, "chat", top_p=0.7, user="someone"))
        for route in ROUTES:
            error = error_of(post(server.client, route, temprature=0))
            assert (error["param"], error["code"]) == ("temprature", "unknown_parameter")
    (request,) = engine.requests
    assert (request.settings.top_p, request.settings.top_k, request.settings.temperature) == (0.7, 5, 0.8)
    assert (request.seed, request.max_tokens, request.settings.max_tokens) == (3, 9, None)
