"""Refusals, the memory budget, and what a CUDA graph demands of the code that it captures."""

import ast
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from benchmarks.gpu_check.models import SHORTENED, TINY, TINY_MIXTURE
from slotwise_kernels.backend import BackendError, DecoderOptions
from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu import decoder as gpu
from slotwise_kernels.gpu import device as devices
from slotwise_kernels.gpu.decoder import GpuDecoder
from slotwise_kernels.gpu.device import CudaDevice, HostDevice
from slotwise_kernels.gpu.limits import count_weights
from slotwise_kernels.layers.spec import Adapter, Experts
from tests.gpu.helpers import RandomWeights, narrow_spec, small_spec

GIB = 2**30
LLAMA_70B = small_spec(
    64, 8, 128, vocab_size=128_256, hidden_size=8192, intermediate_size=28_672, layers=80, tied_head=False
)


@pytest.fixture
def cuda(monkeypatch):
    """Makes functions of torch.cuda return the given results."""

    def pretend(**results):
        for name, result in results.items():
            monkeypatch.setattr(torch.cuda, name, lambda result=result: result)

    monkeypatch.setattr(devices, "INTERPRETED", False)
    monkeypatch.setattr(triton.runtime, "driver", Mock())
    pretend(is_available=True, get_device_capability=(9, 0), graph_pool_handle=(0, 1), empty_cache=None)
    pretend(mem_get_info=(79 * GIB, 80 * GIB), memory_reserved=0)
    return pretend


def test_without_a_gpu_the_start_says_what_is_needed(cuda):
    cuda(is_available=False)
    with pytest.raises(BackendError, match=r"need an NVIDIA GPU.*--kernels cpu"):
        GpuDecoder(small_spec(), {}, DecoderOptions("bf16"))


def test_without_a_c_compiler_the_start_says_what_is_needed(cuda):
    triton.runtime.driver.active.get_current_target.side_effect = RuntimeError("Failed to find C compiler")
    with pytest.raises(BackendError, match=r"Python's headers.*: Failed to find C compiler$"):
        GpuDecoder(small_spec(), {}, DecoderOptions("bf16"))


def test_a_gpu_without_bfloat16_is_refused(cuda):
    cuda(get_device_capability=(7, 5), get_device_name="Tesla T4")
    with pytest.raises(BackendError, match=r"8\.0 \(Ampere\) or later, but the Tesla T4 has 7\.5"):
        GpuDecoder(small_spec(), {}, DecoderOptions("bf16"))


@pytest.mark.parametrize(
    ("fraction", "remedy"),
    [
        (1.0, "size 2 needs 65.7 GiB on each, and --weights int8 needs 67.8 GiB"),
        (0.5, "--weights int4 needs 39.4"),
        (0.4, "size 8 needs 16.4 GiB on each$"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_any_weight_is_read(cuda, fraction, remedy):
    with pytest.raises(BackendError, match=rf"needs 131\.4 GiB of a GPU for bf16.*{remedy}"):
        GpuDecoder(LLAMA_70B, {}, DecoderOptions("bf16", gpu_fraction=fraction))


@pytest.mark.parametrize(
    ("change", "weights", "message"),
    [
        ({"head_dim": 640}, "bf16", "head size is 640.*at most 512"),
        ({"hidden_size": 12_288}, "bf16", "hidden size is 12288.*at most 8192"),
        ({"experts": Experts(640, 8, 64, True)}, "bf16", "experts is 640.*at most 512"),
    ],
)
def test_what_the_kernels_cannot_run_is_refused_by_name(change, weights, message):
    with pytest.raises(BackendError, match=message):
        GpuDecoder(small_spec(**change), {}, DecoderOptions(weights))


@pytest.mark.parametrize("experts", [None, Experts(5, 2, 48, True)])
def test_the_estimate_counts_every_matrix(experts):
    spec = small_spec(experts=experts, layers=2)
    weights = RandomWeights(spec)
    assert count_weights(spec) == sum(each.numel() for each in weights.values() if each.ndim == 2)


@pytest.mark.parametrize(
    ("fraction", "free", "held", "expected"),
    [(1.0, 60, 16, 60), (0.5, 60, 16, 24), (0.5, 10, 16, 10), (0.1, 60, 16, 0)],
)
def test_a_replica_keeps_to_its_fraction_and_to_what_others_leave(cuda, fraction, free, held, expected):
    cuda(mem_get_info=(free * GIB, 80 * GIB), memory_reserved=held * GIB)
    assert CudaDevice(fraction).free_bytes() == expected * GIB


def test_running_out_of_memory_is_explained(monkeypatch):
    def exhausted(*arguments, **options):
        raise torch.OutOfMemoryError

    spec, options = small_spec(), DecoderOptions("fp32", 32)
    decoder = GpuDecoder(spec, RandomWeights(spec), options)
    for name in ("GpuSampler", "Runner", "upload_adapter"):
        monkeypatch.setattr(gpu, name, exhausted)
    with pytest.raises(BackendError, match="a step of 32 tokens do not fit"):
        GpuDecoder(spec, RandomWeights(spec), options)
    with pytest.raises(BackendError, match=r"KV pool.*--kv-tokens"):
        decoder.allocate(4)
    with pytest.raises(BackendError, match="adapter does not fit"):
        decoder.add_adapter("a", Adapter({}))


class _OnlyOnTheDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        assert all(x.is_meta for x in tree_leaves((arguments, options, result)) if torch.is_tensor(x)), (
            function
        )
        return result


@pytest.mark.parametrize("weights", ["bf16", "int8"])
@pytest.mark.parametrize("name", [TINY, TINY_MIXTURE, *SHORTENED])
def test_a_captured_step_reads_no_value_and_touches_no_host_tensor(monkeypatch, weights, name):
    """Meta tensors have no values, so anything that would wait for a GPU fails on them."""
    launches, captured = [], []

    class MetaDevice(HostDevice):
        torch_device = torch.device("meta")

        def capture(self, forward):
            forward()
            launches.clear()
            with _OnlyOnTheDevice():
                result = forward()
            captured.append(len(launches))
            return lambda: result

    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, grid: lambda *a, **k: launches.append(grid)
    )
    monkeypatch.setattr(gpu, "find_device", lambda fraction: MetaDevice())
    monkeypatch.setattr(gpu, "INTERPRETED", True)  # and so no rehearsal
    spec = narrow_spec(name)
    decoder = GpuDecoder(spec, RandomWeights(spec), DecoderOptions(weights))
    decoder.allocate(4, num_states=1)
    decoder.add_adapter("a", Adapter({}))
    for start, adapter in [(0, None), (40, None), (0, "a"), (40, "a")]:
        decoder.launch([Chunk([1, -1, 2], start, [0, 1, 2], 1, adapter=adapter)], [])
    assert len(captured) == 2 and 0 < captured[0] < captured[1]


def test_these_tests_import_no_package_that_a_pytest_plugin_brings():
    """The conftest hides the other packages that a GPU machine lacks; hypothesis is loaded before it."""
    for path in Path(__file__).parent.glob("*.py"):
        imports = [
            node
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        assert not any("hypothesis" in ast.unparse(node) for node in imports), path
