"""Drafts on the GPU kernels, whose steps overlap."""

import contextlib

import pytest

from model_runtime.engine.speculation import speculator, tally
from model_runtime.options import RuntimeOptions
from model_runtime.startup.build import build_core
from tests.decoders import random_tokens
from tests.engine.rig import Rig
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _always_drafting(monkeypatch):
    monkeypatch.setattr(tally, "MARGIN", 0)
    monkeypatch.setattr(speculator, "SURE_CHANCE", 2)


def core_of(model, **options):
    options |= {"weights": "fp32", "ctx_size": 32, "kv_tokens": 256, "slots": 1, "deterministic": True}
    return contextlib.closing(build_core(RuntimeOptions(model=str(model), kernels="gpu", **options)))


def test_a_model_guesses_its_own_draws(tmp_path, rows_alike):
    model = write_tiny_model(tmp_path, tokenizer=True, num_hidden_layers=1)
    with core_of(model, draft_model=str(model)) as core:
        Rig(core).generate(random_tokens(5, 96), max_tokens=8, temperature=0, ignore_eos=True)
        assert core.speculator.accepted > 0


def test_a_heads_guesses_equal_transformers(tmp_path):
    from tests.draft_heads import (  # the oldest transformers has no heads
        head_logits,
        record_guesses,
        write_model_with_head,
    )

    model, head = write_model_with_head(tmp_path, "qwen3_5_text")
    with core_of(tmp_path) as core:
        guesses = record_guesses(core.speculator.model)
        Rig(core).generate(random_tokens(5, 96), max_tokens=6, temperature=0, ignore_eos=True)
    assert guesses
    for tokens, read, logits in guesses:
        if len(read) < 2:
            assert logits == pytest.approx(head_logits(model, head, tokens, 5, *read), abs=2e-3)
