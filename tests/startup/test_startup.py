"""Sizes follow the machine, and a start that cannot work says why in one line."""

import os

import pytest
import torch

from model_runtime.errors import StartError
from model_runtime.options import RuntimeOptions
from model_runtime.startup import host
from model_runtime.startup.build import start_engine
from tests.tiny_models import write_tiny_model

MB = 2**20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True))


@pytest.mark.parametrize(
    ("options", "window"),
    [({}, 2048), ({"ctx_size": 10, "kv_tokens": 42}, 10), ({"ctx_size": 6656, "grp_attn_n": 4}, 6656)],
)
def test_the_window(model, options, window):
    engine = start_engine(RuntimeOptions(model=model, kernels="reference", threads=1, **options))
    engine.close()
    assert engine.window == window and f"window of {window:,} tokens" in engine.description


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ctx_size": 2049}, "reach of 2048 .* --grp-attn-n"),
        ({"ctx_size": 6657, "grp_attn_n": 4}, "reach of 6656"),
        ({"ctx_size": 7}, "--ctx-size must be at least 8"),
        ({"ctx_size": 10, "kv_tokens": 41}, "--kv-tokens 41 .* raise it to 42"),
        ({"kv_tokens": 10**13}, "Too little memory: .* lower --kv-tokens"),
        ({"slots": 16, "step_tokens": 8}, "--step-tokens 8"),
        ({"kernels": "gpu"}, "no GPU"),
        ({"adapters": {"a": "./typo"}}, "adapter a=./typo: its folder does not exist"),
    ],
)
def test_refusals(model, options, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(StartError, match=cause) as refusal:
        start_engine(RuntimeOptions(model=model, **{"kernels": "reference", "threads": 1} | options))
    assert "\n" not in str(refusal.value)


def test_weights_that_exceed_the_containers_memory_are_refused(model, monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 1000)
    with pytest.raises(StartError, match="too little memory: the int8 weights"):
        start_engine(RuntimeOptions(model=model, kernels="cpu", threads=1))


@pytest.mark.parametrize(
    ("files", "cores", "spare_mb"),
    [
        ({"pod/box/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 2, None),
        ({"pod/box/cpu.max": "50000 100000", "pod/box/memory.max": "max"}, 1, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, None),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3, None),
        ({"memory.max": 9 * MB, "memory.stat": f"anon {2 * MB}\nfile {5 * MB}"}, 8, 7),
        ({"memory/memory.limit_in_bytes": 9 * MB, "memory/memory.stat": f"total_rss {MB}"}, 8, 8),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, files, cores, spare_mb):
    for name, text in (files | {"membership": "0::/pod/box\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert host.allowed_cores() == cores
    assert host.available_bytes() == spare_mb * MB if spare_mb else host.available_bytes() > 9 * MB
