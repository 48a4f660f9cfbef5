"""The inner loop of quantized matrix products, written as LLVM IR for each instruction set.

Sums within a group are exact integers, so every path and every tile height gives the same bits.
"""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from slotwise_kernels.cpu import llvm
from slotwise_kernels.cpu.formats import ACTIVATION_GROUP_BYTES, GROUP, INT4_GROUP, PANEL, SCALES_BYTES
from slotwise_kernels.cpu.llvm import FLOATS, I8, I16, I32, I64, INTS, SHORTS, filled
from slotwise_kernels.cpu.target import Target

TILE_SUMS = 4  # rows times panels: 8 of AVX2's 16 registers
_BURST = 16  # inputs for each turn of the innermost loop
_PREFETCH_BYTES = 1024
_PAIR_BYTES = ir.VectorType(I8, 2 * PANEL)
_PAIR_WORDS = ir.VectorType(I16, 2 * PANEL)


def emit_tile(
    builder: Any, target: Target, bits: int, num_rows: int, num_panels: int,
    weights: Any, activations: Any, num_groups: Any, out: Any, out_stride: Any, spacing: Any,
) -> None:  # fmt: skip
    """Multiply `num_rows` quantized rows by `num_panels` panels that lie `spacing` panels apart.

    A core reads four streams of memory about a quarter faster than one, and then best without software
    prefetching. That is what several panels are for.
    """
    span = GROUP if bits == 8 else INT4_GROUP  # inputs that share a weight scale
    span_bytes = PANEL * span * bits // 8
    group_bytes = GROUP // span * (span_bytes + SCALES_BYTES)
    row_stride = builder.mul(num_groups, I64(ACTIVATION_GROUP_BYTES))
    panel_stride = builder.mul(builder.mul(num_groups, I64(group_bytes)), spacing)
    places = list(itertools.product(range(num_panels), range(num_rows)))

    def add_group(group: Any, totals: list[Any]) -> list[Any]:
        rows = _spaced(
            builder, _advance(builder, activations, group, ACTIVATION_GROUP_BYTES), row_stride, num_rows
        )
        for part in range(GROUP // span):
            first = builder.add(
                _advance(builder, weights, group, group_bytes), I64(part * (span_bytes + SCALES_BYTES))
            )
            panels = _spaced(builder, first, panel_stride, num_panels)
            inputs = [builder.add(row, I64(2 * part * span)) for row in rows]
            sums = _span_sums(builder, target, bits, span, panels, inputs)
            for index, (panel, row) in enumerate(places):
                weight_scales = llvm.widen_bf16(
                    builder, llvm.load(builder, panels[panel], SHORTS, span_bytes)
                )
                row_scale = llvm.broadcast(builder, llvm.load(builder, rows[row], llvm.F32, 2 * GROUP))
                scales = builder.fmul(weight_scales, row_scale)
                totals[index] = llvm.multiply_add(
                    builder, builder.sitofp(sums[index], FLOATS), scales, totals[index]
                )
        return totals

    totals = _fold(builder, num_groups, [filled(FLOATS, 0)] * len(places), add_group)
    for (panel, row), total in zip(places, totals, strict=True):
        at = _advance(builder, _advance(builder, out, out_stride, row), spacing, 4 * PANEL * panel)
        llvm.store(builder, at, total)


def _span_sums(
    builder: Any, target: Target, bits: int, span: int, panels: list[Any], rows: list[Any]
) -> list[Any]:
    """Exact sums over `span` inputs, [panel][row]."""
    burst_bytes = PANEL * _BURST * bits // 8

    def sweep(sums: list[Any], add: Callable[[list[Any], list[Any], list[Any]], list[Any]]) -> list[Any]:
        def add_burst(burst: Any, sums: list[Any]) -> list[Any]:
            inputs = [_advance(builder, row, burst, 2 * _BURST) for row in rows]
            for index, panel in enumerate(panels):
                address, own = (
                    _advance(builder, panel, burst, burst_bytes),
                    slice(index * len(rows), (index + 1) * len(rows)),
                )
                if len(panels) == 1:
                    for line in range(0, burst_bytes + SCALES_BYTES, 64):
                        llvm.prefetch(builder, address, _PREFETCH_BYTES + line)
                for first in range(0, _BURST // 2, 2):
                    pairs = [_load_pair(builder, bits, address, pair) for pair in (first, first + 1)]
                    sums[own] = add(sums[own], pairs, [builder.add(row, I64(4 * first)) for row in inputs])
            return sums

        return _fold(builder, I64(span // _BURST), sums, add_burst)

    zeros = [filled(INTS, 0)] * (len(panels) * len(rows))
    if target.integer_path != "arm-dotprod":
        return sweep(zeros, lambda *work: _add_pairs(builder, target, *work))
    # The dot product takes bytes: one sweep for the activations' high halves, one for the low.
    high = sweep(zeros, lambda *work: _add_quads(builder, True, *work))
    shifted = [builder.shl(total, filled(INTS, 8)) for total in high]
    return sweep(shifted, lambda *work: _add_quads(builder, False, *work))


def _load_pair(builder: Any, bits: int, address: Any, pair: int) -> Any:
    """Two inputs' weights for 16 outputs, as int16 [16][2]."""
    if bits == 8:
        return builder.sext(llvm.load(builder, address, _PAIR_BYTES, 2 * PANEL * pair), _PAIR_WORDS)
    words = llvm.load(builder, address, _PAIR_WORDS, 4 * PANEL * (pair // 4))
    on_top = builder.shl(words, filled(_PAIR_WORDS, 12 - 4 * (pair % 4)))
    return builder.ashr(on_top, filled(_PAIR_WORDS, 12))


def _add_pairs(builder: Any, target: Target, sums: list[Any], pairs: list[Any], rows: list[Any]) -> list[Any]:
    sums = list(sums)
    for offset, weights in enumerate(pairs):
        for index, row in enumerate(rows):
            two_inputs = llvm.broadcast(builder, llvm.load(builder, row, I32, 4 * offset))
            sums[index] = _pair_dot(
                builder, target, sums[index], weights, builder.bitcast(two_inputs, _PAIR_WORDS)
            )
    return sums


def _pair_dot(builder: Any, target: Target, total: Any, weights: Any, inputs: Any) -> Any:
    # With VNNI, LLVM merges the x86 multiplication and the sum into vpdpwssd.
    if target.integer_path.startswith("avx"):
        wide_registers = target.integer_path.startswith("avx512")
        name = "llvm.x86.avx512.pmaddw.d.512" if wide_registers else "llvm.x86.avx2.pmadd.wd"
        registers = (
            llvm.split(builder, value, 1 if wide_registers else 2) for value in (total, weights, inputs)
        )
        sums = [
            _pinned(builder, builder.add(part, llvm.call(builder, name, part.type, *factors)))
            for part, *factors in zip(*registers, strict=True)
        ]
        return llvm.join(builder, sums)
    wide = ir.VectorType(I32, 2 * PANEL)
    product = builder.mul(builder.sext(weights, wide), builder.sext(inputs, wide))
    even, odd = (llvm.shuffle(builder, product, range(first, 2 * PANEL, 2)) for first in (0, 1))
    return builder.add(total, builder.add(even, odd))


def _pinned(builder: Any, register: Any) -> Any:
    """Hide an x86 register's origin. Otherwise LLVM regroups the sums into trees, which spill."""
    return builder.asm(
        ir.FunctionType(register.type, [register.type]), "", "=v,0", [register], side_effect=True
    )


def _add_quads(builder: Any, high: bool, sums: list[Any], pairs: list[Any], rows: list[Any]) -> list[Any]:
    first, second = (builder.bitcast(builder.trunc(pair, _PAIR_BYTES), SHORTS) for pair in pairs)
    zipped = llvm.shuffle(
        builder, first, [lane + side for lane in range(PANEL) for side in (0, PANEL)], second
    )
    quads = llvm.split(builder, builder.bitcast(zipped, ir.VectorType(I8, 4 * PANEL)), 4)  # [4][4 outputs][4]
    four_words = ir.VectorType(I16, 4)
    results = []
    for total, row in zip(sums, rows, strict=True):
        words = llvm.load(builder, row, four_words)
        if high:  # rounded, since the low byte counts as signed
            words = builder.ashr(builder.add(words, filled(four_words, 128)), filled(four_words, 8))
        inputs = llvm.shuffle(builder, builder.trunc(words, ir.VectorType(I8, 4)), [0, 1, 2, 3] * 4)
        parts = zip(llvm.split(builder, total, 4), quads, strict=True)
        results.append(llvm.join(builder, [signed_dot(builder, part, quad, inputs) for part, quad in parts]))
    return results


def signed_dot(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    return llvm.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, inputs)


def _advance(builder: Any, address: Any, index: Any, stride_bytes: int) -> Any:
    return builder.add(address, builder.mul(index, I64(stride_bytes)))


def _spaced(builder: Any, first: Any, stride: Any, count: int) -> list[Any]:
    return [_advance(builder, first, stride, index) for index in range(count)]


def _fold(
    builder: Any, count: Any, initial: list[Any], step: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """A loop that runs `count` times, at least once, and carries values in registers."""
    entry, body = builder.block, builder.append_basic_block("fold")
    builder.branch(body)
    builder.position_at_end(body)
    index, *carried = [builder.phi(value.type) for value in (I64(0), *initial)]
    results = step(index, list(carried))
    following = builder.add(index, I64(1))
    for phi, before, after in zip((index, *carried), (I64(0), *initial), (following, *results), strict=True):
        phi.add_incoming(before, entry)
        phi.add_incoming(after, builder.block)
    done = builder.append_basic_block("folded")
    builder.cbranch(builder.icmp_signed("<", following, count), body, done)
    builder.position_at_end(done)
    return results
