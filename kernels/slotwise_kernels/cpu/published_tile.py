"""The inner loop of products with published weights, written as LLVM IR for one `Layout`.

Sums within a span are exact integers, so every tile height gives the same bits.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from llvmlite import ir

from slotwise_kernels.cpu import llvm
from slotwise_kernels.cpu.formats import (
    GROUP,
    PANEL,
    PLAIN_GROUP,
    PLAIN_GROUP_BYTES,
    PLAIN_SCALES,
    PLAIN_SUMS_16,
    PLAIN_SUMS_32,
)
from slotwise_kernels.cpu.integer_sums import QUAD_BYTES, QUADS, SignedSums, X86Sums
from slotwise_kernels.cpu.llvm import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    SHORTS,
    advance,
    filled,
    fold,
    spaced,
)
from slotwise_kernels.cpu.published_layout import Layout
from slotwise_kernels.cpu.target import Target
from slotwise_kernels.layers.quantized import FP4_LEVELS, Role

_WORDS = ir.VectorType(I16, QUAD_BYTES // 2)
# Doubled, FP4's levels are integers. This makes them unsigned too.
_FP4_ZERO = 12


class _Piece:
    """Reads 64 inputs of one panel."""

    def __init__(
        self, builder: Any, target: Target, layout: Layout, address: Any, header: dict[int, Any]
    ) -> None:
        self._builder, self._target, self._layout = builder, target, layout
        self._address, self._header = address, header

    def quad(self, index: int) -> Any:
        """Unsigned bytes [16 outputs][4 inputs]."""
        builder, bits = self._builder, self._layout.bits
        if bits == 8:
            return llvm.load(builder, self._address, QUADS, index * QUAD_BYTES)
        codes = self._field(index // 2, 4 * (index % 2), 0, 4)
        if bits > 4:
            vector, place = divmod(index * (bits - 4), 8)
            codes = builder.or_(codes, self._field(8 + vector, place, 4, bits - 4))
        return _fp4_levels(builder, self._target, codes) if self._layout.floating else codes

    def scale_and_offset(self, first: int) -> tuple[Any, Any]:
        """From input `first` on, a weight is its byte in `quad` times the scale, plus the offset."""
        builder, layout = self._builder, self._layout
        scale, zeros, mins = (self._product(role, first) for role in ("scale", "zero", "min"))
        if layout.floating:
            scale = builder.fmul(scale, filled(FLOATS, 0.5))
        zero = _FP4_ZERO if layout.floating else layout.zero
        if zeros is None and not zero and mins is not None:
            return scale, mins
        offset = builder.fmul(scale, filled(FLOATS, -zero) if zeros is None else builder.fneg(zeros))
        return scale, offset if mins is None else builder.fadd(offset, mins)

    def _field(self, vector: int, place: int, to_place: int, bits: int) -> Any:
        """Some bits of each byte, moved. x86 cannot shift bytes, so this shifts words and then masks."""
        builder = self._builder
        words = llvm.load(builder, self._address, _WORDS, vector * QUAD_BYTES)
        if place != to_place:
            shift = builder.lshr if place > to_place else builder.shl
            words = shift(words, filled(_WORDS, abs(place - to_place)))
        return builder.and_(builder.bitcast(words, QUADS), filled(QUADS, (1 << bits) - 1 << to_place))

    def _product(self, role: Role, first: int) -> Any:
        values, offset = [], self._layout.code_bytes
        for index, factor in enumerate(self._layout.factors):
            at = offset + first // factor.group * factor.vector_bytes
            if factor.role == role:
                wide = factor.group > GROUP
                values.append(
                    self._header[index]
                    if wide
                    else _load(self._builder, self._target, self._address, at, factor.dtype)
                )
            offset += factor.vector_bytes * (GROUP // factor.group)
        return reduce(self._builder.fmul, values) if values else None


def _load(builder: Any, target: Target, address: Any, offset: int, dtype: str) -> Any:
    """16 values of a factor, as floats."""
    if dtype in ("int8", "uint8"):
        extend = builder.sext if dtype == "int8" else builder.zext
        return builder.sitofp(
            extend(llvm.load(builder, address, ir.VectorType(I8, PANEL), offset), INTS), FLOATS
        )
    if dtype == "float32":
        return llvm.load(builder, address, FLOATS, offset)
    shorts = llvm.load(builder, address, SHORTS, offset)
    if dtype == "bfloat16":
        return llvm.widen_bf16(builder, shorts)
    return llvm.widen_f16(builder, shorts, target.converts_halves)


def _fp4_levels(builder: Any, target: Target, codes: Any) -> Any:
    if target.integer_path.startswith("avx"):
        wide = target.integer_path.startswith("avx512")
        name = "llvm.x86.avx512.pshuf.b.512" if wide else "llvm.x86.avx2.pshuf.b"
        parts = llvm.split(builder, codes, 1 if wide else 2)
        levels = [int(2 * level) + _FP4_ZERO for level in FP4_LEVELS]
        table = ir.Constant(parts[0].type, levels * (parts[0].type.count // 16))
        return llvm.join(builder, [llvm.call(builder, name, part.type, table, part) for part in parts])

    def beyond(value: Any, limit: int) -> Any:
        is_over = builder.icmp_signed(">", value, filled(QUADS, limit))
        return builder.select(is_over, builder.sub(value, filled(QUADS, limit)), filled(QUADS, 0))

    # 0 to 7 become 0, 1, 2, 3, 4, 6, 8 and 12.
    low = builder.and_(codes, filled(QUADS, 7))
    size = reduce(builder.add, (low, beyond(low, 4), beyond(low, 6), beyond(low, 6)))
    signed = builder.select(builder.icmp_signed(">", codes, filled(QUADS, 7)), builder.neg(size), size)
    return builder.add(signed, filled(QUADS, _FP4_ZERO))


def _fold_pieces(
    builder: Any, target: Target, layout: Layout, panels: list[Any], num_groups: Any, initial: list[Any],
    step: Callable[[Any, list[_Piece], list[Any]], list[Any]],
) -> list[Any]:  # fmt: skip
    """Call `step(group, each panel's piece, carried values)` for each 64 inputs."""
    per_block = layout.block // GROUP

    def read_header(start: Any) -> Iterator[tuple[int, Any]]:
        offset = 0
        for index, factor in enumerate(layout.factors):
            if factor.group > GROUP:
                yield index, _load(builder, target, start, offset, factor.dtype)
                offset += factor.vector_bytes

    def add_block(block: Any, carried: list[Any]) -> list[Any]:
        starts = [advance(builder, panel, block, layout.block_bytes) for panel in panels]
        headers = [dict(read_header(start)) for start in starts]

        def add_piece(number: Any, carried: list[Any]) -> list[Any]:
            offset = advance(builder, I64(layout.header_bytes), number, layout.piece_bytes)
            addresses = [builder.add(start, offset) for start in starts]
            if distance := target.prefetch_distance(len(panels)):
                for line in range(0, layout.piece_bytes + layout.header_bytes // per_block, 64):
                    for address in addresses:
                        llvm.prefetch(builder, address, distance + line, target.stream_locality)
            pieces = [_Piece(builder, target, layout, *each) for each in zip(addresses, headers, strict=True)]
            return step(advance(builder, number, block, per_block), pieces, carried)

        return (
            add_piece(I64(0), carried)
            if per_block == 1
            else fold(builder, I64(per_block), carried, add_piece)
        )

    return fold(builder, builder.udiv(num_groups, I64(per_block)), initial, add_block)


def _span(layout: Layout) -> int:
    """The inputs over which no scale changes, of weights or of activations."""
    return min(PLAIN_GROUP, *(factor.group for factor in layout.factors))


def emit_tile(
    builder: Any, target: Target, layout: Layout, num_rows: int, num_panels: int,
    weights: Any, activations: Any, num_groups: Any, out: Any, step: Any,
) -> None:  # fmt: skip
    """Multiply several rows by one panel, or one row by several panels.

    `step` is the bytes between the rows of `out`, or the number of panels from one to the next.
    """
    span, largest = _span(layout), 2 * _FP4_ZERO if layout.floating else (1 << layout.bits) - 1
    row_stride = builder.mul(num_groups, I64(PLAIN_GROUP_BYTES))
    panel_bytes = builder.mul(builder.udiv(num_groups, I64(layout.block // GROUP)), I64(layout.block_bytes))

    def add_piece(group: Any, pieces: list[_Piece], totals: list[Any]) -> list[Any]:
        rows = spaced(builder, advance(builder, activations, group, PLAIN_GROUP_BYTES), row_stride, num_rows)

        def scalar(row: Any, kind: Any, offset: int) -> Any:
            return llvm.broadcast(builder, llvm.load(builder, row, kind, offset))

        for first, (panel, piece) in itertools.product(range(0, GROUP, span), enumerate(pieces)):
            sums = (X86Sums if target.integer_path.startswith("avx") else SignedSums)(
                builder, target, largest
            )
            for at in range(first, first + span, 4):
                sums.add(piece.quad(at // 4), (builder.bitcast(scalar(row, I32, at), QUADS) for row in rows))
            scale, offset = piece.scale_and_offset(first)
            if sums.bias:
                offset = llvm.multiply_add(builder, scale, filled(FLOATS, sums.bias), offset)
            for index, (row, total) in enumerate(zip(rows, sums.totals(), strict=True), panel * num_rows):
                scales = builder.fmul(scale, scalar(row, F32, PLAIN_SCALES + 4 * (first // PLAIN_GROUP)))
                totals[index] = llvm.multiply_add(
                    builder, builder.sitofp(total, FLOATS), scales, totals[index]
                )
                row_sum = scalar(
                    row, F32, (PLAIN_SUMS_32 if span == 32 else PLAIN_SUMS_16) + 4 * (first // span)
                )
                totals[index] = llvm.multiply_add(builder, offset, row_sum, totals[index])
        return totals

    panels = spaced(builder, weights, builder.mul(panel_bytes, step), num_panels)
    zeros = [filled(FLOATS, 0)] * (num_rows * num_panels)
    for index, total in enumerate(
        _fold_pieces(builder, target, layout, panels, num_groups, zeros, add_piece)
    ):
        llvm.store(builder, advance(builder, out, step, index * (4 * PANEL if num_panels > 1 else 1)), total)


def emit_row(
    builder: Any, target: Target, layout: Layout, panel: Any, lane: Any, num_groups: Any, out: Any, _: Any
) -> None:
    """Write one of a panel's 16 rows as floats, for an embedding."""
    span = _span(layout)
    floats, lane = ir.VectorType(F32, span), builder.trunc(lane, I32)

    def write_piece(group: Any, pieces: list[_Piece], _: list[Any]) -> list[Any]:
        for first in range(0, GROUP, span):
            words = ir.Constant(ir.VectorType(I32, span // 4), None)
            for index in range(span // 4):
                quads = builder.bitcast(pieces[0].quad(first // 4 + index), INTS)
                words = builder.insert_element(words, builder.extract_element(quads, lane), I32(index))
            levels = builder.uitofp(builder.bitcast(words, ir.VectorType(I8, span)), floats)
            scale, offset = (
                llvm.broadcast(builder, builder.extract_element(each, lane), span)
                for each in pieces[0].scale_and_offset(first)
            )
            at = advance(builder, builder.add(out, I64(4 * first)), group, 4 * GROUP)
            llvm.store(builder, at, builder.fadd(builder.fmul(levels, scale), offset))
        return []

    _fold_pieces(builder, target, layout, [panel], num_groups, [], write_piece)
