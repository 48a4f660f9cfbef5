"""What this machine's cores can do at most, and the speed to which that limits each workload.

python -m benchmarks.hardware
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from benchmarks.workloads import Workload
from model_runtime.startup.host import allowed_cores
from slotwise_kernels.cpu import llvm, simd
from slotwise_kernels.cpu.integer_sums import QUADS, X86Products, add_signed_quads
from slotwise_kernels.cpu.target import host
from slotwise_kernels.layers.spec import DecoderSpec

_SUMS = 16 if host().is_wide else 5  # independent ones, which hide an instruction's latency
_ROUNDS = 4_000_000
_READ_BYTES = 1 << 28  # by each core; far more than its caches hold
_INT8_BYTES = 1 + 2 / 64  # a weight, with its share of a scale


class Limits(NamedTuple):
    """Each is for all cores, in a second."""

    read_bytes: float
    byte_products: float
    attention_products: float  # on 16-bit integers where attention uses those, and else on floats
    float_products: float

    def __str__(self) -> str:
        return (
            f"{self.read_bytes / 1e9:.0f} GB/s of memory, {self.byte_products / 1e9:.0f} billion "
            f"multiply-adds a second on bytes, {self.attention_products / 1e9:.0f} billion on attention's "
            f"factors, and {self.float_products / 1e9:.0f} billion on floats"
        )


def _add_quads(builder: Any, total: Any, factor: Any) -> Any:
    if host().integer_path.startswith("avx"):
        return X86Products(builder, host()).add_quads(total, factor, builder.bitcast(total, QUADS))
    return add_signed_quads(builder, host(), total, factor, builder.bitcast(total, QUADS))


def _add_words(builder: Any, total: Any, factor: Any) -> Any:
    return X86Products(builder, host()).add_words(total, factor, total)


def _arithmetic(sum_type: Any, factor_type: Any, add: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, address: Any) -> None:
        factor = llvm.load(builder, address, factor_type)
        start = [llvm.load(builder, address, sum_type, 64 * index) for index in range(_SUMS)]
        sums = llvm.fold(builder, llvm.I64(_ROUNDS), start, lambda _, s: [add(builder, x, factor) for x in s])
        for index, total in enumerate(sums):
            llvm.store(builder, builder.add(address, llvm.I64(64 * index)), total)

    loop = simd.operation(types.void, types.int64)(emit)
    return numba.njit(nogil=True)(lambda address: loop(address))


def _read(address: int) -> None:
    """Four streams at once, as the kernels read weights."""
    quarter, total = _READ_BYTES // 4, simd.splat_int(0)
    for at in range(address, address + quarter, 64):
        total = total + simd.load_ints(at) + simd.load_ints(at + quarter)
        total = total + simd.load_ints(at + 2 * quarter) + simd.load_ints(at + 3 * quarter)
    simd.store_ints(address, total)


def measure() -> Limits:
    cores = allowed_cores()
    arrays = [np.full(_READ_BYTES, 0, np.uint8) for _ in range(cores)]

    def best_rate(function: Any, amount: int) -> float:
        seconds = []
        for _ in range(60):  # about a second, so that a passing load does not lower the limit
            began = time.perf_counter()
            list(pool.map(function, (array.ctypes.data for array in arrays)))
            seconds.append(time.perf_counter() - began)
        return cores * amount / min(seconds)

    floats = _arithmetic(llvm.FLOATS, llvm.FLOATS, lambda b, total, x: llvm.multiply_add(b, x, x, total))
    with ThreadPoolExecutor(cores) as pool:
        float_products = attention_products = best_rate(floats, _ROUNDS * _SUMS * 16)
        if host().multiplies_words:
            attention_products = best_rate(
                _arithmetic(llvm.INTS, llvm.INTS, _add_words), _ROUNDS * _SUMS * 32
            )
        return Limits(
            best_rate(numba.njit(nogil=True)(_read), _READ_BYTES),
            best_rate(_arithmetic(llvm.INTS, QUADS, _add_quads), _ROUNDS * _SUMS * 64),
            attention_products,
            float_products,
        )


def most_tokens_per_s(limits: Limits, spec: DecoderSpec, workload: Workload) -> float:
    """For a dense model in int8 with a 16-bit cache, without speculation."""
    layers = sum(math.prod(shape) for name, shape in spec.shapes().items() if name.startswith("layers."))
    weights = layers + spec.vocab_size * spec.hidden_size
    key_products = sum(mixer.num_heads * (kv.head_dim + kv.value_dim) for mixer, kv in spec.attention)
    key_bytes = sum(2 * kv.num_kv_heads * (kv.head_dim + kv.value_dim) for _, kv in spec.attention)

    def arithmetic_s(products: int, keys: float) -> float:
        return products / limits.byte_products + keys * key_products / limits.attention_products

    prompt, output, streams = workload.prompt_tokens, workload.output_tokens, workload.streams
    prompt_s = streams * prompt * arithmetic_s(layers, prompt / 2)
    keys = min(prompt + output / 2, workload.window * 15 / 16)  # a shift drops an eighth
    memory_s = (weights * _INT8_BYTES + streams * keys * key_bytes) / limits.read_bytes
    step_s = max(memory_s, streams * arithmetic_s(weights, keys))
    if output == 1:
        return prompt / prompt_s
    return 1 / step_s if streams == 1 else streams * output / (prompt_s + output * step_s)


if __name__ == "__main__":
    print(measure())
