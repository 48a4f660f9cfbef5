"""The sampler within a real engine, and `slotwise replay`."""

import queue
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from model_runtime.options import RuntimeOptions
from model_runtime.sampling.self_check.dumps import Fault, save_fault
from model_runtime.startup.build import start_engine
from slotwise_kernels.cpu.sampler.fused import CpuSampler
from slotwise_kernels.sampling import Drawn
from tests.sampling.support import first_draw, request
from tests.tiny_models import write_tiny_model


def generate(model, **options):
    """The tokens of one request, and the engine's count of faults."""
    engine = start_engine(
        RuntimeOptions(model=str(model), kernels="cpu", threads=1, kv_tokens=4096, **options)
    )
    try:
        deltas, tokens = queue.Queue(), []
        asked = request(range(5, 25), n_ctx=256, top_p=0.9, repeat_penalty=1.1, ignore_eos=True)
        engine.submit(replace(asked, max_tokens=30, deadline=1e12), deltas.put)
        while True:
            delta = deltas.get(timeout=300)
            tokens += delta.tokens
            if delta.finish:
                return tokens, engine.status().sampler_faults
    finally:
        engine.close()


def test_a_replica_with_a_broken_sampler_gives_the_right_answer(tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path / "model", tokenizer=True)
    expected, faults = generate(model)
    assert (len(expected), faults) == (30, 0)

    collect = CpuSampler.collect
    monkeypatch.setattr(CpuSampler, "collect", lambda self: [replace(d, token=7) for d in collect(self)])
    tokens, faults = generate(model, dump_dir=str(tmp_path / "dumps"))
    assert tokens == expected
    assert faults == len(list((tmp_path / "dumps").iterdir())) > 0


def test_replay_shows_what_each_stage_keeps_in_every_backend(tmp_path):
    logits = np.log(np.array([0.05, 0.4, 0.3, 0.15, 0.06, 0.04], np.float32))
    draw = first_draw(6, ignore_eos=True, top_k=3, top_p=0.6)
    path = save_fault(Fault(logits, draw, Drawn(5), "it drew a token that the chain cuts"), tmp_path)
    command = [Path(sys.executable).with_name("slotwise"), "replay", path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [re.split(r"\s{2,}", line.strip()) for line in report.splitlines()]
    assert ["masks and biases", *["5 (1:0.421 2:0.316 3:0.158)"] * 3] in rows
    assert ["top_k 3", *["3 (1:0.471 2:0.353 3:0.176)"] * 3] in rows
    assert ["top_p 0.6", *["2 (1:0.571 2:0.429)"] * 3] in rows
    assert rows[-4] == ["in service", "token 5", "it drew a token that the chain cuts"]
    assert [(row[0].split()[0], row[2]) for row in rows[-3:]] == [
        (name, "right") for name in ("reference", "cpu", "gpu")
    ]
