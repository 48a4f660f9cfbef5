"""Sampling as users reach it: by flags and fields, through the whole server."""

import json

import httpx
import jsonschema
import pytest

from model_runtime.sampling.chain import parse_samplers
from serve_app.cli.parser import parse_arguments
from serve_app.config.sources import load_config
from tests.local_server import local_server
from tests.sampling.support import EVERY_STAGE_ON, ORDERS
from tests.tiny_models import VOCAB_SIZE, write_tiny_model


def configure(*flags):
    return load_config(parse_arguments(["serve", *map(str, flags)]).flags.values(), None, {}).config


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=True)
    config = configure(model, "--kernels", "cpu", "-t", 1, "--kv-tokens", 4096, "--sampling-seq", "mtd")
    with local_server(config) as server, httpx.Client(base_url=server.url, timeout=300) as client:
        usual = {"prompt": "one two one two", "seed": 3, "max_tokens": 24, "return_tokens": True}
        yield lambda **fields: client.post("/v1/completions", json=usual | fields)
        assert [engine.status().sampler_faults for engine in server.engines.values()] == [0]


@pytest.mark.parametrize("order", ORDERS)
def test_an_order_works_as_a_flag_and_as_a_field(post, order):
    stages = parse_samplers(order)
    for flag in ("--samplers", "--sampling-seq"):
        assert tuple(configure("owner/model", flag, order).models[0].defaults["samplers"]) == stages
    told = post(samplers=order, ignore_eos=True, **EVERY_STAGE_ON).json()["slotwise"]
    assert len(told["tokens"]) == 24
    assert ("top_k" in told["ignored"]) == ("top_k" not in stages)
    assert ("dry_multiplier" in told["ignored"]) == ("dry" not in stages)


def test_the_servers_order_holds_until_a_request_names_its_own(post):
    def tokens(**fields):
        return post(top_k=1, temperature=5, ignore_eos=True, **fields).json()["slotwise"]["tokens"]

    assert tokens() == tokens(samplers="min_p;temperature;dry") != tokens(samplers="kt")


def test_each_choice_follows_the_schema_in_its_own_way(post):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}}
    schema |= {"minItems": 3, "maxItems": 4}
    choices = post(json_schema=schema, n=4, temperature=5, max_tokens=400).json()["choices"]
    for choice in choices:
        jsonschema.validate(json.loads(choice["text"]), schema)
    assert len({choice["text"] for choice in choices}) == 4


def test_a_bad_word_never_appears(post):
    word = post(temperature=0, regex="[a-z]{60}", max_tokens=70).json()["choices"][0]["text"][5:8]
    text = post(temperature=0, regex="[a-z]{60}", max_tokens=70, bad_words=[word]).json()["choices"][0][
        "text"
    ]
    assert len(text) == 60 and word not in text


@pytest.mark.parametrize(
    "field",
    [
        {"top_p": 1.5},
        {"temperature": "hot"},
        {"logit_bias": {VOCAB_SIZE: 1}},
        {"samplers": "q"},
        {"regex": "("},
    ],
    ids=lambda field: next(iter(field)),
)
def test_bad_input_is_a_400_that_names_its_field(post, field):
    response = post(**field)
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, list(field))
