"""Products with published weights, and the FP8 cache, against the values that they stand for."""

from contextlib import closing

import numpy as np
import pytest
import torch
import triton.language as tl

from benchmarks.gpu_check.quantized import FORMATS, QuantizedWeights, random_quantized, taking_turns
from model_runtime.context import ContextPolicy
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.gpu import matmul, quantized, quantized_step
from slotwise_kernels.gpu.checked_ops import relative_error
from slotwise_kernels.gpu.decoder import GpuDecoder
from slotwise_kernels.gpu.device import find_device
from slotwise_kernels.gpu.language import from_fp8, kernel, to_fp8
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.self_check import Rehearsal, refuse_mismatch
from slotwise_kernels.gpu.tiles import ProductTile, Tiles
from slotwise_kernels.layers.model import TorchModel
from slotwise_kernels.layers.ops import FP8, Matrix
from slotwise_kernels.layers.quantized import round_to_8_bits
from slotwise_kernels.layers.spec import Experts
from slotwise_kernels.reference import ops as reference
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.decoders import Feed, random_tokens, run_sequence, run_together
from tests.gpu.helpers import RandomWeights, small_spec

ops = GpuOps()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_multiplies_by_its_own_values(device, name):
    stored, bias = random_quantized(name, 40, 288, 288**-0.5), torch.randn(40).bfloat16()
    matrix, x = ops.pack(stored, bias, "published", device), torch.randn(3, 288).bfloat16()
    assert matrix.weight.nbytes == 40 * 384 * stored.bits // 8
    assert matrix.input_type == {"W8A8": torch.int8, "FP8": FP8 if quantized.has_fp8() else None}.get(name)
    assert relative_error(matmul.widen(matrix).weight.cpu(), stored.values()) < 2e-3  # two levels in float16
    expected = reference.linear(
        x.float(), Matrix(stored.values(), bias.float(), input_type=matrix.input_type)
    )
    assert relative_error(ops.logits(x.to(device), matrix).cpu(), expected) < 4e-3
    rows = ops.embed(torch.tensor([39, 0], device=device), matrix)
    assert relative_error(rows.cpu(), stored.values()[[39, 0]]) < 4e-3


def test_without_fp8_tensor_cores_only_the_weights_are_fp8(device, monkeypatch):
    monkeypatch.setattr(quantized, "has_fp8", lambda: False)
    stored, x = random_quantized("FP8", 40, 256), torch.randn(3, 256).bfloat16()
    matrix = ops.pack(stored, None, "published", device)
    assert matrix.weight.dtype == torch.uint8
    assert relative_error(ops.logits(x.to(device), matrix).cpu(), x.float() @ stored.values().T) < 1e-5


@pytest.mark.parametrize("name", ["Q4_K", "FP8"])
def test_a_product_that_splits_its_inputs_is_the_same(device, name):
    matrix = ops.pack(random_quantized(name, 32, 1024), None, "published", device)
    x = torch.randn(2, 1024, device=device).bfloat16()
    splitting = GpuOps(Tiles(tuned={"product int8 few": ProductTile(16, 32, 128, 4, 3, programs=64)}))
    assert relative_error(splitting.logits(x, matrix), ops.logits(x, matrix)) < 1e-5


@pytest.mark.parametrize(("weights", "error"), [("fp8", 0.04), ("int4", 0.1)])
def test_floats_are_quantized_at_load(device, weights, error):
    weight = torch.randn(48, 200)
    matrix = ops.pack(weight, None, weights, device)
    assert error / 4 < relative_error(matmul.widen(matrix).weight.cpu(), weight) < error


@kernel()
def _convert(codes, values, x, COUNT: tl.constexpr):
    lanes = tl.arange(0, COUNT)
    rounded = to_fp8(tl.load(x + lanes))
    tl.store(codes + lanes, rounded)
    tl.store(values + lanes, from_fp8(rounded))


def test_fp8_is_rounded_and_read_as_pytorch_does(device):
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat([levels, ties, ties * 1.0001, ties * 0.9999, torch.tensor([449, 1e9, torch.inf])])
    x = torch.cat([sizes, -sizes[1:], torch.zeros(1025 - 2 * len(sizes))]).to(device)
    codes, values = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x)
    _convert[(1,)](codes, values, x, 1024)
    expected = x.clamp(-448, 448).to(FP8)
    assert torch.equal(codes, expected.view(torch.uint8)) and torch.equal(values, expected.float())


@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=str)
def test_inputs_are_rounded_as_the_reference_does_and_keep_a_nan(device, dtype):
    x = torch.randn(3, 1100).bfloat16()
    x[2, 5] = torch.nan
    levels, scales = (each.cpu() for each in quantized_step.round_inputs(x.to(device), dtype))
    wanted_levels, wanted_scales = round_to_8_bits(x[:2], dtype, 128)
    torch.testing.assert_close(scales[:2], wanted_scales)
    assert (levels[:2, :1100].float() != wanted_levels.float()).float().mean() < 0.01  # ties
    assert scales[2, 0].isnan() and not levels[:, 1100:].float().any()


@pytest.mark.parametrize(
    ("formats", "experts"),
    [
        (["Q4_K", None, "Q6_K"], None),
        (["GPTQ-4-ordered"], Experts(3, 2, 160, True)),
        (["FP8"], Experts(3, 2, 32, True)),
    ],
    ids=["mixed", "ordered-experts", "fp8-experts"],
)
def test_a_model_passes_the_self_check_and_equals_the_reference(formats, experts):
    spec, device = small_spec(experts=experts), find_device(1.0)
    weights = QuantizedWeights(RandomWeights(spec), taking_turns(*formats))
    options = DecoderOptions("published", 8, 8, small_cache=formats == ["FP8"])
    rehearsal = Rehearsal(
        TorchModel(spec, weights, ops, "published", device.torch_device), ops, options, device
    )
    rehearsal.run(list(rehearsal.steps(30))[1], refuse_mismatch(torch.bfloat16))

    logits, tokens = [], random_tokens(8, spec.vocab_size)
    for build in (GpuDecoder, ReferenceDecoder):
        with closing(build(spec, weights, options)) as decoder:
            decoder.allocate(64)
            logits.append(run_sequence(decoder, tokens, chunk_sizes=[8]))
    errors = np.linalg.norm(logits[0] - logits[1], axis=1) / np.linalg.norm(logits[1], axis=1)
    assert np.median(errors) < (0.12 if formats == ["FP8"] else 0.04)


def test_the_fp8_cache_keeps_shift_self_extend_and_batch_invariance(rows_alike):
    spec, policy = small_spec(), ContextPolicy(n_ctx=32, n_keep=3, n_discard=16, group=2, neighbours=8)
    weights, tokens = RandomWeights(spec), random_tokens(40, spec.vocab_size)
    options = DecoderOptions("fp32", 64, 64, deterministic=True, small_cache=True)
    with closing(GpuDecoder(spec, weights, options)) as gpu:
        plain = ReferenceDecoder(spec, weights, options)
        gpu.allocate(64), plain.allocate(64)
        alone, expected = (run_sequence(each, tokens, policy, [32]) for each in (gpu, plain))
        together, _ = run_together(gpu, [Feed(tokens, policy), Feed(tokens[:5])], [20])
    assert gpu.block_bytes == 2 * 16 * 2 * 32
    np.testing.assert_allclose(alone, expected, atol=2e-3)
    np.testing.assert_array_equal(together, alone)
