"""Norms, activations, products, experts and adapters against the reference."""

import pytest
import torch

from slotwise_kernels.backend import BackendError
from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu import matmul
from slotwise_kernels.gpu.lora import upload_adapter
from slotwise_kernels.gpu.matmul import INT8_GROUP, activation_type
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.tiles import ProductTile, Tiles
from slotwise_kernels.layers.ops import Matrix, Mixture
from slotwise_kernels.layers.spec import Adapter, Experts
from slotwise_kernels.layers.step_tensors import step_tensors
from slotwise_kernels.reference import ops as reference
from tests.gpu.helpers import assert_close, gpu_step, moved, random_norm, small_spec

ops = GpuOps()
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def values_of(matrix):
    """What a packed matrix stands for, as the reference holds it."""
    weight = matrix.weight.float()
    if matrix.scales is not None:
        weight = weight * matrix.scales.mT.repeat_interleave(INT8_GROUP, -1)[..., : weight.shape[-1]]
    return Matrix(weight.cpu(), None if matrix.bias is None else matrix.bias.float().cpu())


def random_matrix(outputs, inputs, weight_format, device, biased=False):
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return ops.pack(weight, torch.randn(outputs) if biased else None, weight_format, device)


@both_types
@pytest.mark.parametrize(("width", "centered"), [(120, True), (1024, False), (2560, True), (5120, False)])
def test_norms(device, width, centered, dtype):
    residual, branch = (torch.randn(2, 5, width) + 0.5).to(dtype)
    norm = random_norm(width, centered)
    total, normed = ops.add_normalize(residual.to(device), branch.to(device), moved(norm, device))
    for actual, expected in zip(
        (total, normed), reference.add_normalize(residual, branch, norm), strict=True
    ):
        assert_close(actual, expected, dtype)
    assert torch.equal(ops.normalize(total, moved(norm, device)), normed)


@both_types
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations(device, activation, gated, dtype):
    x = (3 * torch.randn(9, 300)).to(dtype)
    x[0, :2] = torch.tensor([-1e4, 1e4])
    expected = reference.activate(x.float(), activation, gated)
    assert_close(ops.activate(x.to(device), activation, gated), expected, dtype)


@pytest.mark.parametrize("rows", [1, 20, 140])
@pytest.mark.parametrize("weight_format", ["fp32", "bf16", "int8"])
def test_products(device, weight_format, rows):
    dtype = activation_type(weight_format)
    matrix = random_matrix(77, 200, weight_format, device, biased=True)
    x = torch.randn(rows, 200).to(dtype)
    expected = reference.linear(x.float(), values_of(matrix))
    assert_close(GpuOps(Tiles(deterministic=True)).linear(x.to(device), matrix), expected, dtype)
    assert_close(ops.linear(x.to(device), matrix), expected, dtype)
    # Logits are never rounded to bfloat16 on the way.
    assert_close(ops.logits(x.to(device), matrix), expected, torch.float32)


@pytest.mark.parametrize(("weight_format", "rows"), [("bf16", 3), ("int8", 20)])
def test_a_narrow_product_splits_its_inputs_and_can_be_repeated(device, monkeypatch, weight_format, rows):
    tile, grids = ProductTile(16, 32, INT8_GROUP, 4, 3, programs=64), []
    kernel = type(matmul._product_kernel)
    launcher = kernel.__getitem__
    monkeypatch.setattr(kernel, "__getitem__", lambda self, grid: grids.append(grid) or launcher(self, grid))
    splitting = GpuOps(Tiles(tuned={"product bf16 few": tile, "product int8 some": tile}))
    matrix = random_matrix(40, 1600, weight_format, device, biased=True)
    for _ in range(2):
        x = torch.randn(rows, 1600).bfloat16()
        assert_close(splitting.logits(x.to(device), matrix), reference.linear(x.float(), values_of(matrix)))
    assert [splits for _, splits in grids] == [3, 3]


def test_int8_is_within_half_a_level_of_each_group(device):
    weight = torch.randn(9, 300) * torch.tensor([100.0, 0.01, 0]).repeat_interleave(INT8_GROUP)[:300]
    matrix = ops.pack(weight, None, "int8", device)
    errors = (values_of(matrix).weight - weight).abs()
    for group, error in zip(weight.split(INT8_GROUP, 1), errors.split(INT8_GROUP, 1), strict=True):
        assert (error <= group.abs().amax(1, keepdim=True) / 253).all()
    tokens = torch.tensor([8, 0, 8])
    assert torch.equal(
        ops.embed(tokens.to(device), matrix).cpu(), values_of(matrix).weight[tokens].bfloat16()
    )


def random_mixture(experts, weight_format, device):
    def stack(outputs, inputs):
        parts = [random_matrix(outputs, inputs, weight_format, device, True) for _ in range(experts.total)]
        columns = zip(*((part.weight, part.bias, part.scales) for part in parts), strict=True)
        return Matrix(*(None if column[0] is None else torch.stack(column) for column in columns))

    router = random_matrix(experts.total, 144, "fp32" if weight_format == "fp32" else "bf16", device)
    return Mixture(
        router, stack(2 * experts.intermediate_size, 144), stack(144, experts.intermediate_size), experts
    )


def reference_mix(x, mixture):
    matrices = map(values_of, (mixture.router, mixture.gate_up, mixture.down))
    return reference.mix(x.float(), x.float(), Mixture(*matrices, mixture.experts), "silu")


@pytest.mark.parametrize(
    ("weight_format", "tokens", "experts"),
    [
        ("fp32", 1, Experts(6, 3, 16, renormalize=False)),
        ("fp32", 27, Experts(3, 2, 16, renormalize=True)),
        ("int8", 5, Experts(3, 1, 32, renormalize=False)),
        # More pairs than one pass assigns.
        pytest.param("bf16", 700, Experts(4, 3, 16, renormalize=True), marks=pytest.mark.slow),
    ],
)
def test_experts(device, weight_format, tokens, experts):
    dtype, mixture = activation_type(weight_format), random_mixture(experts, weight_format, device)
    x = (0.5 * torch.randn(tokens, 144)).to(dtype)
    x[tokens // 2 :][1:2] = 0  # all experts tie
    assert_close(ops.mix(x.to(device), x.to(device), mixture, "silu"), reference_mix(x, mixture), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_that_is_not_finite_harms_no_other_in_a_mixture(device):
    mixture = random_mixture(Experts(4, 2, 16, renormalize=True), "fp32", device)
    x = torch.randn(4, 144)
    x[0], x[2] = torch.nan, torch.inf
    assert_close(ops.mix(x.to(device), x.to(device), mixture, "silu")[1::2], reference_mix(x[1::2], mixture))


@pytest.mark.parametrize(
    ("dtype", "inputs", "buckets"), [(torch.float32, 1100, ()), (torch.bfloat16, 200, (32,))]
)
def test_adapters_of_different_ranks_and_targets_share_a_batch(device, dtype, inputs, buckets):
    columns = {"layers.1.q": slice(0, 300), "layers.1.k": slice(300, 324), "layers.1.v": slice(324, 348)}

    def adapter(**ranks):
        matrices = {"layers.0.q": (torch.ones(1, inputs), torch.ones(300, 1))}
        for name, rank in ranks.items():
            share = columns[f"layers.1.{name}"]
            a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(share.stop - share.start, rank) / rank
            matrices[f"layers.1.{name}"] = a.to(dtype), b.to(dtype)
        return Adapter(matrices)

    adapters = {"one": adapter(q=4, v=40), "other": adapter(k=16)}
    held = {name: upload_adapter(adapter, 2, dtype, device) for name, adapter in adapters.items()}
    users = [("one", 15), (None, 2), ("other", 1), ("one", 3)]
    chunks = [Chunk([0] * length, 0, [0], adapter=name) for name, length in users]
    addresses = {name: adapter.directory.data_ptr() for name, adapter in held.items()}
    step = gpu_step(chunks, small_spec(), dtype, device, addresses, buckets=buckets)
    x, before = (
        torch.randn(step.shape.tokens, inputs).to(dtype),
        torch.randn(step.shape.tokens, 348).to(dtype),
    )

    y, expected = before.to(device, copy=True), before.to(torch.float32, copy=True)
    ops.add_adapters(y, x.to(device), columns, step)
    reference.add_adapters(
        expected, x.float(), columns, step_tensors(chunks, small_spec().kinds, "cpu", adapters)
    )
    assert_close(y, expected, dtype)
    assert torch.equal(y[15:17].cpu(), before[15:17])


def test_an_adapter_of_too_high_a_rank_is_refused(device):
    adapter = Adapter({"layers.0.o": (torch.ones(257, 8), torch.ones(8, 257))})
    with pytest.raises(BackendError, match=r"rank 257.*at most 256"):
        upload_adapter(adapter, 1, torch.float32, device)
