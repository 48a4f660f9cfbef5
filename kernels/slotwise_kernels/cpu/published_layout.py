"""The memory layout of a `Quantized` matrix, which keeps its checkpoint's own codes and scales.

As in `formats`, a matrix is a run of panels of 16 outputs. A panel is a run of blocks, each as long as the
widest group of any factor. A block has

    16 values of each factor whose group is wider than 64
    then for each 64 inputs:
        8 bits       [16 input quads][16][4] bytes
        fewer bits   [8][16][4] bytes with the low nibbles of two successive quads, the first in bits 0 to 3;
                     for 5 or 6 bits, then [2 or 4][16][4] bytes with the high bits of 8 or 4 quads
        [groups][16] values of each other factor

The Hadamard transform would change the weights, so activations are rounded without it, in smaller groups.
"""

import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.cpu.formats import GROUP, PANEL, round_up
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Quantized, Role, slabs

_LONGEST_BLOCK = 256
_VALUE_BYTES = {"int8": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4}


class FactorLayout(NamedTuple):
    role: Role
    group: int
    dtype: str  # PyTorch's name

    @property
    def vector_bytes(self) -> int:
        """Of one group's values for a panel."""
        return PANEL * _VALUE_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class Layout:
    bits: int
    zero: int
    floating: bool  # FP4; FP8 is widened before it comes here
    factors: tuple[FactorLayout, ...]

    @staticmethod
    def of(matrix: Quantized) -> "Layout":
        """Groups become powers of two that divide a row. Those wider than 64 all get one width."""
        most = np.gcd(_LONGEST_BLOCK, round_up(matrix.shape[1], GROUP))
        groups = [matrix.shared_group(int(most), [factor]) for factor in matrix.factors]
        block = min((group for group in groups if group > GROUP), default=GROUP)
        factors = (
            FactorLayout(factor.role, min(group, block), str(factor.values.dtype).removeprefix("torch."))
            for factor, group in zip(matrix.factors, groups, strict=True)
        )
        return Layout(matrix.bits, matrix.zero, matrix.floating, tuple(factors))

    @staticmethod
    def parse(text: str) -> "Layout":
        bits, zero, floating, factors = json.loads(text)
        return Layout(bits, zero, floating, tuple(FactorLayout(*factor) for factor in factors))

    def text(self) -> str:
        return json.dumps(astuple(self))

    @property
    def block(self) -> int:
        return max(GROUP, *(factor.group for factor in self.factors))

    @property
    def header_bytes(self) -> int:
        return sum(factor.vector_bytes for factor in self.factors if factor.group > GROUP)

    @property
    def code_bytes(self) -> int:
        return PANEL * GROUP * self.bits // 8

    @property
    def piece_bytes(self) -> int:
        """Of 64 inputs, without the header."""
        return self.code_bytes + sum(factor.vector_bytes * (GROUP // factor.group) for factor in self.factors)

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.block // GROUP * self.piece_bytes

    def panel_bytes(self, groups: int) -> int:
        return groups * GROUP // self.block * self.block_bytes


def pack_quantized(matrix: Quantized, layout: Layout) -> Iterator[NDArray[np.uint8]]:
    for slab in slabs(matrix, PANEL):
        assert isinstance(slab, Quantized)
        yield _pack_slab(slab, layout).numpy().ravel()


def _pack_slab(slab: Quantized, layout: Layout) -> Tensor:
    """Padding has factors of zero."""
    rows, inputs = round_up(len(slab), PANEL), round_up(slab.shape[1], GROUP)
    panels, blocks = rows // PANEL, inputs // layout.block

    def by_panel(tensor: Tensor, columns: int, parts: int) -> Tensor:
        """[rows, columns] -> the bytes of [panel][part][column][16]"""
        tensor = _padded(tensor, rows, columns).view(panels, PANEL, -1).transpose(1, 2)
        return tensor.contiguous().view(torch.uint8).view(panels, parts, -1)

    quads = _padded(slab.codes, rows, inputs).view(torch.int32)
    quads = by_panel(quads, inputs // 4, inputs // GROUP).view(torch.int32).unflatten(2, (-1, PANEL))
    header: list[Tensor] = []
    piece = [plane.view(torch.uint8).flatten(2) for plane in _planes(quads, layout.bits)]
    for factor, (_, group, _) in zip(slab.factors, layout.factors, strict=True):
        values = by_panel(
            factor.regrouped(group, slab.shape[1]), inputs // group, inputs // max(group, GROUP)
        )
        (header if group > GROUP else piece).append(values)
    return torch.cat([*header, torch.cat(piece, 2).view(panels, blocks, -1)], 2)


def _planes(quads: Tensor, bits: int) -> list[Tensor]:
    """int32 [panel][piece][16 quads][16] -> the low nibbles and the high bits, as the layout has them."""
    if bits == 8:
        return [quads]
    if bits == 4:
        return [_merged(quads, 4)]
    high_mask = 0x01010101 * ((1 << bits - 4) - 1)
    return [_merged(quads & 0x0F0F0F0F, 4), _merged(quads >> 4 & high_mask, bits - 4)]


def _merged(quads: Tensor, bits: int) -> Tensor:
    """Put as many successive quads into each byte as fit."""
    first, *others = torch.unflatten(quads, 2, (-1, 8 // bits)).unbind(3)
    for index, other in enumerate(others, 1):
        first = first | other << bits * index
    return first.contiguous()


def _padded(tensor: Tensor, rows: int, columns: int) -> Tensor:
    extra = (0, columns - tensor.shape[1], 0, rows - len(tensor))
    return (torch.nn.functional.pad(tensor, extra) if any(extra) else tensor).contiguous()
