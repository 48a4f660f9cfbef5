"""The engine on the GPU decoder, launching each forward pass while the one before it runs."""

import queue
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from model_runtime.context import ContextPolicy
from model_runtime.errors import EngineStopped
from model_runtime.options import RuntimeOptions
from model_runtime.request import GenerationRequest
from model_runtime.settings import Settings
from model_runtime.startup.build import start_engine
from slotwise_kernels.gpu.decoder import GpuDecoder
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.decoders import random_tokens
from tests.tiny_models import write_tiny_model

PATIENCE_S = 600


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    path, engines = write_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=True, **sizes), []

    def start_on(kernels):
        options = RuntimeOptions(
            model=str(path), kernels=kernels, weights="fp32", ctx_size=64, kv_tokens=256, slots=4
        )
        engines.append(start_engine(options))
        return engines[-1]

    yield start_on
    for engine in engines:
        engine.close()


def request(seed, prompt_tokens, context, **settings):
    return GenerationRequest(
        request_id=str(seed),
        prompt=tuple(random_tokens(prompt_tokens, seed=seed)),
        settings=Settings(ignore_eos=True, **settings),
        context=context,
        seed=seed,
        max_tokens=5,
        deadline=time.time() + PATIENCE_S,
    )


def generate(engine, requests):
    """Each request's tokens and finish."""
    inboxes = [queue.SimpleQueue() for _ in requests]
    for each, inbox in zip(requests, inboxes, strict=True):
        engine.submit(each, inbox.put)
    results = []
    for inbox in inboxes:
        deltas = [inbox.get(timeout=PATIENCE_S)]
        while deltas[-1].finish is None:
            deltas.append(inbox.get(timeout=PATIENCE_S))
        results.append(([token for delta in deltas for token in delta.tokens], deltas[-1].finish))
    return results


def test_the_engine_gives_the_references_tokens_then_fails_cleanly_on_a_cuda_error(start, monkeypatch):
    requests = [
        request(1, 18, ContextPolicy(64, 4, 8), temperature=0, repeat_penalty=5),
        request(2, 9, ContextPolicy(10, 3, 2, group=2, neighbours=4), temperature=1.5, top_k=20),
    ]
    launch, fed = GpuDecoder.launch, []

    def watched(decoder, chunks, draws):
        fed.extend(token for chunk in chunks for token in chunk.token_ids)
        return launch(decoder, chunks, draws)

    monkeypatch.setattr(GpuDecoder, "launch", watched)
    # The reference would ask psutil, which a bare GPU machine lacks.
    monkeypatch.setattr(ReferenceDecoder, "free_bytes", lambda decoder: 2**30)
    monkeypatch.setattr("model_runtime.startup.host.available_bytes", lambda: 2**30)
    engine = start("gpu")
    actual, expected = generate(engine, requests), generate(start("reference"), requests)
    assert [tokens for tokens, _ in actual] == [tokens for tokens, _ in expected]
    assert [(finish.reason, finish.shifts) for _, finish in actual] == [("max_tokens", 0), ("max_tokens", 2)]
    assert min(fed) < 0, "no step was planned ahead"
    assert engine.status().sampler_faults == 0

    def lost(step):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr("slotwise_kernels.gpu.decoder._RunningStep.result", lost)
    [(_, finish)] = generate(engine, requests[1:])
    assert finish.replica_failed and "illegal memory access" in engine.status().failure
    with pytest.raises(EngineStopped):
        engine.submit(requests[0], print)


def test_two_ranks_overlap_their_steps_and_give_one_ranks_tokens(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    path = write_tiny_model(tmp_path / "model", tokenizer=True, **sizes)
    generator = torch.Generator().manual_seed(0)
    shapes = {"lora_A": (4, 128), "lora_B": (64, 4)}
    name = "base_model.model.model.layers.0.mlp.down_proj.{}.weight"
    factors = {name.format(part): torch.randn(shape, generator=generator) for part, shape in shapes.items()}
    (adapter := tmp_path / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    plain = request(1, 9, ContextPolicy(10, 3, 2), temperature=0)
    requests, found = [plain, replace(plain, request_id="tuned", adapter="tuned")], []
    for ranks in (1, 2):
        options = RuntimeOptions(
            model=str(path), kernels="gpu", weights="fp32", ctx_size=64, kv_tokens=256, slots=4,
            adapters={"tuned": str(adapter)}, tensor_parallel_size=ranks, gpu_fraction=0.45,
            adapter_memory_mb=1,
        )  # fmt: skip
        with closing(start_engine(options)) as engine:
            found.append([tokens for tokens, _ in generate(engine, requests)])
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]
