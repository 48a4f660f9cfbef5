"""LoRA for a batch of mixed adapters: two launches for each product, however many adapters there are.

The kernels find an adapter through its directory, whose address is part of the step. Adapters thus
come and go, each with ranks of its own, without a new variant or a new CUDA graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.backend import BackendError
from slotwise_kernels.gpu.language import ceil_div, dot, kernel
from slotwise_kernels.gpu.layout import GpuStep
from slotwise_kernels.gpu.step import ADAPTER_TILE_TOKENS
from slotwise_kernels.layers.spec import ADAPTABLE, Adapter

MAX_RANK = 256
_MOST_SPLITS = 8  # of the inputs: one tile of tokens would otherwise leave the device idle
_INPUTS, _OUTPUTS = 128, 256

_MAX_RANK = tl.constexpr(MAX_RANK)
_TOKENS = tl.constexpr(ADAPTER_TILE_TOKENS)
_RANKS = tl.constexpr(16)


@dataclass(frozen=True, slots=True)
class DeviceAdapter:
    directory: Tensor  # int64 [matrices, 3]: the addresses of a and of b, and the rank, 0 without them
    factors: tuple[Tensor, ...]  # what the directory points to

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.directory, *self.factors))


def upload_adapter(
    adapter: Adapter, num_layers: int, dtype: torch.dtype, device: torch.device
) -> DeviceAdapter:
    """Both factors get a row for each rank, padded to 16 values so that rows are aligned."""
    directory, factors = [[0, 0, 0]] * (num_layers * len(ADAPTABLE)), []
    for name, (a, b) in adapter.matrices.items():
        if (rank := a.shape[-2]) > MAX_RANK:
            raise BackendError(f"the adapter has rank {rank}, and the GPU kernels take at most {MAX_RANK}")
        pair = [functional.pad(x.to(device, dtype), (0, -x.shape[-1] % 16)).contiguous() for x in (a, b.mT)]
        directory[_entry(name)] = [pair[0].data_ptr(), pair[1].data_ptr(), rank]
        factors += pair
    return DeviceAdapter(torch.tensor(directory, dtype=torch.int64, device=device), tuple(factors))


def _entry(name: str) -> int:
    _, layer, matrix = name.split(".")
    return int(layer) * len(ADAPTABLE) + ADAPTABLE.index(matrix)


@kernel()
def _factor(entry: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(like.dtype.element_ty)), 16)


@kernel("first_entry")
def _shrink_kernel(
    reduced: tl.tensor,
    x: tl.tensor,
    tiles: tl.tensor,
    first_entry: tl.tensor,
    num_inputs: tl.tensor,
    split_inputs: tl.tensor,
    INPUTS: tl.constexpr,
) -> None:
    """reduced [tokens, parts, splits, MAX_RANK] = each split of x, times a"""
    tile, split, part = tiles + tl.program_id(0) * (1 + _TOKENS), tl.program_id(1), tl.program_id(2)
    directory = tl.load(tile)
    if directory == 0:
        return
    entry = directory.to(tl.pointer_type(tl.int64)) + 3 * (first_entry + part)
    a, rank = _factor(entry, x), tl.load(entry + 2).to(tl.int32)
    tokens = tl.load(tile + 1 + tl.arange(0, _TOKENS))[:, None]
    reduced += ((tokens * tl.num_programs(2) + part) * tl.num_programs(1) + split) * _MAX_RANK
    a_stride = (num_inputs + 15) // 16 * 16
    for first_rank in range(0, rank, _RANKS):
        ranks = first_rank + tl.arange(0, _RANKS)[None, :]
        total = tl.full([_TOKENS, _RANKS], 0.0, tl.float32)
        for first in range(0, split_inputs, INPUTS):
            inputs = split * split_inputs + first + tl.arange(0, INPUTS)
            inside = inputs < num_inputs
            rows = tl.load(x + tokens * num_inputs + inputs[None, :], (tokens >= 0) & inside[None, :], 0.0)
            factor = tl.load(a + ranks * a_stride + inputs[:, None], (ranks < rank) & inside[:, None], 0.0)
            total = dot(rows, factor, total)
        tl.store(reduced + ranks, total, tokens >= 0)


@kernel("first_entry", "splits")
def _expand_kernel(
    y: tl.tensor,
    reduced: tl.tensor,
    tiles: tl.tensor,
    first_entry: tl.tensor,
    splits: tl.tensor,
    first_end: tl.tensor,
    second_end: tl.tensor,
    num_outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Each part's columns of y += the sum of the splits, times b"""
    tile, part = tiles + tl.program_id(0) * (1 + _TOKENS), tl.program_id(2)
    start = tl.where(part == 0, 0, tl.where(part == 1, first_end, second_end))
    width = tl.where(part == 0, first_end, tl.where(part == 1, second_end, num_outputs)) - start
    directory = tl.load(tile)
    if (directory == 0) | (tl.program_id(1) * OUTPUTS >= width):
        return
    entry = directory.to(tl.pointer_type(tl.int64)) + 3 * (first_entry + part)
    b, rank = _factor(entry + 1, y), tl.load(entry + 2).to(tl.int32)
    if rank == 0:
        return
    tokens = tl.load(tile + 1 + tl.arange(0, _TOKENS))[:, None]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    reduced += (tokens * tl.num_programs(2) + part) * splits * _MAX_RANK
    b_stride = (width + 15) // 16 * 16
    y += tokens * num_outputs + start + outputs
    inside = (tokens >= 0) & (outputs < width)
    total = tl.load(y, inside, 0.0).to(tl.float32)
    for first_rank in range(0, rank, _RANKS):
        ranks = first_rank + tl.arange(0, _RANKS)
        rows = tl.full([_TOKENS, _RANKS], 0.0, tl.float32)
        for split in tl.static_range(SPLITS):
            rows += tl.load(
                reduced + split * _MAX_RANK + ranks[None, :], tl.where(split < splits, tokens, -1) >= 0, 0.0
            )
        factor = tl.load(
            b + ranks[:, None] * b_stride + outputs, (ranks[:, None] < rank) & (outputs < width), 0.0
        )
        total = dot(rows.to(factor.dtype), factor, total)
    tl.store(y, total, inside)


@kernel("entry_number")
def _by_head_kernel(
    y: tl.tensor,
    x: tl.tensor,
    tiles: tl.tensor,
    entry_number: tl.tensor,
    x_stride: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """y [tokens, heads, outputs] += x times a head's a and b. Heads are small, so one launch does both."""
    tile, head = tiles + tl.program_id(0) * (1 + _TOKENS), tl.program_id(1)
    directory = tl.load(tile)
    if directory == 0:
        return
    entry = directory.to(tl.pointer_type(tl.int64)) + 3 * entry_number
    rank = tl.load(entry + 2).to(tl.int32)
    if rank == 0:
        return
    a_stride: tl.constexpr = (NUM_INPUTS + 15) // 16 * 16
    b_stride: tl.constexpr = (NUM_OUTPUTS + 15) // 16 * 16
    a, b = _factor(entry, x) + head * rank * a_stride, _factor(entry + 1, x) + head * rank * b_stride
    tokens = tl.load(tile + 1 + tl.arange(0, _TOKENS))[:, None]
    rows = tokens * tl.num_programs(1) + head
    outputs = tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    inside = (tokens >= 0) & (outputs < NUM_OUTPUTS)
    total = tl.load(y + rows * NUM_OUTPUTS + outputs, inside, 0.0).to(tl.float32)
    for first_rank in range(0, rank, _RANKS):
        ranks = first_rank + tl.arange(0, _RANKS)
        reduced = tl.full([_TOKENS, _RANKS], 0.0, tl.float32)
        for first in range(0, NUM_INPUTS, INPUTS):
            inputs = first + tl.arange(0, INPUTS)
            in_row = inputs < NUM_INPUTS
            values = tl.load(x + rows * x_stride + inputs[None, :], (tokens >= 0) & in_row[None, :], 0.0)
            at = ranks[None, :] * a_stride + inputs[:, None]
            reduced = dot(values, tl.load(a + at, (ranks[None, :] < rank) & in_row[:, None], 0.0), reduced)
        in_factor = (ranks[:, None] < rank) & (outputs < NUM_OUTPUTS)
        factor = tl.load(b + ranks[:, None] * b_stride + outputs, in_factor, 0.0)
        total = dot(reduced.to(factor.dtype), factor, total)
    tl.store(y + rows * NUM_OUTPUTS + outputs, total, inside)


def add_adapters_by_head(y: Tensor, x: Tensor, name: str, step: GpuStep) -> None:
    if tiles := step.shape.adapter_tiles:
        (_, heads, inputs), outputs, rows = x.shape, y.shape[2], x.flatten(0, 1)
        assert y.is_contiguous()
        _by_head_kernel[tiles, heads, ceil_div(outputs, _OUTPUTS)](
            y,
            rows,
            step.adapter_tiles,
            _entry(name),
            rows.stride(0),
            inputs,
            outputs,
            _INPUTS,
            _OUTPUTS,
            num_stages=1,
        )


def add_adapters(y: Tensor, x: Tensor, columns: Mapping[str, slice], step: GpuStep) -> None:
    if not step.shape.adapter_tiles or not next(iter(columns)).startswith("layers."):
        return
    assert x.is_contiguous() and y.is_contiguous()
    entries = [_entry(name) for name in columns]
    # One pair of launches serves up to three matrices that are neighbours in the directory.
    if entries == list(range(entries[0], entries[0] + 3))[: len(entries)]:
        _add_parts(y, x, entries[0], [share.stop - share.start for share in columns.values()], step)
        return
    for entry, share in zip(entries, columns.values(), strict=True):
        _add_parts(y[:, share], x, entry, [share.stop - share.start], step)


def _add_parts(y: Tensor, x: Tensor, first_entry: int, widths: list[int], step: GpuStep) -> None:
    """y's rows start with parts of these widths. A third part reaches to the start of the next row."""
    (tokens, inputs), outputs, tiles, parts = x.shape, y.stride(0), step.shape.adapter_tiles, len(widths)
    split_inputs = ceil_div(inputs, _MOST_SPLITS * _INPUTS) * _INPUTS
    splits = ceil_div(inputs, split_inputs)
    reduced = x.new_empty(tokens, parts, splits, MAX_RANK, dtype=torch.float32)
    _shrink_kernel[tiles, splits, parts](
        reduced, x, step.adapter_tiles, first_entry, inputs, split_inputs, _INPUTS, num_stages=2
    )
    ends = [*accumulate(widths), outputs]
    _expand_kernel[tiles, ceil_div(max(widths), _OUTPUTS), parts](
        y,
        reduced,
        step.adapter_tiles,
        first_entry,
        splits,
        *ends[:2],
        outputs,
        _OUTPUTS,
        _MOST_SPLITS,
        num_stages=1,
    )
