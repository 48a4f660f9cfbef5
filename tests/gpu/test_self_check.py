"""The check that a replica runs at its start: it passes sound kernels, and names a faulty one."""

from dataclasses import replace

import pytest
import torch

from slotwise_kernels.backend import BackendError, DecoderOptions
from slotwise_kernels.gpu import decoder as gpu
from slotwise_kernels.gpu import device as devices
from slotwise_kernels.gpu.checked_ops import relative_error
from slotwise_kernels.gpu.layout import StepLayout
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.self_check import Rehearsal
from slotwise_kernels.layers.model import TorchModel
from slotwise_kernels.layers.spec import (
    Attention,
    DeltaNet,
    Experts,
    KeysValues,
    Latent,
    LatentHeads,
    LayerSpec,
    Mlp,
)
from tests.gpu.helpers import RandomWeights, small_spec


@pytest.fixture
def start(monkeypatch):
    """Starts a decoder as on a GPU. For the interpreter's sake it rehearses one short step."""
    steps = Rehearsal.steps
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    monkeypatch.setattr(gpu, "variants", list)
    monkeypatch.setattr(Rehearsal, "steps", lambda rehearsal: list(steps(rehearsal, context=20))[-1:])

    def start_with(weights="bf16", experts=None, edit=lambda weights: None, spec=None):
        spec = spec or small_spec(2, 1, experts=experts)
        edit(tensors := RandomWeights(spec))
        decoder = gpu.GpuDecoder(spec, tensors, DecoderOptions(weights, 2, 2))
        decoder.allocate(1, num_states=1)

    return start_with


def spoil_a_row(monkeypatch, op):
    sound = getattr(GpuOps(), op)

    def faulty(*arguments):
        result = sound(*arguments)
        result[1] = result[1].roll(1, -1)
        return result

    monkeypatch.setattr(GpuOps, op, staticmethod(faulty))


@pytest.mark.parametrize(("weights", "experts"), [("bf16", None), ("int8", Experts(3, 2, 32, True))])
def test_sound_kernels_pass(start, weights, experts):
    start(weights, experts)


def test_a_model_with_huge_attention_scores_passes(start):
    """As Qwen2.5's first layer has, through its key bias."""
    biases = {"layers.0.q.bias": 50 * torch.randn(64), "layers.0.k.bias": 200 * torch.randn(32)}
    start(edit=lambda weights: weights.update(biases))


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("embed", "embedding"),
        ("normalize", "norm"),
        ("linear", "matrix product"),
        ("rotate_and_store", "rotary"),
        ("attend", "attention"),
        ("activate", "activation"),
        ("mix", "experts"),
        ("logits", "head"),
    ],
)
def test_a_kernel_that_spoils_one_row_stops_the_start_by_name(start, monkeypatch, op, name):
    spoil_a_row(monkeypatch, op)
    with pytest.raises(BackendError, match=f"the {name} kernel differs from its reference"):
        start(experts=Experts(3, 2, 32, True) if op == "mix" else None)


def one_layer(mixer, cache, *before):
    return replace(small_spec(2, 1), layers=(*before, LayerSpec(mixer, cache, Mlp(32))))


NET = DeltaNet(1, 2, 16, 16, 4)
HYBRID = one_layer(Attention(2, 0.2, gated=True), KeysValues(1, 32), LayerSpec(NET, NET.state, Mlp(32)))
LATENT = one_layer(Attention(2, 0.2, latent=LatentHeads(16, 16)), Latent(32, 32))


@pytest.mark.parametrize("spec", [HYBRID, LATENT], ids=["hybrid", "latent"])
def test_sound_kernels_of_other_mixers_pass(start, spec):
    start("int8", spec=spec)


@pytest.mark.parametrize(
    ("spec", "op", "name"),
    [
        (HYBRID, "recur", "recurrence"),
        (HYBRID, "gate", "gate"),
        (LATENT, "linear_by_head", "product by head"),
    ],
    ids=["recur", "gate", "by head"],
)
def test_a_faulty_kernel_of_another_mixer_stops_the_start(start, monkeypatch, spec, op, name):
    spoil_a_row(monkeypatch, op)
    with pytest.raises(BackendError, match=f"the {name} kernel differs from its reference"):
        start(spec=spec)


def test_a_recurrence_that_stores_no_state_stops_the_start(start, monkeypatch):
    sound = GpuOps().recur

    def forgetful(qkv, beta, decay, states, *others):
        return sound(qkv, beta, decay, states.clone(), *others)

    monkeypatch.setattr(GpuOps, "recur", staticmethod(forgetful))
    with pytest.raises(BackendError, match="the recurrence kernel"):
        start(spec=HYBRID)


def test_adapters_that_do_nothing_stop_the_start(start, monkeypatch):
    monkeypatch.setattr(GpuOps, "add_adapters", lambda *arguments: None)
    with pytest.raises(BackendError, match="the LoRA kernel"):
        start()


def test_a_wrong_slot_stops_the_start(start, monkeypatch):
    expand = StepLayout.expand

    def faulty(*arguments):
        step = expand(*arguments)
        step.slots[0] -= 1
        return step

    monkeypatch.setattr(StepLayout, "expand", faulty)
    with pytest.raises(BackendError, match="the layout kernel"):
        start()


def test_a_graph_that_replays_a_stale_result_stops_the_start(start, monkeypatch):
    def stale(device, forward):
        result = forward()
        return lambda: result

    for kind in (devices.HostDevice, devices.CudaDevice):
        monkeypatch.setattr(kind, "capture", stale)
    with pytest.raises(BackendError, match=r"a CUDA graph differ.*--no-cuda-graphs"):
        start()


@pytest.mark.parametrize("most", [1, 2, 16, 17, 20, 21, 2048])
def test_the_steps_hold_an_adapter_and_a_prompt_wherever_a_request_could(device, most):
    spec, ops = small_spec(), GpuOps()
    model = TorchModel(spec, RandomWeights(spec), ops, "bf16", device)
    steps = list(Rehearsal(model, ops, DecoderOptions("bf16", most), devices.find_device(1.0)).steps())
    for step in steps[-2:]:  # without Self-Extend, and with it
        assert sum(len(chunk.token_ids) for chunk in step) == most and any(chunk.adapter for chunk in step)
        assert any(len(chunk.token_ids) > 16 for chunk in step) == (most > 16)


def test_nan_never_passes():
    assert relative_error(torch.tensor([[1.0], [torch.nan]]), torch.ones(2, 1)) == torch.inf
