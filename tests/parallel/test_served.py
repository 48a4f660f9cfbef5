"""Ranks as real processes over gloo, through `slotwise serve`."""

import ipaddress
import json
import signal

import numpy as np
import psutil
import pytest

from tests.resources import SMOL, real_text
from tests.servers import Server, is_alive, wait_until
from tests.tiny_models import FAMILIES, write_tiny_adapter, write_tiny_model

EXACT = ("--kernels", "reference", "--weights", "fp32", "--ctx-size", 128)
PROMPT = {"prompt": real_text()[:150], "seed": 1, "ignore_eos": True, "logprobs": 3}
SHIFTING = PROMPT | {"n_ctx": 96, "max_tokens": 90}


def followers(server):
    return [
        each for each in server.descendants() if is_alive(each) and "follower" in " ".join(each.cmdline())
    ]


def complete(server, **body):
    return server.client.post("/v1/completions", json=body).raise_for_status().json()


def assert_alike(found, expected):
    for one, other in zip(found["choices"], expected["choices"], strict=True):
        assert one["text"] == other["text"]
        np.testing.assert_allclose(*(each["logprobs"]["token_logprobs"] for each in (one, other)), atol=1e-3)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A hybrid mixture with an adapter, on one rank and on two."""
    folder = tmp_path_factory.mktemp("ranks")
    path = write_tiny_model(folder / "model", "qwen3_5_moe_text", tokenizer=True)
    write_tiny_adapter(folder / "adapter", path, target_modules=["q_proj", "o_proj", "out_proj"])
    models = [
        {"model": str(path), "alias": [name], "adapters": {f"{name}-tuned": str(folder / "adapter")}} | own
        for name, own in (
            ("one", {}),
            ("two", {"tensor_parallel_size": 2, "kv_offload_dir": str(folder / "blocks")}),
        )
    ]
    (folder / "config.json").write_text(json.dumps({"models": models, "stall_timeout": 5}))
    with Server("--config", folder / "config.json", *EXACT) as server:
        yield server
        ranks = followers(server)
    wait_until(lambda: not any(map(is_alive, ranks)), "the ranks to end", 20)


@pytest.mark.parametrize(
    ("suffix", "fields"),
    [
        ("-tuned", {"n": 2}),
        pytest.param("", {}, marks=pytest.mark.slow),
        pytest.param("", {"grp_attn_n": 2, "grp_attn_w": 16, "temperature": 0}, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_answer_like_one(served, suffix, fields):
    found, expected = (complete(served, model=name + suffix, **SHIFTING | fields) for name in ("two", "one"))
    assert found["slotwise"]["shifts"] > 0
    assert_alike(found, expected)


def test_ranks_show_and_listen_on_loopback_only(served):
    wait_until(lambda: served.metric("ranks", model="two") == 2, "the metric", 30)
    assert served.metric("ranks", model="one") == 1
    (follower,) = followers(served)
    addresses = [each.laddr.ip for each in follower.net_connections() if each.status == psutil.CONN_LISTEN]
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_group_that_loses_a_rank_is_replaced_and_its_stream_goes_on(served, fault):
    history = {"prompt": real_text()[:1500], "truncation": "shift", "max_tokens": 4, "cache_salt": fault.name}
    before = complete(served, model="two", **PROMPT | history)
    body = PROMPT | {"max_tokens": 100, "logprobs": None}
    (follower,), texts = followers(served), []
    leader = follower.parent()
    with served.client.stream(
        "POST", "/v1/completions", json=body | {"model": "two", "stream": True}
    ) as stream:
        for line in stream.iter_lines():
            if line.startswith("data: {"):
                texts.append(json.loads(line[6:])["choices"][0]["text"])
                if len(texts) == 3:
                    follower.send_signal(fault)
    assert "".join(texts) == complete(served, model="one", **body)["choices"][0]["text"]
    assert not is_alive(follower) and not is_alive(leader)
    assert len(followers(served)) == 1

    # The new group finds both ranks' parts of the old one's blocks in the folder.
    after = complete(served, model="two", **PROMPT | history)
    assert after["usage"]["prompt_tokens_details"]["cached_tokens"] > 128
    assert_alike(after, before)
    assert served.client.delete("/admin/tenants/default/cache").status_code == 200
    assert (
        complete(served, model="two", **PROMPT | history)["usage"]["prompt_tokens_details"]["cached_tokens"]
        == 0
    )


@pytest.mark.slow
def test_a_real_model_on_three_ranks_equals_one():
    answers = []
    for size in (1, 3):
        with Server(SMOL, *EXACT, "-tp", size, "--deterministic") as server:
            answers.append(complete(server, **SHIFTING))
            assert len(followers(server)) == size - 1
    assert answers[0]["slotwise"]["shifts"] > 1
    assert_alike(*answers)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_on_two_and_four_ranks_equals_one(tmp_path, family):
    path = str(write_tiny_model(tmp_path / "model", family, tokenizer=True))
    models = [{"model": path, "alias": [f"on-{size}"], "tensor_parallel_size": size} for size in (1, 2, 4)]
    (tmp_path / "config.json").write_text(json.dumps({"models": models}))
    with Server("--config", tmp_path / "config.json", *EXACT) as server:
        one, *others = (complete(server, model=f"on-{size}", **SHIFTING) for size in (1, 2, 4))
    for other in others:
        assert_alike(other, one)
