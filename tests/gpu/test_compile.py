"""Every variant that the decoder launches compiles for A100 and H100, and fits their shared memory."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest

import slotwise_kernels.gpu
from slotwise_kernels.gpu.tiles import DEFAULTS, tuned_tiles
from tests.resources import ROOT

# For one thread block. sm_86 and sm_89 (A10, L4, L40S) run sm_80's tiles in less room than its 163 KiB.
SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def run_compiler(module, *arguments):
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join([".", "kernels", *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", f"tests.gpu.{module}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_loop_whose_assignment_triton_would_lose_is_refused():
    assert "would lose its assignments to ['within']" in run_compiler("loop_variables").stderr


@pytest.fixture(scope="module", params=[90, pytest.param(80, marks=pytest.mark.slow)], ids="sm_{}".format)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def variants(target):
    run = run_compiler("compiling", str(target))
    assert run.returncode == 0, run.stderr[-4000:]
    return [json.loads(line) for line in run.stdout.splitlines()]


def test_every_kernel_is_compiled(variants):
    found = pkgutil.walk_packages(slotwise_kernels.gpu.__path__, "slotwise_kernels.gpu.")
    modules = [import_module(module.name) for module in found]
    defined = {
        name
        for module in modules
        for name in vars(module)
        if name.startswith("_") and name.endswith("_kernel")
    }
    assert {variant["name"] for variant in variants if variant["cubin_bytes"]} == defined | {"sample_rows"}


def test_every_tile_of_the_targets_table_is_compiled_for_tensor_cores(variants, target):
    def compiled(name, *constants):
        chosen = [variant for variant in variants if variant["name"] == name]
        assert all(variant["tensor_cores"] for variant in chosen)
        return {(each["warps"], *map(each["constants"].get, constants)) for each in chosen}

    attention = compiled("_attention_kernel", "DIMS", "ROWS", "KEYS", "STAGES", "SELF_EXTEND")
    products = compiled("_product_kernel", "ROWS", "OUTPUTS", "INPUTS", "STAGES")
    for key, tile in (DEFAULTS | tuned_tiles("any", divmod(target, 10))).items():
        if key.startswith("attention"):
            rows, keys, warps, stages, _ = tile
            assert {(warps, int(key.split()[1]), rows, keys, stages, near) for near in (0, 1)} <= attention, (
                key
            )
        else:
            rows, outputs, inputs, warps, stages, _ = tile
            assert (warps, rows, outputs, inputs, stages) in products, key


def test_every_variant_fits_shared_memory(variants, target):
    assert [variant for variant in variants if variant["shared_bytes"] > SHARED_BYTES[target]] == []


def test_no_tile_spills_registers(variants):
    """When a tile is too large, the assembler silently moves kilobytes for each thread to memory."""

    def allowed_bytes(variant):
        tuned = variant["name"] in ("_attention_kernel", "_product_kernel") and "*bf16" in variant["types"]
        constants = variant["constants"]
        if not tuned or constants.get("SELF_EXTEND"):
            return 1024
        needs_masks = constants.get("RAGGED") or constants.get("HEAD_DIM") != constants.get("DIMS")
        return 32 if needs_masks else 0

    assert [variant for variant in variants if variant["stack_bytes"] > allowed_bytes(variant)] == []


def test_no_step_needs_a_variant_that_the_start_did_not_compile(variants):
    assert [variant for variant in variants if not variant["at_start"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_quantized_format_and_the_fp8_cache_compile(capability):
    run = run_compiler("compiling", str(capability), "--quantized")
    assert run.returncode == 0, run.stderr[-4000:]
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    products = [each for each in compiled if each["name"] == "_product_kernel"]
    assert all(each["tensor_cores"] for each in products)
    assert any("*fp8e4nv" in each["types"] for each in products) == (capability >= 89)
    assert any("*u8" in each["types"] for each in compiled if each["name"] == "_attention_kernel")
    assert [each for each in compiled if each["shared_bytes"] > SHARED_BYTES[capability]] == []
    assert [each for each in compiled if each["stack_bytes"] > 1024 or not each["at_start"]] == []
