"""Products with published weights, and the 8-bit cache."""

import ctypes
import re
from contextlib import closing

import llvmlite.binding as binding
import numba
import numpy as np
import pytest
from llvmlite import ir

from benchmarks.gpu_check.quantized import FORMATS, QuantizedWeights, random_quantized, taking_turns
from model_runtime.context import ContextPolicy
from model_runtime.models.adapters.lora import read_adapter
from model_runtime.models.loading import open_checkpoint
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.cpu import integer_sums, llvm
from slotwise_kernels.cpu.activations import quantize_plain_group
from slotwise_kernels.cpu.decoder import CpuDecoder
from slotwise_kernels.cpu.published_kernels import emitters
from slotwise_kernels.cpu.published_layout import Layout, pack_quantized
from slotwise_kernels.cpu.target import Target, host
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.cpu.test_instruction_sets import ARM, X86, signed_dot_by_definition
from tests.decoders import (
    NUM_BLOCKS,
    NUM_STATES,
    Feed,
    open_decoder,
    random_tokens,
    run_sequence,
    run_together,
)
from tests.tiny_models import write_tiny_adapter, write_tiny_model

PLAIN = np.dtype([("levels", "i1", (2, 32)), ("scales", "f4", 2), ("sums", "f4", 2), ("short_sums", "f4", 4)])
WITH_KERNELS = [name for name in FORMATS if not name.startswith("FP8")]
SHIFTING = ContextPolicy(n_ctx=48, n_keep=5, n_discard=16)
EXTENDING = ContextPolicy(n_ctx=1 << 20, n_keep=0, n_discard=1, group=4, neighbours=16)
_quantize = numba.njit(lambda values, out: quantize_plain_group(values, out))


def rounded(x):
    """[rows, whole groups] -> the records, and the values that they stand for."""
    groups = np.zeros((len(x), x.shape[1] // 64), PLAIN)
    for index, group in enumerate(x.reshape(-1, 64)):
        _quantize(group.ctypes.data, groups.ravel()[index:].ctypes.data)
    return groups, (groups["levels"] * groups["scales"][..., None].astype("d")).reshape(x.shape)


def module_of(layout, target, kernel):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [llvm.I64] * 5), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emitters(layout, target)[kernel](builder, *function.args)
    builder.ret_void()
    return binding.parse_assembly(str(module))


def run(layout, target, kernel, *arguments):
    features = binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_default_triple().create_target_machine(features=features, jit=True)
    engine = binding.create_mcjit_compiler(module_of(layout, target, kernel), machine)
    engine.finalize_object()
    numbers = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(engine.get_function_address("tile"))(*numbers)


def extreme_case(name, outputs, rows):
    """The first output's codes and the first row's inputs are the largest, so that any overflow shows."""
    matrix = random_quantized(name, outputs, 512)
    matrix.codes[0] = 7 if matrix.floating else (1 << matrix.bits) - 1
    x = np.random.default_rng(0).normal(size=(rows, 512)).astype("f")
    x[0, :256], x[0, 256:] = 1, -1
    layout, (groups, inputs) = Layout.of(matrix), rounded(x)
    weights = matrix.values() if matrix.order is None else matrix.values()[:, matrix.order]
    return layout, np.concatenate([*pack_quantized(matrix, layout)]), groups, inputs, weights.numpy()


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_each_kernel_computes_with_the_formats_own_values(name):
    layout, packed, groups, inputs, weights = extreme_case(name, 64, 3)
    expected = inputs @ weights.T
    rows, stream, row = np.zeros((3, 16), "f"), np.zeros(64, "f"), np.zeros(512, "f")
    run(layout, host(), "three", packed, groups, 8, rows, 64)
    run(layout, host(), "stream", packed, groups, 8, stream, 1)
    run(layout, host(), "row", packed, 5, 8, row, 0)
    np.testing.assert_allclose(rows, expected[:, :16], atol=2e-4)
    np.testing.assert_allclose(stream, expected[0], atol=2e-4)
    np.testing.assert_array_equal(stream[:16], rows[0])
    np.testing.assert_allclose(row, weights[5], atol=1e-6)


@pytest.mark.parametrize("name", ["Q5_K", "Q6_K", "Q8_0", "MXFP4"])
def test_the_other_instruction_sets_give_the_same(monkeypatch, name):
    monkeypatch.setattr(integer_sums, "signed_dot", signed_dot_by_definition)
    layout, packed, groups, inputs, weights = extreme_case(name, 16, 1)
    avx2 = [Target.parse(X86, "+avx2,+f16c")] * ("avx2" in host().features)
    for target in (*avx2, Target.parse(X86, ""), Target.parse(ARM, "+dotprod")):
        out = np.zeros((1, 16), "f")
        run(layout, target, "one", packed, groups, 8, out, 64)
        np.testing.assert_allclose(out, inputs @ weights.T, atol=2e-4)


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        (X86, "+avx2,+fma,+f16c,+avxvnni", r"vpdpbusd.*ymm"),
        (X86, "+avx2,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni", r"vpdpbusd.*zmm"),
        (ARM, "+neon,+dotprod", r"sdot"),
    ],
)
def test_each_target_gets_its_instruction(triple, features, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features, opt=3)
    module = module_of(Layout.of(random_quantized("Q4_K", 16, 256)), Target.parse(triple, features), "two")
    assert re.search(instruction, machine.emit_assembly(module))


def test_plain_activations_are_within_half_a_level_and_keep_a_nan():
    x = np.random.default_rng(0).standard_cauchy((50, 128)).astype("f")
    groups, values = rounded(x)
    assert (np.abs(values - x).reshape(50, 2, 2, 32).max(-1) <= 0.5001 * groups["scales"]).all()
    x[0, 3] = np.nan
    assert np.isnan(rounded(x)[0]["scales"][0, 0, 0])


def decoder_of(build, spec, weights, **options):
    decoder = build(spec, weights, DecoderOptions("published", **options))
    decoder.allocate(NUM_BLOCKS, num_states=NUM_STATES)
    return closing(decoder)


def typical_error(actual, expected):
    """The median over tokens, since rounding sends a few of them to other experts."""
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize(
    ("family", "formats"),
    [
        ("llama", ["Q4_K", "Q6_K", None]),
        ("llama", ["FP8", "AWQ"]),
        ("qwen2", ["GPTQ-4-ordered"]),
        ("qwen3_moe", ["GPTQ-4-ordered", None]),
        ("qwen3_moe", [None, "Q4_K"]),
        ("gpt_oss", ["MXFP4"]),
        ("qwen3_next", ["Q4_K", None, "Q6_K"]),
        ("deepseek_v3", ["Q4_K", "Q6_K"]),
        ("gemma4_text", ["Q4_K", "Q6_K"]),
    ],
    ids=str,
)
def test_a_mixed_model_with_an_adapter_equals_the_reference_in_any_batch(tmp_path, family, formats):
    path = write_tiny_model(tmp_path / "model", family)
    checkpoint, tokens = open_checkpoint(path), random_tokens(70)
    spec, weights = checkpoint.spec, QuantizedWeights(checkpoint.weights, taking_turns(*formats))
    targets = ["o_proj"] if spec.experts else ["q_proj", "v_proj", "o_proj", "gate_proj", "down_proj"]
    write_tiny_adapter(tmp_path / "adapter", path, target_modules=targets)
    with (
        decoder_of(CpuDecoder, spec, weights, threads=2) as cpu,
        decoder_of(ReferenceDecoder, spec, weights) as plain,
    ):
        for decoder in (cpu, plain):
            decoder.add_adapter("tuned", read_adapter(str(tmp_path / "adapter"), spec))
        alone, expected = (run_sequence(each, tokens, adapter="tuned") for each in (cpu, plain))
        together, _ = run_together(cpu, [Feed(tokens, adapter="tuned"), Feed(tokens[::-1])], (3, 11, 1))
    assert typical_error(alone, expected) < 0.05
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("policy", [SHIFTING, EXTENDING], ids=["shift", "self-extend"])
@pytest.mark.parametrize(
    ("family", "config"), [("llama", {"head_dim": 72}), ("gpt_oss", {}), ("deepseek_v3", {})]
)
def test_the_8_bit_cache_is_close_to_float32_and_the_same_in_any_batch(tmp_path, family, config, policy):
    if family == "gpt_oss" and policy is EXTENDING:
        policy = None  # sliding layers have no Self-Extend
    path, tokens = write_tiny_model(tmp_path, family, **config), random_tokens(120)
    with closing(open_decoder(path, "cpu", small_cache=True, threads=2)) as small:
        alone = run_sequence(small, tokens, policy)
        first = Feed(tokens, policy) if policy else Feed(tokens)
        together, _ = run_together(small, [first, Feed(tokens[::-1])], (3, 11, 1))
    assert 1e-5 < typical_error(alone, run_sequence(open_decoder(path), tokens, policy)) < 0.02
    np.testing.assert_array_equal(together, alone)


def test_the_8_bit_cache_holds_nearly_twice_the_tokens(tmp_path):
    path = write_tiny_model(tmp_path, head_dim=64)
    with (
        closing(open_decoder(path, "cpu", "int8", small_cache=True)) as small,
        closing(open_decoder(path, "cpu", "int8")) as usual,
    ):
        assert usual.block_bytes / small.block_bytes in (
            32 / 17,
            33 / 17,
        )  # to float16, or int16 and its scales
