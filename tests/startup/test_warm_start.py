"""A CPU replica whose model is in the cache does without PyTorch."""

import json
import subprocess
import sys

import pytest

from model_runtime.models import loading
from model_runtime.models.remembered import remembered
from tests.tiny_models import edit_json, write_tiny_model

_START = """
import json, sys
import serve_app.cluster.model_replica, serve_app.dialects.app
from model_runtime.options import RuntimeOptions
from model_runtime.startup.build import build_core
from tests.engine.rig import Rig

core = build_core(RuntimeOptions(model=sys.argv[1], threads=1, ctx_size=64, kv_tokens=256))
tokens = Rig(core).generate([5, 6, 7], max_tokens=8, seed=1).tokens
print(json.dumps([list(tokens), core.guard.faults, bool({"torch", "transformers"} & set(sys.modules))]))
core.close()
"""


def test_a_second_start_gives_the_same_answer_without_pytorch(tmp_path):
    model = write_tiny_model(tmp_path, tokenizer=True, hidden_size=512, intermediate_size=6144)
    first, second = (
        json.loads(
            subprocess.run([sys.executable, "-c", _START, model], capture_output=True, check=True).stdout
        )
        for _ in range(2)
    )
    assert first[1:] == [0, True]
    assert second == [first[0], 0, False]


def test_an_edited_config_or_another_window_is_described_anew(tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("model_runtime.models.remembered._SMALLEST_BYTES", 0)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = write_tiny_model(tmp_path / "model", rope_parameters=rope)
    plain = loading.open_checkpoint(model).spec
    assert loading.open_checkpoint(model).spec == plain != loading.open_checkpoint(model, 4096).spec
    edit_json(model / "config.json", rms_norm_eps=0.5)
    assert loading.open_checkpoint(model).spec.norm_eps == 0.5


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"old", b"odd")]
)
def test_a_damaged_fact_is_worked_out_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("SLOTWISE_CACHE_DIR", str(tmp_path))
    assert [remembered("key", lambda value=value: value) for value in ("old", "new")] == ["old", "old"]
    (file,) = tmp_path.rglob("*.fact")
    file.write_bytes(damage(file.read_bytes()))
    assert remembered("key", lambda: "new") == "new"
