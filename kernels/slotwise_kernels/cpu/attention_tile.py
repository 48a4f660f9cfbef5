"""Attention's two products, for up to six queries and one segment's blocks.

The pool is scattered, so the hardware cannot prefetch blocks, and these loops do. On AVX-512 a tile has
four columns. Where fewer are left, the last is computed several times.
"""

from typing import Any

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.cpu import llvm
from slotwise_kernels.cpu.formats import FP16, FP32, INT16
from slotwise_kernels.cpu.int16_cache import SCALES_BYTES
from slotwise_kernels.cpu.llvm import F32, FLOATS, I64, LANES, advance, divide_up, fold, spaced
from slotwise_kernels.cpu.records import FLOAT_TILE_ROWS
from slotwise_kernels.cpu.target import host
from slotwise_kernels.cpu.tile import WIDE_COLUMNS, Tile, specialized


def emit_score(
    tile: Tile, queries: Any, stride: Any, head_dim: Any,
    keys: Any, values: Any, count: Any, out: Any, out_stride: Any,
) -> None:  # fmt: skip
    """out = queries @ keys. `keys` and `values` are lists of `count` block addresses."""
    builder, width = tile.builder, _width(tile)
    rows = spaced(builder, queries, stride, tile.num_rows)

    def some_blocks(index: Any, _: list[Any]) -> list[Any]:
        first = builder.mul(index, I64(width))
        blocks = _indices(tile, first, count)
        columns, own_values = (
            [_entry(builder, table, block) for block in blocks] for table in (keys, values)
        )
        # Prefetch the next keys, and after the last of those the first values.
        following = builder.add(first, I64(width))
        has_more = builder.icmp_signed("<", following, count)
        table, start = builder.select(has_more, keys, values), builder.select(has_more, following, I64(0))
        ahead = [_entry(builder, table, block) for block in _indices(tile, start, count)]
        if width == 1:  # also these values' first slice; `emit_sum_values` prefetches each further one
            for offset in range(0, _slice_bytes(tile), 64):
                llvm.prefetch(builder, own_values[0], offset)
        if tile.dtype == INT16:
            for address in ahead + own_values:
                llvm.prefetch(builder, address, -SCALES_BYTES)
        sums = _accumulate(tile, tile.zeros(width), rows, columns, head_dim, ahead)
        if tile.dtype == INT16:
            scales = [llvm.load(builder, column, FLOATS, -SCALES_BYTES) for column in columns] * len(rows)
            sums = list(map(builder.fmul, _times_row_scales(tile, sums, rows), scales))
        tile.store(sums, spaced(builder, out, out_stride, tile.num_rows), blocks)
        return []

    fold(builder, divide_up(builder, count, width), [], some_blocks)


def emit_sum_values(
    tile: Tile, weights: Any, stride: Any, head_dim: Any, values: Any, count: Any, out: Any, out_stride: Any
) -> None:
    """out = weights @ values, a slice of 16 dimensions at a time."""
    builder, width = tile.builder, _width(tile)
    rows, num_slices = spaced(builder, weights, stride, tile.num_rows), divide_up(builder, head_dim, LANES)

    def columns(block: Any, slices: list[Any]) -> list[Any]:
        address = _entry(builder, values, block)
        return [advance(builder, address, each, _slice_bytes(tile)) for each in slices]

    def some_slices(index: Any, _: list[Any]) -> list[Any]:
        slices = _indices(tile, builder.mul(index, I64(width)), num_slices)

        def add_block(block: Any, sums: list[Any]) -> list[Any]:
            inputs = [advance(builder, row, block, 4 * BLOCK_TOKENS // tile.vector_inputs) for row in rows]
            if width == 1:
                ahead = columns(block, _indices(tile, builder.add(index, I64(1)), num_slices))
            else:
                ahead = columns(_indices(tile, builder.add(block, I64(width)), count)[0], slices)
            return _accumulate(tile, sums, inputs, columns(block, slices), I64(BLOCK_TOKENS), ahead)

        sums = fold(builder, count, tile.zeros(width), add_block)
        if tile.dtype == INT16:
            sums = _times_row_scales(tile, sums, rows)
        tile.store(sums, spaced(builder, out, out_stride, tile.num_rows), slices)
        return []

    fold(builder, divide_up(builder, num_slices, width), [], some_slices)


def _width(tile: Tile) -> int:
    return WIDE_COLUMNS if tile.target.is_wide else 1


def _slice_bytes(tile: Tile) -> int:
    """Of 16 dimensions of one block's values."""
    return BLOCK_TOKENS * tile.vector_bytes // tile.vector_inputs


def _accumulate(
    tile: Tile, sums: list[Any], rows: list[Any], columns: list[Any], count: Any, ahead: list[Any]
) -> list[Any]:
    round_inputs = LANES if tile.dtype == INT16 else 1  # only rows of integers are padded with zeros
    # A short tile is usually a segment's only one, and waits for memory. Most full ones find it in L2.
    locality = tile.target.stream_locality if tile.num_rows < FLOAT_TILE_ROWS else llvm.TO_L1
    return tile.accumulate(sums, rows, columns, count, ahead, I64(tile.vector_bytes), round_inputs, locality)


def _times_row_scales(tile: Tile, sums: list[Any], rows: list[Any]) -> list[Any]:
    builder = tile.builder
    scales = [llvm.broadcast(builder, llvm.load(builder, row, F32, -4)) for row in rows]
    return [
        builder.fmul(builder.sitofp(total, FLOATS), scales[index // _width(tile)])
        for index, total in enumerate(sums)
    ]


def _indices(tile: Tile, first: Any, count: Any) -> list[Any]:
    """A tile's width of indices from `first` on. Those from `count` on become the last one."""
    builder = tile.builder
    wanted, last = (builder.add(first, I64(each)) for each in range(_width(tile))), builder.sub(count, I64(1))
    return [builder.select(builder.icmp_signed("<", each, count), each, last) for each in wanted]


def _entry(builder: Any, table: Any, index: Any) -> Any:
    return llvm.load(builder, advance(builder, table, index, 8), I64)


_DTYPES = (FP16, FP32, INT16) if host().multiplies_words else (FP16, FP32)
score, sum_values = specialized(emit_score, _DTYPES, 8), specialized(emit_sum_values, _DTYPES, 7)
