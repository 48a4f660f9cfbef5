"""The integer inner loop on every instruction set: run where this processor can, else compiled."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import llvmlite.binding as binding
import numba
import numpy as np
import pytest
import torch
from llvmlite import ir

from slotwise_kernels.cpu import integer_sums, integer_tile, llvm
from slotwise_kernels.cpu.activations import quantize_group
from slotwise_kernels.cpu.packing import hadamard, pack_panels, quantize_int4, quantize_int8
from slotwise_kernels.cpu.target import Target, host
from tests.activation_rounding import ACTIVATIONS, values_of
from tests.resources import ROOT

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# bits, rows, panels
SHAPES = [(8, 1, 4), (8, 3, 1), (8, 4, 1), (4, 1, 1), (4, 1, 4), (4, 4, 1), (8, 8, 2), (4, 3, 2)]


def starts_of(levels):
    low, high = levels[..., :32].sum(-1), levels[..., 32:].sum(-1)
    return np.stack([-128 * (low + high), -8 * low, -8 * high], -1)


def tile_module(target, bits, rows, panels):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [llvm.I64] * 6), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    integer_tile.emit_tile(builder, target, bits, rows, panels, *function.args)
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return parsed


def signed_dot_by_definition(builder, total, weights, inputs):
    wide = ir.VectorType(llvm.I32, 16)
    products = builder.mul(builder.sext(weights, wide), builder.sext(inputs, wide))
    for first in range(4):
        total = builder.add(total, llvm.shuffle(builder, products, range(first, 16, 4)))
    return total


def product_case(bits, rows, panels, groups):
    """Packed weights, quantized activations, and their product."""
    rng = np.random.default_rng(0)
    matrix = torch.from_numpy(rng.normal(size=(16 * panels, 64 * groups)).astype("f"))
    matrix[0] = hadamard(torch.ones(64 * groups), undo=True)
    packed = pack_panels(matrix, f"int{bits}")
    quantize = quantize_int8 if bits == 8 else quantize_int4
    levels, scales = quantize(hadamard(matrix).unflatten(1, (-1, 8 * bits)))
    activations = np.zeros((rows, groups), ACTIVATIONS)
    activations["values"] = rng.integers(-64, 65, (rows, groups, 64))
    activations["values"][0, 0, :8] = [127, 1, -127, -1, 127, -127, 64, 64]
    activations["values"][0, 1] = 64  # with the first output's weights, the largest sums that can arise
    activations["values"][0, 2] = -64
    activations["scale"] = rng.uniform(1e-3, 1e-2, (rows, groups))
    activations["starts"] = starts_of(activations["values"])
    inputs = (activations["values"] * activations["scale"][..., None].astype("d")).reshape(rows, -1)
    return packed, activations, inputs @ (levels * scales.double()[..., None]).flatten(1).numpy().T


@pytest.mark.parametrize(("bits", "rows", "panels"), SHAPES)
def test_the_host_portable_and_arm_paths_give_the_same_right_sums(monkeypatch, bits, rows, panels):
    packed, activations, expected = product_case(bits, rows, panels, groups := 3)
    monkeypatch.setattr(integer_sums, "signed_dot", signed_dot_by_definition)
    results = []
    for target in (host(), Target.parse(X86, ""), Target.parse(ARM, "+dotprod")):
        features = binding.get_host_cpu_features().flatten()
        machine = binding.Target.from_default_triple().create_target_machine(features=features, jit=True)
        engine = binding.create_mcjit_compiler(tile_module(target, bits, rows, panels), machine)
        engine.finalize_object()
        tile = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(engine.get_function_address("tile"))
        out = np.zeros((rows, 16 * panels), "f")
        tile(packed.ctypes.data, activations.ctypes.data, groups, out.ctypes.data, out.strides[0], 1)
        results.append(out)
    np.testing.assert_allclose(results[0], expected, atol=1e-4)
    np.testing.assert_array_equal(results[1], results[0])
    np.testing.assert_array_equal(results[2], results[0])


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        (X86, "+avx2,+fma", r"vpmaddubsw.*ymm"),
        (X86, "+avx2,+fma,+avxvnni", r"vpdpbusd.*ymm"),
        (X86, "+avx2,+avx512f,+avx512bw,+avx512vl", r"vpmaddubsw.*zmm"),
        (X86, "+avx2,+avx512f,+avx512bw,+avx512vl,+avx512vnni", r"vpdpbusd.*zmm"),
        (ARM, "+neon,+dotprod", r"sdot"),
        (ARM, "+neon", r"smull|smlal"),
    ],
)
@pytest.mark.parametrize(("bits", "rows", "panels"), [(8, 1, 4), (4, 4, 1)])
def test_each_target_gets_its_instruction(triple, features, instruction, bits, rows, panels):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features, opt=3)
    module = tile_module(Target.parse(triple, features), bits, rows, panels)
    assert re.search(instruction, machine.emit_assembly(module))


# Read weights and activations, call the tile, write its results, and exit.
ARM_START = """
.lcomm memory, 0x10000
.global _start
_start: ldr x19, =memory
    mov x0, 0; mov x1, x19; mov x2, 0xc000; mov x8, 63; svc 0
    mov x0, x19; add x1, x19, 0x8000; mov x2, 3; add x3, x19, 0xc000; mov x4, 1024; mov x5, 1; bl tile
    mov x0, 1; add x1, x19, 0xc000; mov x2, 0x4000; mov x8, 64; svc 0
    mov x0, 0; mov x8, 93; svc 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("features", ["+neon,+dotprod", "+neon"])
@pytest.mark.parametrize(("bits", "rows", "panels"), SHAPES)
def test_arm_machine_code_gives_the_right_sums_under_qemu(tmp_path, features, bits, rows, panels):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")):
        pytest.skip("needs the packages qemu-user and binutils-aarch64-linux-gnu")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(ARM).create_target_machine(features=features, codemodel="small")
    module = tile_module(Target.parse(ARM, features), bits, rows, panels)
    (tmp_path / "tile.o").write_bytes(machine.emit_object(module))
    (tmp_path / "start.s").write_text(ARM_START)
    subprocess.run(["aarch64-linux-gnu-as", "start.s", "-o", "start.o"], cwd=tmp_path, check=True)
    subprocess.run(["aarch64-linux-gnu-ld", "start.o", "tile.o"], cwd=tmp_path, check=True)
    packed, activations, expected = product_case(bits, rows, panels, 3)
    (tmp_path / "in").write_bytes(packed.tobytes().ljust(0x8000, b"\0") + activations.tobytes())
    with (tmp_path / "in").open() as given:
        out = subprocess.check_output(["qemu-aarch64", "-cpu", "max", tmp_path / "a.out"], stdin=given)
    np.testing.assert_allclose(
        np.frombuffer(out, "f").reshape(-1, 256)[:rows, : 16 * panels], expected, atol=1e-4
    )


def test_rounded_activations_stay_near_their_values_and_cannot_saturate_a_pair():
    rng = np.random.default_rng(0)
    groups = np.concatenate(
        [
            rng.normal(size=(200, 64)),
            rng.normal(size=(50, 64)) + 1000 * np.eye(64)[:50],  # an outlier
            rng.normal(size=(50, 64)) + 10,
            rng.standard_cauchy(size=(200, 64)) * 10.0 ** rng.integers(-20, 20, (200, 1)),
            np.zeros((1, 64)),
        ]
    ).astype("f")
    rounded = np.zeros(len(groups), ACTIVATIONS)
    quantize = numba.njit(lambda values, out: quantize_group(values, out))
    for index, group in enumerate(groups):
        quantize(group.ctypes.data, rounded[index:].ctypes.data)

    levels = rounded["values"].astype(int)
    assert np.abs(levels[:, 0::2] + levels[:, 1::2]).max() * 255 <= 32767
    np.testing.assert_array_equal(rounded["starts"], starts_of(levels))
    values = values_of(rounded[:, None]).double().numpy()
    sizes = np.linalg.norm(groups.astype("d"), axis=1)
    assert (np.linalg.norm(values - groups, axis=1) <= 0.015 * sizes).all()


@pytest.mark.slow
def test_the_whole_decoder_works_as_portable_code():
    """Numba's generic processor has no AVX, no fused multiply-add and no float16 conversion."""
    script = (
        "import sys, pytest; from slotwise_kernels.cpu.target import host;"
        "assert host().integer_path == 'portable';"
        "sys.exit(pytest.main(['-q', 'tests/cpu/test_decoder.py', '-k', 'llama or nan']))"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
