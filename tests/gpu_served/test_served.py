"""`slotwise serve --kernels gpu` through a real Ray, with Triton's interpreter standing in for the GPU."""

import subprocess

import pytest

from tests.servers import SLOTWISE, Server, free_port, require_loopback_only
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

REQUESTS = [
    {"prompt": "Special method names", "temperature": 0},
    {
        "prompt": "A class can",
        "seed": 3,
        "top_p": 0.9,
        "n_ctx": 12,
        "n_keep": 4,
        "grp_attn_n": 2,
        "grp_attn_w": 4,
    },
]


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "model", tokenizer=True)


def served_tokens(model, kernels):
    arguments = (model, "--kernels", kernels, "--weights", "fp32", "--ctx-size", 64, "--slots", 2)
    with Server(*arguments, env={"TRITON_INTERPRET": "1"}) as server:
        assert f"{kernels} kernels" in server.log
        common = {"n_predict": 12, "ignore_eos": True, "return_tokens": True}
        answers = [server.client.post("/completion", json=request | common) for request in REQUESTS]
        return [answer.raise_for_status().json()["tokens"] for answer in answers]


def test_the_interpreted_server_gives_the_references_tokens(model):
    tokens = served_tokens(model, "gpu")
    assert [len(each) for each in tokens] == [12, 12]
    assert tokens == served_tokens(model, "reference")


def test_without_a_gpu_the_start_stops_and_says_what_is_needed(model, monkeypatch):
    require_loopback_only()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*SLOTWISE, "serve", str(model), "--kernels", "gpu", "--port", str(free_port())]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode != 0 and "NVIDIA GPU" in run.stderr and "Traceback" not in run.stderr
