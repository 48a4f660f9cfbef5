"""The memory that `slotwise check MODEL` foretells, against what the backends take."""

import pytest

from model_runtime.models.checkpoint import resolve
from model_runtime.models.loading import describe_checkpoint
from model_runtime.startup.footprint import cache_bytes, count_weights
from serve_app.cli import main
from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.cpu.sections import packed_bytes
from tests.decoders import open_decoder
from tests.dense import load_transformers
from tests.resources import SMOL
from tests.tiny_models import edit_json, write_tiny_model


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_moe_text", "deepseek_v3"])
def test_the_cache_is_that_of_the_reference_backend(tmp_path, family):
    folder = write_tiny_model(tmp_path, family)
    spec, decoder = describe_checkpoint(folder), open_decoder(folder)
    cache, to_block = cache_bytes(spec), 2 * BLOCK_TOKENS  # the reference keeps float32
    assert (cache.per_token + cache.per_sliding_token) * to_block == decoder.block_bytes
    assert cache.per_sliding_token * to_block == decoder.sliding_block_bytes
    assert cache.per_request == decoder.state_bytes
    assert count_weights(spec) == pytest.approx(load_transformers(folder).num_parameters(), rel=0.001)


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_the_weights_are_those_of_the_cpu_backend(weights):
    path = resolve(SMOL)
    decoder = open_decoder(path, "cpu", weights=weights)
    assert packed_bytes(describe_checkpoint(path), weights) == pytest.approx(decoder.weight_bytes, rel=0.02)


def test_the_command_needs_only_the_config_and_the_tokenizer(tmp_path, capsys):
    (write_tiny_model(tmp_path, "gemma2", tokenizer=True) / "model.safetensors").unlink()
    edit_json(tmp_path / "config.json", num_key_value_heads=4, head_dim=128, sliding_window=512)

    assert main(["check", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "a supported gemma2 model" in printed
    assert "5.0 MB for a request of 2,048 tokens" in printed  # 2 KB a layer, for 2,048 and for 512 tokens
    assert "which the system prompt explains" in printed

    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "awq", "bits": 4})
    assert main(["check", str(tmp_path)]) == 0
    assert "published as awq with 4 bits in groups of 128" in capsys.readouterr().out

    edit_json(tmp_path / "config.json", hidden_activation="relu2")
    assert main(["check", str(tmp_path)]) == 1
    assert "'relu2' is not supported" in capsys.readouterr().err
