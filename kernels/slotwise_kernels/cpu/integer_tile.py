"""The inner loop of quantized matrix products, written as LLVM IR for each instruction set.

Sums within a group are exact integers, so every path and every tile height gives the same bits.
"""

import itertools
from collections.abc import Iterator
from typing import Any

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
from slotwise_kernels.cpu.integer_sums import QUAD_BYTES, QUADS, X86Products, add_signed_quads
from slotwise_kernels.cpu.llvm import FLOATS, I32, I64, INTS, SHORTS, advance, filled, fold, spaced
from slotwise_kernels.cpu.target import Target

TILE_SUMS = 4  # rows times panels: 8 of AVX2's 16 registers
WIDE_ROWS = 8  # by two panels: the sums take half of AVX-512's 32 registers, and the totals most of the rest


def emit_tile(
    builder: Any, target: Target, bits: int, num_rows: int, num_panels: int,
    weights: Any, activations: Any, num_groups: Any, out: Any, out_stride: Any, spacing: Any,
    ahead: Any = None,
) -> None:  # fmt: skip
    """Multiply `num_rows` quantized rows by `num_panels` panels that lie `spacing` panels apart.

    Several panels are read at once because a core reads four streams of memory about a quarter faster than
    one. `ahead` is a panel to prefetch in place of their own next bytes, so that memory is read while panels
    that are already in the cache are multiplied.
    """
    span = GROUP if bits == 8 else INT4_GROUP  # inputs that share a weight scale
    span_bytes = PANEL * span * bits // 8
    group_bytes = GROUP // span * (span_bytes + SCALES_BYTES)
    row_stride = builder.mul(num_groups, I64(ACTIVATION_GROUP_BYTES))
    panel_stride = builder.mul(builder.mul(num_groups, I64(group_bytes)), spacing)
    places = list(itertools.product(range(num_panels), range(num_rows)))
    arithmetic = (_X86Sums if target.integer_path.startswith("avx") else _SignedSums)(builder, target, bits)
    distance = target.prefetch_distance(num_panels)

    def span_sums(panels: list[Any], rows: list[Any], part: int, later: Any) -> list[Any]:
        start = INT8_START if bits == 8 else INT4_STARTS + 4 * part
        starts = [llvm.broadcast(builder, llvm.load(builder, rows[row], I32, start)) for _, row in places]
        sums = [arithmetic.begin(value) for value in starts]
        fetched = [later] if later else [builder.add(each, I64(distance)) for each in panels if distance]
        streams = [
            _quads(builder, bits, panel, span_bytes, each, target.stream_locality)
            for panel, each in itertools.zip_longest(panels, fetched)
        ]
        for first in range(part * span, (part + 1) * span, 4):
            quads: dict[int, Any] = {}
            for row, address in enumerate(rows):
                inputs = builder.bitcast(
                    llvm.broadcast(builder, llvm.load(builder, address, I32, first)), QUADS
                )
                for panel, stream in enumerate(streams):
                    if not row:
                        quads[panel] = next(stream)
                    index = panel * num_rows + row
                    sums[index] = arithmetic.add(sums[index], quads[panel], inputs)
        return [arithmetic.finish(*pair) for pair in zip(sums, starts, strict=True)]

    def add_group(group: Any, totals: list[Any]) -> list[Any]:
        rows = spaced(
            builder, advance(builder, activations, group, ACTIVATION_GROUP_BYTES), row_stride, num_rows
        )
        for part in range(GROUP // span):
            first = builder.add(
                advance(builder, weights, group, group_bytes), I64(part * (span_bytes + SCALES_BYTES))
            )
            panels = spaced(builder, first, panel_stride, num_panels)
            sums = span_sums(panels, rows, part, ahead and builder.add(ahead, builder.sub(first, weights)))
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

    totals = fold(builder, num_groups, [filled(FLOATS, 0)] * len(places), add_group)
    for (panel, row), total in zip(places, totals, strict=True):
        at = advance(builder, advance(builder, out, out_stride, row), spacing, 4 * PANEL * panel)
        llvm.store(builder, at, total)


def _quads(
    builder: Any, bits: int, address: Any, size_bytes: int, fetched: Any, locality: int
) -> Iterator[Any]:
    """Unsigned weights [16 outputs][4 inputs]. Each is loaded only when asked for, to spare registers."""
    if fetched:
        llvm.prefetch(builder, fetched, size_bytes, locality)
    for offset in range(0, size_bytes, QUAD_BYTES):
        if fetched:
            llvm.prefetch(builder, fetched, offset, locality)
        packed = llvm.load(builder, address, QUADS, offset)
        if bits == 8:
            yield packed
        else:
            yield builder.and_(packed, filled(QUADS, 15))
            yield builder.lshr(packed, filled(QUADS, 4))


class _X86Sums:
    """x86 multiplies unsigned bytes by signed ones. A sum's `start` takes the weights' offset out again."""

    def __init__(self, builder: Any, target: Target, bits: int) -> None:
        self._x86 = X86Products(builder, target)
        self._short = bits == 4 and not self._x86.has_vnni  # a whole span of these fits 16 bits

    def begin(self, start: Any) -> Any:
        return None if self._short else start

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        return (self._x86.add_pairs if self._short else self._x86.add_quads)(total, weights, inputs)

    def finish(self, total: Any, start: Any) -> Any:
        return self._x86.add_widened(start, total) if self._short else total


class _SignedSums:
    """On other processors both factors are signed, so the weights' offset is subtracted first."""

    def __init__(self, builder: Any, target: Target, bits: int) -> None:
        self._builder, self._target = builder, target
        self._offset = filled(QUADS, 1 << bits - 1)

    def begin(self, start: Any) -> Any:
        return filled(INTS, 0)

    def add(self, total: Any, weights: Any, inputs: Any) -> Any:
        signed = self._builder.sub(weights, self._offset)
        return add_signed_quads(self._builder, self._target, total, signed, inputs)

    def finish(self, total: Any, start: Any) -> Any:
        return total
