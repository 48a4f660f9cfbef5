"""Products with matrices of floats, and loading a vector in any float format."""

from functools import partial
from typing import Any

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.formats import BF16, FP16, FP32
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.llvm import I64, spaced
from slotwise_kernels.cpu.records import FLOAT_TILE_ROWS
from slotwise_kernels.cpu.target import host
from slotwise_kernels.cpu.tile import WIDE_COLUMNS, Tile, specialized

_WIDE_ROWS = FLOAT_TILE_ROWS if host().is_wide else 1  # the most that have registers for four panels' sums
_AHEAD_BYTES = 2048


@inline
def vector_bytes(dtype: int) -> int:
    return 64 if dtype == FP32 else 32


@inline
def load_as(dtype: int, address: int) -> Any:
    if dtype == FP16:
        return simd.load_f16(address)
    if dtype == BF16:
        return simd.load_bf16(address)
    return simd.load(address)


def emit_panels(
    num_panels: int, tile: Tile, inputs: Any, stride: Any, panel: Any, count: Any,
    out: Any, out_stride: Any, ahead: Any, ahead_stride: Any,
) -> None:  # fmt: skip
    """Multiply rows by `num_panels` successive panels of `count` inputs, a multiple of 4."""
    builder = tile.builder
    panel_bytes = builder.mul(count, I64(tile.vector_bytes))
    panels, later = (spaced(builder, first, panel_bytes, num_panels) for first in (panel, ahead))
    rows, outs = (
        spaced(builder, inputs, stride, tile.num_rows),
        spaced(builder, out, out_stride, tile.num_rows),
    )
    zeros, locality = tile.zeros(num_panels), tile.target.stream_locality
    sums = tile.accumulate(zeros, rows, panels, count, later, ahead_stride, 4 // num_panels, locality)
    tile.store(sums, outs, [I64(index) for index in range(num_panels)])


_one_panel = specialized(partial(emit_panels, 1), (FP32, BF16), 8)
_four_panels = specialized(partial(emit_panels, WIDE_COLUMNS), (FP32, BF16), 8, _WIDE_ROWS)


@helper
def multiply_floats(
    num_rows: int, dtype: int, inputs: int, stride: int,
    weights: int, num_panels: int, count: int, out: int, out_stride: int,
) -> None:  # fmt: skip
    """out = inputs[num_rows][count] @ weights[num_panels][count][16]"""
    size, passes = vector_bytes(dtype), -(-num_rows // FLOAT_TILE_ROWS)
    # Of several passes over a panel, only the first would read memory. So each prefetches a part of the next.
    ahead_stride, index = -(-size // passes), 0
    while index < num_panels:
        is_wide = min(num_rows, FLOAT_TILE_ROWS) <= _WIDE_ROWS and index + WIDE_COLUMNS <= num_panels
        width, panel = WIDE_COLUMNS if is_wide else 1, weights + index * count * size
        ahead = panel + (width * count * size if passes > 1 else _AHEAD_BYTES)
        for row in range(0, num_rows, FLOAT_TILE_ROWS):
            rows, first = min(FLOAT_TILE_ROWS, num_rows - row), inputs + row * stride
            at = out + row * out_stride + 64 * index
            if is_wide:
                _four_panels(rows, dtype, first, stride, panel, count, at, out_stride, ahead, ahead_stride)
            else:
                _one_panel(rows, dtype, first, stride, panel, count, at, out_stride, ahead, ahead_stride)
            ahead += count * ahead_stride
        index += width
