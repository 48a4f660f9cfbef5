"""Published checkpoints against transformers. `pytest -s` shows the figures."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from model_runtime.models.checkpoint import resolve
from model_runtime.models.tokenizer import load_tokenizer
from tests.decoders import logprob_error, mean_kl, open_decoder, run_sequence
from tests.dense import load_transformers, transformers_logits
from tests.resources import SMOL, real_text, shared


def sample_of(model):
    path = resolve(model)
    tokens = load_tokenizer(path).pretrained.encode(real_text()[:1000])[:64]
    return path, tokens, transformers_logits(path, tokens)


def run(decoder, tokens):
    return run_sequence(decoder, tokens, chunk_sizes=(47, 1, 16))


@pytest.fixture(scope="module")
def smol():
    return sample_of(SMOL)


def test_smollm_in_fp32(smol, decoder_for):
    path, tokens, expected = smol
    error = np.abs(run(decoder_for(path), tokens) - expected).max()
    print(f"largest difference of a logit: {error:.1e}")
    assert error < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_larger_smollms_as_they_are_served(size):
    path, tokens, expected = sample_of(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    with closing(open_decoder(path, "cpu", "int8")) as decoder:
        logits = run(decoder, tokens)
    # The first token has massive activations, which make its prediction the most sensitive to rounding.
    whole, first = mean_kl(expected, logits), mean_kl(expected[:1], logits[:1])
    print(f"mean KL: {whole:.4f}; after a lone first token: {first:.4f}")
    assert whole <= 0.005
    assert first <= 0.02


def test_smollm_in_int8(smol, decoder_for):
    path, tokens, expected = smol
    logits = run(decoder_for(path, weights="int8"), tokens)
    whole, first = mean_kl(expected, logits), mean_kl(expected[:1], logits[:1])
    print(f"mean KL: {whole:.4f}; after a lone first token: {first:.4f}")
    assert whole <= 0.005
    assert first <= 0.02


def test_pythia_in_fp32(decoder_for):
    """Its activations are so large that float32 itself is the limit, so float64 is the judge of both."""
    path, tokens, theirs = sample_of("EleutherAI/pythia-70m")
    exact = transformers_logits(load_transformers(path).double(), tokens)
    ours = run(decoder_for(path), tokens)
    errors = logprob_error(ours, exact), logprob_error(theirs, exact)
    print("log probabilities differ from float64 by {:.1e}; transformers' by {:.1e}".format(*errors))
    assert errors[0] < max(1e-3, 3 * errors[1])
    assert mean_kl(theirs, ours) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "weights", "limit"), [("f16", "fp32", 1e-6), ("q8_0", "published", 0.006)]
)
def test_smollm_as_gguf(tmp_path, smol, decoder_for, stored, weights, limit):
    (folder, tokens, expected), path = smol, tmp_path / "smol.gguf"
    subprocess.run([sys.executable, shared("tools/to_gguf.py"), SMOL, path, stored], check=True)
    chat = [{"role": "user", "content": real_text() + " 12345 naïve  🦙\n\n 7"}]
    ours, original = (load_tokenizer(each).pretrained.apply_chat_template(chat) for each in (path, folder))
    assert ours["input_ids"] == original["input_ids"]
    divergence = mean_kl(expected, run(decoder_for(path, weights=weights), tokens))
    print(f"mean KL: {divergence:.1e}")
    assert divergence < limit
