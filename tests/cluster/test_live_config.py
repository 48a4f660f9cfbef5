"""Edits of the config file of a running `slotwise serve`. The tests are the steps of one server's life."""

import json

import pytest

from tests.servers import Server, is_alive, replace_file, wait_until
from tests.tiny_models import write_tiny_adapter, write_tiny_model

BODY = {"prompt": "Once upon a time, there was a little", "seed": 1, "ignore_eos": True, "max_tokens": 8}
QUICK = {"kernels": "cpu", "threads": 1, "ctx_size": 256, "max_output_tokens": 10**8, "log_format": "json"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


def write(folder, *models, **top):
    replace_file(folder / "config.json", json.dumps(QUICK | top | {"models": list(models)}))


@pytest.fixture(scope="module")
def first(tiny):
    return {"model": str(tiny), "alias": ["first"]}


@pytest.fixture(scope="module")
def server(folder, first):
    write(folder, first)
    with Server("--config", folder / "config.json") as server:
        yield server


def edit(server, folder, *models, **top):
    applied = server.log.count("are in force")
    write(folder, *models, **top)
    wait_until(lambda: server.log.count("are in force") > applied, "the edit", 120)


def complete(server, model, **fields):
    return server.client.post("/v1/completions", json=BODY | {"model": model} | fields)


def text_of(server, model):
    return complete(server, model).raise_for_status().json()["choices"][0]["text"]


def test_aliases_adapters_prices_and_defaults_change_on_the_running_replica(server, folder, first, tiny):
    plain, replicas = text_of(server, "first"), server.replicas("model-first")
    for seed in (0, 1):
        write_tiny_adapter(folder / f"adapter-{seed}", tiny, seed)
    more = {"alias": ["first", "also"], "price": {"output": 1e6}, "stop": ["never"]}
    edit(server, folder, first | more | {"adapters": {"tuned": str(folder / "adapter-0")}})
    answer, tuned = complete(server, "also").json(), text_of(server, "tuned")
    assert answer["choices"][0]["text"] == plain != tuned
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    assert server.client.get("/props").json()["default_generation_settings"]["params"]["stop"] == ["never"]
    wait_until(lambda: float(server.usage_records()[-1]["cost"] or 0) == 8, "the price", 10)

    edit(server, folder, first | {"adapters": {"tuned": str(folder / "adapter-1")}})
    assert text_of(server, "tuned") not in (plain, tuned)
    assert complete(server, "also").status_code == 404
    assert server.replicas("model-first") == replicas


def test_a_broken_edit_changes_nothing_and_says_so(server, folder, first):
    for models, top, problem in (
        ([first | {"slots": "many"}], {}, "slots"),
        ([first, {"model": str(folder / "absent")}], {}, "absent"),
        (
            [first | {"adapters": {"tuned": str(folder / "adapter-1")}}],
            {"strict_fields": True},
            "`strict_fields` has changed, which takes a restart",
        ),
    ):
        write(folder, *models, **top)
        wait_until(
            lambda problem=problem: problem in str(server.client.get("/status").json()["problems"]),
            problem,
            30,
        )
        assert problem in server.log and server.metric("config_file_ok") == 0
        assert complete(server, "tuned", unknown_field=1).is_success
    edit(server, folder, first)
    wait_until(lambda: server.metric("config_file_ok") == 1, "the metric", 30)


def test_a_changed_model_is_replaced_while_its_stream_goes_on(server, folder, first):
    other = write_tiny_model(folder / "other", tokenizer=True, seed=1, vocab_size=300)
    before, (old,) = text_of(server, "first"), server.replicas("model-first")
    endless = BODY | {"model": "first", "stream": True, "max_tokens": 10**8, "n_ctx": 64}
    with server.client.stream("POST", "/v1/completions", json=endless) as stream:
        lines, applied = stream.iter_lines(), server.log.count("is ready")
        write(folder, first | {"model": str(other)})
        while server.log.count("is ready") == applied:
            assert '"error"' not in next(lines)
        assert text_of(server, "first") != before
        assert is_alive(old) and all('"error"' not in next(lines) for _ in range(20))
    wait_until(lambda: not is_alive(old), "the old replica to end", 60)
    assert [line for line in server.log.splitlines() if not line.startswith('{"')] == []


@pytest.mark.slow
def test_models_come_and_go_and_one_that_does_not_start_is_taken_back(server, folder, first, tiny):
    edit(server, folder, first, {"model": str(tiny), "alias": ["second"]})
    assert text_of(server, "second") == text_of(server, "first")
    replicas = server.replicas("model-first")
    write(folder, first | {"kv_tokens": 16}, {"model": str(tiny), "alias": ["second"]})
    wait_until(
        lambda: "--kv-tokens 16 is less" in str(server.client.get("/status").json()["problems"]),
        "the cause",
        120,
    )
    edit(server, folder, first)
    wait_until(lambda: not server.replicas("model-second"), "its replica to end", 60)
    assert server.replicas("model-first") == replicas and text_of(server, "first")
