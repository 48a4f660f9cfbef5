"""Options that change how a replica computes, through `slotwise serve`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.draft_heads import write_model_with_head
from tests.resources import MINILM, ROOT, real_text
from tests.servers import Server
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

FIXTURE = ROOT / "tests/models/quantized/awq"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    plain, hybrid, quantized = (
        write_tiny_model(folder / "plain", tokenizer=True),
        folder / "head",
        folder / "awq",
    )
    write_model_with_head(hybrid, "qwen3_5_text")
    shutil.copytree(FIXTURE, quantized)
    for file in plain.glob("tokenizer*"):
        shutil.copy(file, quantized)
    models = {
        "plain": {"model": plain, "speculation": False},
        "drafted": {"model": plain, "draft_model": plain},
        "small-cache": {"model": plain, "kv_cache_dtype": "int8"},
        "with-head": {"model": hybrid},
        "without-head": {"model": hybrid, "draft_model": "none"},
        "awq": {"model": quantized},
        "embed": {"model": MINILM},
    }
    config = {"models": [own | {"alias": [name]} for name, own in models.items()], "threads": 1}
    (folder / "config.json").write_text(json.dumps(config, default=str))
    with Server("--config", folder / "config.json") as running:
        yield running


def complete(server, model, **fields):
    body = {
        "model": model,
        "prompt": [5, 6, 7],
        "seed": 1,
        "max_tokens": 100,
        "n_ctx": 64,
        "ignore_eos": True,
    }
    answer = server.client.post("/v1/completions", json=body | {"logprobs": 1} | fields).raise_for_status()
    return answer.json()["choices"][0]


def test_drafts_change_no_token(server):
    assert complete(server, "drafted") == complete(server, "plain")
    assert complete(server, "with-head") == complete(server, "without-head")
    assert server.log.count("drafts by its multi-token head") == 1 == server.log.count("drafts by /")


def test_a_small_cache_scores_a_text_nearly_alike(server):
    fields = {"prompt": real_text()[:80], "echo": True, "max_tokens": 0}
    small, plain = (
        complete(server, name, **fields)["logprobs"]["token_logprobs"][1:]
        for name in ("small-cache", "plain")
    )
    assert 0 < np.abs(np.subtract(small, plain)).mean() < 0.05


def test_a_quantized_checkpoint_answers_with_its_published_weights(server):
    assert len(complete(server, "awq")["logprobs"]["tokens"]) == 100
    assert "published weights" in server.log


def test_embeddings_that_arrive_together_equal_those_that_come_alone(server):
    def embed(text):
        answer = server.client.post("/v1/embeddings", json={"model": "embed", "input": text})
        return answer.json()["data"][0]["embedding"] if answer.is_success else answer.status_code

    texts = [*(real_text()[at : at + 90] for at in range(0, 3000, 100)), "word " * 300]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(embed, texts))
    assert together == list(map(embed, texts)) and together[-1] == 400
