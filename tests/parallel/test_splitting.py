"""A model split over ranks gives the logits of transformers' whole one."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from model_runtime.context import ContextPolicy
from model_runtime.errors import StartError
from model_runtime.models.adapters.lora import read_adapter
from model_runtime.models.loading import open_checkpoint
from model_runtime.models.safetensors_source import SafetensorsSource
from model_runtime.options import RuntimeOptions
from model_runtime.parallel.weights import RankWeights
from model_runtime.startup.build import build_core
from slotwise_kernels.layers.quantized import Quantized, as_floats
from slotwise_kernels.layers.splitting import cuts, split
from tests.decoders import logprob_error, open_decoder, random_tokens, run_sequence
from tests.dense import load_transformers, transformers_logits
from tests.models.test_quantized import FOLDERS, WRITTEN
from tests.parallel.threads import ThreadGroup
from tests.tiny_models import FAMILIES, GEMMA4_MIXTURE, write_tiny_adapter, write_tiny_model

MODELS = {family: (family, {}) for family in FAMILIES} | {
    "gemma4-mixture": ("gemma4_text", GEMMA4_MIXTURE),
    "odd-vocabulary": ("phi", {"vocab_size": 389}),
}
SHIFTING = ContextPolicy(24, 5, 6, group=2, neighbours=8)


@pytest.mark.parametrize("name", MODELS)
def test_two_and_four_ranks_equal_transformers_and_one_rank_across_shifts(tmp_path, name):
    family, config = MODELS[name]
    path, tokens = write_tiny_model(tmp_path, family, **config), random_tokens(36)
    tokens[3] = open_checkpoint(path).spec.vocab_size - 1
    expected = transformers_logits(load_transformers(path), tokens)
    shifted = run_sequence(open_decoder(path), tokens, SHIFTING, (35, 1))
    for size in (2, 4):
        group = ThreadGroup(path, size)
        assert logprob_error(run_sequence(group, tokens, None, (35, 1)), expected) < 1e-3
        assert logprob_error(run_sequence(group, tokens, SHIFTING, (35, 1)), shifted) < 1e-3
    assert logprob_error(shifted, expected) > 0.01


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_5_text", "deepseek_v2"])
def test_an_adapter_is_split_with_the_model(tmp_path, family):
    modules = ["q_proj", "kv_b_proj", "o_proj"] if family == "deepseek_v2" else "all-linear"
    path, tokens = write_tiny_model(tmp_path / "model", family), random_tokens(20)
    adapted = write_tiny_adapter(tmp_path / "adapter", path, target_modules=modules)
    group = ThreadGroup(path, 4)
    group.add_adapter("a", read_adapter(str(tmp_path / "adapter"), open_checkpoint(path).spec))
    expected = transformers_logits(adapted, tokens)
    assert logprob_error(run_sequence(group, tokens, adapter="a"), expected) < 1e-3
    assert logprob_error(run_sequence(group, tokens), expected) > 0.01


@pytest.mark.parametrize("name", [*FOLDERS, "Q4_K_M.gguf"])
def test_a_quantized_matrix_keeps_its_values_on_each_rank(name):
    checkpoint = open_checkpoint(WRITTEN / name)
    whole, part = checkpoint.spec, split(checkpoint.spec, 2)
    for rank in range(2):
        weights = RankWeights(checkpoint.weights, whole, part, rank)
        for tensor, (axis, (span,)) in cuts(whole, part, rank).items():
            stored, own = checkpoint.weights.stored(tensor), weights.stored(tensor)
            expected = as_floats(stored)[:, span] if axis else as_floats(stored)[span]
            assert isinstance(own, Quantized) == isinstance(stored, Quantized)
            if axis and getattr(stored, "order", None) is not None:  # widened to 8 bits
                assert (own.values() - expected).abs().max() < expected.abs().max() / 120
            else:
                assert torch.equal(as_floats(own), expected)
                assert getattr(own, "bits", None) == getattr(stored, "bits", None)


@pytest.mark.parametrize("name", ["awq", "fp8-channel", "gptq-4", "w4a16"])
def test_a_rank_reads_no_whole_matrix_that_it_has_a_part_of(name, monkeypatch):
    checkpoint, read, whole_reads = open_checkpoint(WRITTEN / name), SafetensorsSource.read, []
    whole, part = checkpoint.spec, split(checkpoint.spec, 2)
    monkeypatch.setattr(
        SafetensorsSource, "read", lambda *call: whole_reads.append(read(*call)) or read(*call)
    )
    weights = RankWeights(checkpoint.weights, whole, part, 1)
    for tensor in ("embed", "layers.0.q", "layers.0.up", "layers.0.down"):
        assert weights.stored(tensor).shape == part.shapes()[tensor]
    assert all(min(tensor.shape, default=1) == 1 or tensor.ndim == 1 for tensor in whole_reads)


def test_a_slice_of_a_stack_does_not_read_the_rest(tmp_path):
    psutil = pytest.importorskip("psutil")
    stack = torch.arange(64 * 2**16, dtype=torch.float32).view(64, 256, 256)
    save_file({"stack": stack}, tmp_path / "model.safetensors")
    source, before = SafetensorsSource([tmp_path / "model.safetensors"]), psutil.Process().io_counters()
    np.testing.assert_array_equal(source.read("stack", slice(5, 6)), stack[5:6])
    assert psutil.Process().io_counters().read_chars - before.read_chars < stack.nbytes / 8


@pytest.mark.parametrize(
    ("kernels", "size", "message"),
    [
        ("reference", 3, "3 does not divide the model's 4 attention heads; these sizes would work: 1, 2, 4$"),
        ("cpu", 2, "2 needs 2 GPUs. On a CPU only 1 works"),
    ],
)
def test_a_size_that_cannot_work_stops_the_start(tmp_path, kernels, size, message):
    path = write_tiny_model(tmp_path, tokenizer=True)
    with pytest.raises(StartError, match=message):
        build_core(RuntimeOptions(model=str(path), kernels=kernels, tensor_parallel_size=size))


def test_too_few_gpus_stop_the_start(tmp_path, monkeypatch):
    path = write_tiny_model(tmp_path, tokenizer=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(
        StartError, match=r"needs 4 GPUs, and this replica has 3; these sizes would work: 1, 2$"
    ):
        build_core(RuntimeOptions(model=str(path), tensor_parallel_size=4))
