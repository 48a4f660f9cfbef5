"""The inner loop of quantized matrix products, written as LLVM IR for each instruction set.

Sums within a group are exact integers, so every path and every tile height gives the same bits.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from slotwise_kernels.cpu import llvm
from slotwise_kernels.cpu.formats import (
    ACTIVATION_GROUP_BYTES,
    ACTIVATION_SCALE,
    GROUP,
    INT4_GROUP,
    INT4_STARTS,
    INT8_START,
    PANEL,
    SCALES_BYTES,
)
from slotwise_kernels.cpu.llvm import FLOATS, I8, I16, I32, I64, INTS, SHORTS, filled
from slotwise_kernels.cpu.target import Target

TILE_SUMS = 4  # rows times panels: 8 of AVX2's 16 registers
_PREFETCH_BYTES = 2048
_QUAD_BYTES = 4 * PANEL  # four inputs' weights for a panel's outputs
_QUADS = ir.VectorType(I8, _QUAD_BYTES)


def emit_tile(
    builder: Any, target: Target, bits: int, num_rows: int, num_panels: int,
    weights: Any, activations: Any, num_groups: Any, out: Any, out_stride: Any, spacing: Any,
) -> None:  # fmt: skip
    """Multiply `num_rows` quantized rows by `num_panels` panels that lie `spacing` panels apart.

    Several panels are read at once because a core reads four streams of memory about a quarter faster than
    one. Software prefetching slows that down, so it is used for a single panel only.
    """
    span = GROUP if bits == 8 else INT4_GROUP  # inputs that share a weight scale
    span_bytes = PANEL * span * bits // 8
    group_bytes = GROUP // span * (span_bytes + SCALES_BYTES)
    row_stride = builder.mul(num_groups, I64(ACTIVATION_GROUP_BYTES))
    panel_stride = builder.mul(builder.mul(num_groups, I64(group_bytes)), spacing)
    places = list(itertools.product(range(num_panels), range(num_rows)))
    arithmetic = (_X86Sums if target.integer_path.startswith("avx") else _SignedSums)(builder, target, bits)

    def span_sums(panels: list[Any], rows: list[Any], part: int) -> list[Any]:
        start = INT8_START if bits == 8 else INT4_STARTS + 4 * part
        starts = [llvm.broadcast(builder, llvm.load(builder, rows[row], I32, start)) for _, row in places]
        sums = [arithmetic.begin(value) for value in starts]
        streams = [_quads(builder, bits, panel, span_bytes, prefetch=num_panels == 1) for panel in panels]
        for first in range(part * span, (part + 1) * span, 4):
            for panel, stream in enumerate(streams):
                quads = next(stream)
                for row, address in enumerate(rows):
                    inputs = llvm.broadcast(builder, llvm.load(builder, address, I32, first))
                    index = panel * num_rows + row
                    sums[index] = arithmetic.add(sums[index], quads, builder.bitcast(inputs, _QUADS))
        return [arithmetic.finish(*pair) for pair in zip(sums, starts, strict=True)]

    def add_group(group: Any, totals: list[Any]) -> list[Any]:
        rows = _spaced(
            builder, _advance(builder, activations, group, ACTIVATION_GROUP_BYTES), row_stride, num_rows
        )
        for part in range(GROUP // span):
            first = builder.add(
                _advance(builder, weights, group, group_bytes), I64(part * (span_bytes + SCALES_BYTES))
            )
            panels = _spaced(builder, first, panel_stride, num_panels)
            sums = span_sums(panels, rows, part)
            for index, (panel, row) in enumerate(places):
                weight_scales = llvm.widen_bf16(
                    builder, llvm.load(builder, panels[panel], SHORTS, span_bytes)
                )
                row_scale = llvm.broadcast(builder, llvm.load(builder, rows[row], llvm.F32, ACTIVATION_SCALE))
                scales = builder.fmul(weight_scales, row_scale)
                totals[index] = llvm.multiply_add(
                    builder, builder.sitofp(sums[index], FLOATS), scales, totals[index]
                )
        return totals

    totals = _fold(builder, num_groups, [filled(FLOATS, 0)] * len(places), add_group)
    for (panel, row), total in zip(places, totals, strict=True):
        at = _advance(builder, _advance(builder, out, out_stride, row), spacing, 4 * PANEL * panel)
        llvm.store(builder, at, total)


def _quads(builder: Any, bits: int, address: Any, size_bytes: int, *, prefetch: bool) -> Iterator[Any]:
    """Unsigned weights [16 outputs][4 inputs]. Each is loaded only when asked for, to spare registers."""
    if prefetch:
        llvm.prefetch(builder, address, _PREFETCH_BYTES + size_bytes)
    for offset in range(0, size_bytes, _QUAD_BYTES):
        if prefetch:
            llvm.prefetch(builder, address, _PREFETCH_BYTES + offset)
        packed = llvm.load(builder, address, _QUADS, offset)
        if bits == 8:
            yield packed
        else:
            yield builder.and_(packed, filled(_QUADS, 15))
            yield builder.lshr(packed, filled(_QUADS, 4))


class _X86Sums:
    """x86 multiplies unsigned bytes by signed ones. A sum's `start` takes the weights' offset out again."""

    def __init__(self, builder: Any, target: Target, bits: int) -> None:
        self._builder, self._vnni = builder, target.integer_path.endswith("vnni")
        self._wide = target.integer_path.startswith("avx512")
        self._short = bits == 4 and not self._vnni  # a whole span of these fits 16 bits

    def begin(self, start: Any) -> Any:
        return None if self._short else start

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        return self._by_register(self._add, total, weights, inputs)

    def finish(self, total: Any, start: Any) -> Any:
        return self._by_register(self._add_widened, start, total) if self._short else total

    def _add(self, total: Any, weights: Any, inputs: Any) -> Any:
        builder = self._builder
        if self._vnni:
            name = f"llvm.x86.avx512.vpdpbusd.{512 if self._wide else 256}"
            factors = (builder.bitcast(factor, total.type) for factor in (weights, inputs))
            return llvm.call(builder, name, total.type, total, *factors)
        name = "llvm.x86.avx512.pmaddubs.w.512" if self._wide else "llvm.x86.avx2.pmadd.ub.sw"
        pairs = llvm.call(builder, name, ir.VectorType(I16, weights.type.count // 2), weights, inputs)
        if not self._short:
            return self._add_widened(total, pairs)
        return pairs if total is None else builder.add(total, pairs)

    def _add_widened(self, total: Any, pairs: Any) -> Any:
        name = "llvm.x86.avx512.pmaddw.d.512" if self._wide else "llvm.x86.avx2.pmadd.wd"
        return self._builder.add(
            total, llvm.call(self._builder, name, total.type, pairs, filled(pairs.type, 1))
        )

    def _by_register(self, emit: Callable[..., Any], *values: Any) -> Any:
        builder, count = self._builder, 1 if self._wide else 2
        parts = ([None] * count if value is None else llvm.split(builder, value, count) for value in values)
        return llvm.join(builder, [_opaque(builder, emit(*each)) for each in zip(*parts, strict=True)])


def _opaque(builder: Any, register: Any) -> Any:
    """Hide an x86 register's origin. Otherwise LLVM regroups the sums into trees, which spill."""
    return builder.asm(
        ir.FunctionType(register.type, [register.type]), "", "=v,0", [register], side_effect=True
    )


class _SignedSums:
    """On other processors both factors are signed, so the weights' offset is subtracted first."""

    def __init__(self, builder: Any, target: Target, bits: int) -> None:
        self._builder, self._has_dot = builder, target.integer_path == "arm-dotprod"
        self._offset = filled(_QUADS, 1 << bits - 1)

    def begin(self, start: Any) -> Any:
        return filled(INTS, 0)

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        builder = self._builder
        signed = builder.sub(weights, self._offset)
        if self._has_dot:
            parts = (llvm.split(builder, value, 4) for value in (total, signed, inputs))
            return llvm.join(builder, [signed_dot(builder, *each) for each in zip(*parts, strict=True)])
        words = ir.VectorType(I16, _QUAD_BYTES)
        products = builder.mul(builder.sext(signed, words), builder.sext(inputs, words))
        pairs = builder.sext(_add_neighbours(builder, products), ir.VectorType(I32, 2 * PANEL))
        return builder.add(total, _add_neighbours(builder, pairs))

    def finish(self, total: Any, start: Any) -> Any:
        return total


def signed_dot(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    return llvm.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, inputs)


def _add_neighbours(builder: Any, vector: Any) -> Any:
    return builder.add(
        *(llvm.shuffle(builder, vector, range(first, vector.type.count, 2)) for first in (0, 1))
    )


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
