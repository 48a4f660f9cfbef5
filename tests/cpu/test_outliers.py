"""Outlier neurons stay out of the integer formats, with their biases and their parts of an adapter."""

from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

from model_runtime.models.adapters.lora import read_adapter
from model_runtime.models.loading import describe_checkpoint
from tests.decoders import mean_kl, open_decoder, random_tokens, run_sequence
from tests.dense import transformers_logits
from tests.models.gguf_files import write_gguf
from tests.tiny_models import write_tiny_adapter, write_tiny_model

TOKENS = random_tokens(30)
LEAST_GAIN = "slotwise_kernels.cpu.outliers._OUTLIER_GAIN"


def int8_divergence(path, expected, adapter=None, weights="int8"):
    with closing(open_decoder(path, "cpu", weights)) as decoder:
        if adapter:
            decoder.add_adapter("tuned", read_adapter(str(adapter), describe_checkpoint(path)))
        return mean_kl(expected, run_sequence(decoder, TOKENS, adapter=adapter and "tuned"))


@pytest.mark.parametrize("weights", ["int8", "published"])
def test_two_massive_neurons_still_cancel(tmp_path, monkeypatch, weights):
    file = write_tiny_model(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    gate, up, down = (tensors[f"model.layers.0.mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
    up[5] *= 1000
    gate[99], up[99], down[:, 99] = gate[5], up[5], -down[:, 5]
    save_file(tensors, file, {"format": "pt"})
    path, expected = tmp_path, transformers_logits(tmp_path, TOKENS)
    if weights == "published":
        path = write_gguf(tmp_path / "m.gguf", tmp_path, "Q8_0")
        expected = run_sequence(open_decoder(path), TOKENS)

    assert int8_divergence(path, expected, weights=weights) < 0.005
    monkeypatch.setattr(LEAST_GAIN, float("inf"))
    assert int8_divergence(path, expected, weights=weights) > 0.05


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_an_adapter_reaches_both_parts_of_a_split_mlp(tmp_path, monkeypatch, family):
    monkeypatch.setattr(LEAST_GAIN, 0)  # which splits every MLP
    path = write_tiny_model(tmp_path / "base", family)
    adapted = write_tiny_adapter(tmp_path / "adapter", path, target_modules=r".*\.mlp\.(\w+_proj|fc\d)")
    plain, tuned = transformers_logits(path, TOKENS), transformers_logits(adapted, TOKENS)

    assert mean_kl(tuned, plain) > 0.1
    assert int8_divergence(path, plain) < 0.005
    assert int8_divergence(path, tuned, tmp_path / "adapter") < 0.005
