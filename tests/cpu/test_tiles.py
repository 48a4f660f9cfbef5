"""Tiles of attention and of float products: run where this processor can, else compiled."""

import ctypes
import inspect
import re
from functools import partial

import llvmlite.binding as binding
import numba
import numpy as np
import pytest
import torch
from llvmlite import ir

from slotwise_kernels.cpu import int16_cache, llvm, simd
from slotwise_kernels.cpu.attention_tile import emit_score, emit_sum_values
from slotwise_kernels.cpu.float_tile import emit_panels
from slotwise_kernels.cpu.formats import BF16, FP16, FP32, INT16
from slotwise_kernels.cpu.packing import pack_panels
from slotwise_kernels.cpu.target import Target, host
from slotwise_kernels.cpu.tile import Tile

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"
BLOCKS, ROW_FLOATS = 7, 1024
each_product = pytest.mark.parametrize("product", [emit_score, emit_sum_values], ids=["score", "sum_values"])


class OtherWidth(Target):
    """This processor's instructions, in the tile of the other kind of processor."""

    is_wide = not host().is_wide


def tile_module(target, product, rows, dtype):
    module = ir.Module()
    arguments = [llvm.I64] * (len(inspect.signature(product).parameters) - 1)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    product(Tile(builder, target, rows, dtype), *function.args)
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return parsed


def run_tile(target, product, rows, dtype, *arguments):
    features = binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_default_triple().create_target_machine(features=features, jit=True)
    engine = binding.create_mcjit_compiler(tile_module(target, product, rows, dtype), machine)
    engine.finalize_object()
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(engine.get_function_address("tile"))(
        *arguments
    )


def multiply(product, dtype, rows, size, blocks):
    """Run both widths of tile, which must agree. Row r starts at rows[r, 1], after its scale."""
    if dtype == INT16 and not host().multiplies_words:
        pytest.skip("this processor keeps float16")
    table = np.array([block.ctypes.data + int16_cache.SCALES_BYTES * (dtype == INT16) for block in blocks])
    tables = [table.ctypes.data] * (2 if product is emit_score else 1)
    results = []
    for target in host(), OtherWidth(host().triple, host().features):
        results.append(out := np.zeros((len(rows), ROW_FLOATS), "f"))
        given = rows.ctypes.data + 4, rows.strides[0], size, *tables, len(blocks)
        run_tile(target, product, len(rows), dtype, *given, out.ctypes.data, out.strides[0])
    np.testing.assert_array_equal(*results)
    return results[0]


def as_rows(matrix):
    rows = np.full((len(matrix), ROW_FLOATS), np.nan, "f")  # what lies beyond a row must not count
    rows[:, 1 : 1 + matrix.shape[1]] = matrix
    return rows


write_keys = numba.njit(lambda *arguments: int16_cache.write_keys(*arguments))
write_values = numba.njit(lambda *arguments: int16_cache.write_values(*arguments))
round_query = numba.njit(lambda *arguments: int16_cache.round_query(*arguments))


@numba.njit
def round_weights(weights, count, total):
    int16_cache.choose_weights_scale(weights, total)
    int16_cache.round_weights(weights, count)


def int16_blocks(write, vectors):
    """Blocks that held other bytes before."""
    size = vectors.shape[1]
    blocks = np.full((len(vectors) // 16, int16_cache.part_bytes(-(-size // 16) * 16)), 0x7F, np.uint8)
    for token, row in enumerate(as_rows(vectors)):
        write(
            row.ctypes.data + 4, size, token % 16, blocks[token // 16].ctypes.data + int16_cache.SCALES_BYTES
        )
    return blocks


def hard_vectors(count, size):
    """The first have the largest products that their scales allow; the others have every magnitude."""
    rng = np.random.default_rng(count)
    vectors = rng.standard_cauchy((count, size)) * 10.0 ** rng.integers(-6, 3, (count, 1))
    vectors[:5] = np.ones(size), -np.ones(size), np.eye(size)[-1], -np.eye(size)[-1], np.zeros(size)
    return vectors.astype("f")


@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize("height", [1, 6])
def test_float_products_equal_numpy_s(dtype, height):
    rng, size, stored = np.random.default_rng(0), 80, "f2" if dtype == FP16 else "f4"
    queries, weights = rng.normal(size=(height, size)), rng.random((height, 16 * BLOCKS))
    cached = rng.normal(size=(16 * BLOCKS, size)).astype(stored)
    keys = cached.reshape(BLOCKS, 16, size).swapaxes(1, 2).copy()
    values = cached.reshape(BLOCKS, 16, -1, 16).swapaxes(1, 2).copy()
    scores = multiply(emit_score, dtype, as_rows(queries), size, keys)
    np.testing.assert_allclose(scores[:, : 16 * BLOCKS], queries @ cached.T, atol=1e-4)
    sums = multiply(emit_sum_values, dtype, as_rows(weights), size, values)
    np.testing.assert_allclose(sums[:, :size], weights @ cached, atol=1e-4)


@pytest.mark.parametrize(("dtype", "name"), [(FP32, "fp32"), (BF16, "bf16")])
@pytest.mark.parametrize("height", [1, 6])
def test_four_panels_at_once_give_the_same_right_sums_as_one_at_a_time(dtype, name, height):
    rng = np.random.default_rng(0)
    matrix, rows = (
        torch.from_numpy(rng.normal(size=(64, 128))).bfloat16().float(),
        rng.random((height, 128), "f"),
    )
    panels, results = pack_panels(matrix, name).reshape(4, -1), np.zeros((2, height, 64), "f")
    for width, out in zip((1, 4), results, strict=True):
        for first in range(0, 4, width):
            given = rows.ctypes.data, rows.strides[0], panels[first].ctypes.data, 128
            target = out[:, 16 * first :].ctypes.data, out.strides[0]
            run_tile(host(), partial(emit_panels, width), height, dtype, *given, *target, 0, 0)
    np.testing.assert_allclose(results[0], rows @ matrix.numpy().T, atol=1e-4)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("size", [1, 21, 64, 512])
def test_16_bit_scores_are_near_the_true_ones_and_never_overflow(size):
    queries, keys = hard_vectors(6, size), hard_vectors(16 * BLOCKS, size)
    rows = as_rows(queries)
    for row in rows:
        round_query(row.ctypes.data + 4, size)
    scores = multiply(emit_score, INT16, rows, size, int16_blocks(write_keys, keys))[:, : len(keys)]
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(keys, axis=1))
    # Each factor's error is at most half a level in each dimension.
    assert (np.abs(scores - queries.astype("d") @ keys.T) <= size**0.5 / 32000 * lengths).all()


@pytest.mark.parametrize("size", [1, 21, 64, 512])
@pytest.mark.parametrize("alike", [False, True])
def test_16_bit_sums_of_values_are_near_the_true_ones_and_never_overflow(size, alike):
    values = np.full((256, size), -65504, "f") if alike else hard_vectors(256, size)
    weights, blocks = np.abs(hard_vectors(6, 256)), int16_blocks(write_values, values)
    scaled = weights * blocks[:, : int16_cache.SCALES_BYTES].view("f").ravel()
    rows = as_rows(scaled)
    for row, total in zip(rows, scaled.sum(axis=1), strict=True):
        round_weights(row.ctypes.data + 4, 16, total)
    sums = multiply(emit_sum_values, INT16, rows, size, blocks)[:, :size]
    largest = weights @ np.abs(values).max(axis=1, keepdims=True)
    assert (np.abs(sums - weights.astype("d") @ values) <= 130 / 32000 * largest + 1e-15).all()


def test_the_rough_exponential_keeps_its_bound_and_its_special_values():
    rough_exp = numba.njit(lambda at: simd.store(at, simd.rough_exp(simd.load(at))))
    given = np.concatenate([np.linspace(-44, 0, 4092), [-44.1, -1e30, -np.inf, np.nan]]).astype("f")
    results = given.copy()
    for vector in results.reshape(-1, 16):
        rough_exp(vector.ctypes.data)
    np.testing.assert_allclose(results[:-4], np.exp(given[:-4].astype("d")), rtol=4e-6)
    np.testing.assert_array_equal(results[-5:], [1, 0, 0, 0, np.nan])


def inner_loop(triple, cpu, features, product, dtype, instruction):
    """The instructions of the stretch without branches that has the most of `instruction`."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    assembly = machine.emit_assembly(tile_module(Target.parse(triple, features), product, 6, dtype))
    stretch = max(
        re.split(r"\n\.LBB|\n\t(?:j\w+|b\.\w+)\t", assembly), key=lambda text: text.count(instruction)
    )
    return re.findall(r"\n\t([a-z{].*)", stretch)


@each_product
@pytest.mark.parametrize(
    ("cpu", "features", "instruction", "most"),
    [
        ("znver3", AVX2, "vpmaddwd", 0.8),
        ("alderlake", f"{AVX2},+avxvnni", "vpdpwssd", 0.55),
        ("skylake-avx512", AVX512, "vpmaddwd", 0.85),
        ("sapphirerapids", f"{AVX512},+avx512vnni", "vpdpwssd", 0.55),
        ("znver4", f"{AVX512},+avx512vnni", "vpdpwssd", 0.55),
    ],
)
def test_on_each_x86_a_16_bit_product_takes_fewer_instructions_than_a_float_one(
    product, cpu, features, instruction, most
):
    words = inner_loop(X86, cpu, features, product, INT16, instruction)
    floats = inner_loop(X86, cpu, features, product, FP16, "vfmadd")
    for_a_word = len(words) / (2 * sum(instruction in line for line in words))
    for_a_float = len(floats) / sum("vfmadd" in line for line in floats)
    assert for_a_word <= most * for_a_float
    assert any("zmm" in line for line in words) == ("avx512" in features)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "product", "instruction", "count"),
    [
        (ARM, "neoverse-n1", "+neon", emit_score, "fmla", 24),
        (ARM, "neoverse-n1", "+neon", emit_sum_values, "fmla", 24),
        (ARM, "neoverse-n1", "+neon", partial(emit_panels, 1), "fmla", 96),
        (X86, "skylake-avx512", AVX512, partial(emit_panels, 4), "vfmadd", 24),
    ],
)
def test_float_sums_stay_in_registers(triple, cpu, features, product, instruction, count):
    loop = inner_loop(triple, cpu, features, product, FP32, instruction)
    assert sum(instruction in line for line in loop) == count
    assert not any(re.search(r"q\d+, \[sp|zmm.*%rsp|%rsp.*zmm", line) for line in loop)
