"""The command that checks and measures a GPU, at tiny sizes."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import gpu
from benchmarks.gpu_check import ROOT, accuracy, open_loop
from benchmarks.gpu_check.checks import STAGES, Row, error_row
from benchmarks.gpu_check.client import PENALTIES
from benchmarks.gpu_check.costs import Costs
from benchmarks.gpu_check.models import (
    LLAMA,
    MIXTURE,
    SHAPES,
    SHORTENED,
    random_checkpoint,
    transformers_model,
)
from benchmarks.gpu_check.report import Report
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.decoders import NUM_BLOCKS, NUM_STATES, logprob_error, random_tokens, run_sequence
from tests.dense import transformers_logits
from tests.gpu.conftest import ABSENT
from tests.gpu.helpers import narrow_settings

# Stands in for a stage. It is installed at start-up, so that each worker process finds it.
FAULTY_STAGE = """
import os, sys, time, types

def checks(options):
    from benchmarks.gpu_check.checks import Check, Row

    def raises():
        yield Row("before", "passed")
        raise ValueError("no such tile")

    def dies():
        yield Row("before", "passed")
        os._exit(9)

    return [
        Check("raises", raises),
        Check("dies", dies),
        Check("slow", lambda: [Row("speed", "missed", 1.0)]),
        Check("hangs", lambda: time.sleep(600)),
    ]

stage = sys.modules["benchmarks.gpu_check.engine"] = types.ModuleType("engine")
stage.checks = checks
"""


def run_command(tmp_path, start_up, *arguments):
    """Its result and its report's rows. `start_up` runs first in each of its processes."""
    (tmp_path / "sitecustomize.py").write_text(start_up)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", tmp_path, "--tiny", *arguments],
        cwd=ROOT,
        env=environment | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    return result, json.loads((tmp_path / "report.json").read_text())


def outcomes(rows):
    return [(row["check"], row["name"], row["status"]) for row in rows]


@pytest.mark.slow
def test_every_stage_passes_on_a_bare_gpu_machine(tmp_path):
    hidden = [name for name in ABSENT if name != "llguidance"]  # it is optional, and used where it exists
    result, rows = run_command(tmp_path, f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {row["stage"] for row in rows} == set(STAGES)
    table = (tmp_path / "report.md").read_text()
    assert all(row["name"] in table and row["name"] in result.stdout for row in rows)
    assert f"triton {rows[0]['machine']['triton']}" in table


def test_a_stage_carries_on_after_an_error_and_after_a_crash(tmp_path):
    result, rows = run_command(tmp_path, FAULTY_STAGE, "--stages", "engine", "--only", "raises|dies|slow")
    assert result.returncode == 1
    assert outcomes(rows) == [
        ("raises", "before", "passed"),
        ("raises", "error", "failed"),
        ("dies", "before", "passed"),
        ("dies", "crash", "failed"),
        ("slow", "speed", "missed"),
    ]
    assert "no such tile" in rows[1]["note"]


def test_a_run_replaces_only_its_own_rows_and_a_missed_target_is_no_failure(tmp_path):
    for stage, check in ("speed", "slow"), ("engine", "slow"), ("engine", "raises"):
        Report(tmp_path, stage).add(check, Row(f"earlier {stage}", "failed"), {})
    result, rows = run_command(tmp_path, FAULTY_STAGE, "--stages", "engine", "--only", "slow")
    assert result.returncode == 0
    assert [row["name"] for row in rows] == ["earlier speed", "earlier engine", "speed"]


def test_a_stage_is_ended_at_its_time_limit(tmp_path):
    result, rows = run_command(
        tmp_path, FAULTY_STAGE, "--stages", "engine", "--only", "hangs", "--time-limit", "1"
    )
    assert result.returncode == 1
    assert [(row["name"], row["status"]) for row in rows] == [("time limit", "failed")]


def test_an_error_that_is_not_a_number_fails_and_leaves_valid_json(tmp_path):
    Report(tmp_path, "engine").add("check", error_row("logits", math.nan, 1.0), {})
    rows = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert outcomes(rows) == [("check", "logits", "failed")]


@pytest.mark.parametrize("grammars", [True, False])
def test_the_open_loop_workloads_differ_only_in_a_quarter_of_their_settings(grammars, monkeypatch):
    monkeypatch.setattr(open_loop, "has_grammars", lambda: grammars)
    plain, featured = (open_loop.arrivals(open_loop.Workload(), 1000, featured) for featured in (False, True))
    assert plain == [replace(arrival, settings={}) for arrival in featured]
    assert all(100 <= len(arrival.prompt) <= 4000 for arrival in plain)
    assert len({tuple(arrival.prompt[:48]) for arrival in plain}) == 4
    settings = [arrival.settings for arrival in featured if arrival.settings]
    assert len(settings) == len(plain) / 4
    assert settings.count(PENALTIES) == len(settings) / (2 if grammars else 1)


@pytest.mark.parametrize(("model", "published"), [(LLAMA, 8.03e9), (MIXTURE, 3.35e9)])
def test_a_token_costs_two_operations_for_each_active_weight_outside_the_embedding(model, published):
    spec = random_checkpoint(model).spec
    weights = published - spec.vocab_size * spec.hidden_size
    assert Costs(spec).flops(0, 1, outputs=1) == pytest.approx(2 * weights, rel=0.005)


def test_the_benchmark_runs_the_speed_stage_for_its_models(monkeypatch):
    monkeypatch.setattr(gpu.cli, "main", lambda arguments: arguments)
    assert gpu.main(["--models", "qwen3-0.6b"])[1:] == [
        "--stages",
        "speed",
        "--only",
        r"^(limits|sampler|qwen3\-0\.6b)",
    ]


@pytest.mark.parametrize("name", SHORTENED)
def test_a_random_checkpoint_is_the_model_that_transformers_is_given(monkeypatch, name):
    monkeypatch.setitem(SHAPES, name, narrow_settings(name))
    checkpoint, tokens = random_checkpoint(name), random_tokens(8, 96)
    decoder = ReferenceDecoder(checkpoint.spec, checkpoint.weights, DecoderOptions("fp32"))
    decoder.allocate(NUM_BLOCKS, num_states=NUM_STATES)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers_model(name, None, torch.bfloat16, **eager)
    with accuracy._in_float32(model):
        expected = transformers_logits(model, tokens)
    # transformers keeps Gemma's embedding scale in bfloat16.
    assert logprob_error(run_sequence(decoder, tokens), expected) < (0.05 if "gemma" in name else 1e-3)
