"""A draft model changes no token. The model itself is the best draft model, and another seed the worst."""

import contextlib

import pytest

from model_runtime.engine.speculation import draft_model, tally
from model_runtime.errors import StartError
from model_runtime.options import RuntimeOptions
from model_runtime.startup.build import build_core
from tests.engine.rig import Rig
from tests.engine.test_real_kernels import WORDS, prompt_of
from tests.resources import SMOL
from tests.tiny_models import write_tiny_model

REQUESTS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_k": 40, "seed": 5, "n_ctx": 64, "n_keep": 9},
    {"frequency_penalty": 0.3, "dry_multiplier": 0.8, "logit_bias": ((70, 3.0),), "seed": 6},
    {"grammar": WORDS},
    {"mirostat": 2},
    {"n": 2},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=True)


@pytest.fixture
def always_drafting(monkeypatch):
    monkeypatch.setattr(tally, "MARGIN", 0)
    monkeypatch.setattr(draft_model, "STEP_TOKENS", 32)
    monkeypatch.setattr(draft_model, "MOST_CONTEXT", 128)


@contextlib.contextmanager
def rig_of(model, kernels="cpu", **options):
    options = RuntimeOptions(
        model=str(model), kernels=kernels, threads=1, ctx_size=256, kv_tokens=4096, **options
    )
    with contextlib.closing(build_core(options)) as core:
        yield Rig(core)


def answers_of(rig):
    """Alone, and then together with several lengths, so that the batch shrinks and contexts change hands."""
    alone = [rig.generate(prompt_of(50), max_tokens=120, **fields) for fields in REQUESTS]
    together = [rig.submit(prompt_of(9, n), max_tokens=20 * n + 5, **each) for n, each in enumerate(REQUESTS)]
    rig.drain()
    return [choice.scored for answer in alone + together for choice in answer.choices.values()]


def test_no_draft_model_changes_a_token(model, tmp_path, always_drafting):
    with rig_of(model, speculation=False) as rig:
        expected = answers_of(rig)
    other = write_tiny_model(tmp_path, tokenizer=True, seed=1, vocab_size=448)
    for draft in model, other:
        with rig_of(model, draft_model=str(draft)) as rig:
            assert answers_of(rig) == expected
            assert rig.core.speculator.drafted > rig.core.speculator.accepted > 0


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_model_guesses_its_own_draws(model, kernels, temperature, always_drafting, monkeypatch):
    monkeypatch.setattr("model_runtime.engine.speculation.speculator.SURE_CHANCE", 2)
    with rig_of(model, kernels, draft_model=str(model)) as rig:
        rig.generate(prompt_of(50), max_tokens=50, temperature=temperature, repeat_penalty=1.2, seed=3)
        assert rig.core.speculator.drafted == rig.core.speculator.accepted > 20


def test_a_draft_model_that_costs_more_than_it_gains_is_left_idle(model):
    with rig_of(model, draft_model=str(model)) as rig:
        launches, drafter = [], rig.core.speculator.model
        launch = drafter.decoder.launch
        drafter.decoder.launch = lambda *arguments: launches.append(1) or launch(*arguments)
        drafter._clock = lambda: 100.0 * len(launches)
        rig.generate(prompt_of(20), max_tokens=200, temperature=2)
        assert 1 <= len(launches) <= 3


def test_another_vocabulary_is_refused(model):
    with pytest.raises(StartError, match="their vocabularies differ"), rig_of(model, draft_model=SMOL):
        pass
