"""A quantized matrix with the codes and scales that its checkpoint has, whatever format stored them.

    weight = (level(code) - zero) * scale + min

The scale is the product of the factors with that role, and so is the min. Backends repack these numbers and
never round them again.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Literal, NamedTuple

from slotwise_kernels.deferred import Tensor, torch

Role = Literal["scale", "zero", "min"]
FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
LARGEST_FP8 = 448.0
_WIDENED_GROUP, _FP8_GROUP = 32, 128
_SLAB_VALUES = 1 << 19  # converted at a time: fits the cache, and bounds temporary memory


class Factor(NamedTuple):
    role: Role
    group: int  # inputs that share a value: a multiple of 16, or a whole row. The last group may be short.
    values: Tensor  # [outputs, groups]: int8, uint8, float16, bfloat16 or float32

    def regrouped(self, group: int, inputs: int) -> Tensor:
        """The values for groups of another size, which lie within ours."""
        count = -(-inputs // group)
        if (group, count) == (self.group, self.values.shape[1]):
            return self.values
        starts = torch.arange(count, device=self.values.device) * group
        return self.values[:, (starts // self.group).clamp_(max=self.values.shape[1] - 1)]


@dataclass(frozen=True, slots=True)
class Quantized:
    codes: Tensor  # uint8 [outputs, inputs]
    bits: int  # 4, 5, 6 or 8
    factors: tuple[Factor, ...]
    zero: int = 0  # of all groups, where no factor gives each its own
    floating: bool = False  # the codes are FP4 (E2M1) or FP8 (E4M3), and not integers
    order: Tensor | None = None  # if set, column j multiplies the input order[j]
    rounds_inputs: bool = False  # the checkpoint was made for activations of its weights' type

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return self.map_rows(lambda tensor: tensor[rows])

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """`change` selects or moves rows, or fills some with zeros."""
        factors = tuple(factor._replace(values=change(factor.values)) for factor in self.factors)
        return replace(self, codes=change(self.codes), factors=factors)

    def shared_group(self, most: int, factors: Sequence[Factor] | None = None) -> int:
        """The largest divisor of `most` within which these factors do not change."""
        groups = (factor.group for factor in factors or self.factors if factor.group < self.shape[1])
        return math.gcd(most, *groups)

    def combined(self, role: Role, group: int) -> Tensor | None:
        """The product of one role's factors, as float32 [outputs, groups]."""
        own = [each.regrouped(group, self.shape[1]).float() for each in self.factors if each.role == role]
        return reduce(torch.mul, own) if own else None

    def values(self) -> Tensor:
        """float32 [outputs, inputs]"""
        inputs, group = self.shape[1], self.shared_group(256)
        if not self.floating:
            levels = self.codes.float()
        elif self.bits == 8:
            levels = self.codes.view(torch.float8_e4m3fn).float()
        else:
            levels = _from_fp4(self.codes)
        if inputs % group:
            levels = torch.nn.functional.pad(levels, (0, -inputs % group))
        groups = levels.unflatten(1, (-1, group))
        if self.zero:
            groups -= self.zero
        steps: dict[Role, Callable[[Tensor], Tensor]] = {
            "zero": groups.sub_,
            "scale": groups.mul_,
            "min": groups.add_,
        }
        for role, apply in steps.items():
            if (factor := self.combined(role, group)) is not None:
                apply(factor[..., None])
        levels = levels[:, :inputs]
        return levels if self.order is None else levels[:, self.order.argsort()]


Stored = Tensor | Quantized


def as_floats(matrix: Stored) -> Tensor:
    return matrix.values() if isinstance(matrix, Quantized) else matrix


def map_rows(matrix: Stored, change: Callable[[Tensor], Tensor]) -> Stored:
    return matrix.map_rows(change) if isinstance(matrix, Quantized) else change(matrix)


def power_of_two(exponents: Tensor) -> Tensor:
    """MXFP4's scales (E8M0), which are the exponents of bfloat16 values."""
    return (exponents.short() << 7).view(torch.bfloat16)


def slabs(matrix: Stored, multiple: int = 1) -> Iterator[Stored]:
    """A matrix in runs of rows, each but the last a multiple of `multiple` long."""
    step = (_SLAB_VALUES // matrix.shape[1] // multiple + 1) * multiple
    return (matrix[first : first + step] for first in range(0, len(matrix), step))


def join(parts: Sequence[Stored], rows: Callable[[list[Tensor]], Tensor] | None = None) -> Stored:
    """One matrix from the rows of several. If they are of different kinds, they are widened first."""
    if len(parts) == 1 and rows is None:
        return parts[0]
    rows = rows or torch.cat
    if len(runs_of(parts)) > 1:
        parts = _widened_alike(parts)
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if not quantized:
        return rows(list(map(as_floats, parts)))
    factors = tuple(
        each[0]._replace(values=rows([factor.values for factor in each]))
        for each in zip(*(part.factors for part in quantized), strict=True)
    )
    return replace(quantized[0], codes=rows([part.codes for part in quantized]), factors=factors)


def runs_of(parts: Sequence[Stored]) -> list[slice]:
    """The stretches of `parts` that can be joined as they are."""

    def key(index: int) -> Hashable:
        order = getattr(parts[index], "order", None)
        return _kind(parts[index]), None if order is None else order.numpy().tobytes()

    runs = (list(run) for _, run in groupby(range(len(parts)), key))
    return [slice(run[0], run[-1] + 1) for run in runs]


def alike(experts: Sequence[Stored]) -> Sequence[Stored]:
    """Matrices that one kernel must read: of one kind, and each with an order if any has."""
    if len(set(map(_kind, experts))) > 1:
        return _widened_alike(experts)
    if all(getattr(each, "order", None) is None for each in experts):
        return experts
    unchanged = torch.arange(experts[0].shape[1])
    return [
        replace(each, order=unchanged) if isinstance(each, Quantized) and each.order is None else each
        for each in experts
    ]


def _kind(matrix: Stored) -> Hashable:
    if not isinstance(matrix, Quantized):
        return None
    factors = tuple((factor.role, factor.group, factor.values.dtype) for factor in matrix.factors)
    return matrix.bits, matrix.zero, matrix.floating, matrix.rounds_inputs, factors


def _widened_alike(parts: Sequence[Stored]) -> Sequence[Stored]:
    if all(isinstance(part, Quantized) for part in parts):
        return list(map(widen_to_int8, parts))
    return list(map(as_floats, parts))


def widen_to_int8(matrix: Stored) -> Quantized:
    """For a format without a kernel. Its rounding is far below that of any narrower format."""

    def widen(slab: Stored) -> Quantized:
        inputs = slab.shape[1]
        groups = _groups(as_floats(slab).float(), _WIDENED_GROUP)
        scales = (groups.abs().amax(-1) / 127).bfloat16()
        levels = (groups / scales.float().clamp_min(1e-30)[..., None]).round_().clamp_(-128, 127)
        codes = levels.add_(128).to(torch.uint8).flatten(1)[:, :inputs]
        return Quantized(codes, 8, (Factor("scale", _WIDENED_GROUP, scales),), zero=128)

    widened = join(list(map(widen, slabs(matrix))))
    assert isinstance(widened, Quantized)
    return widened


def round_to_8_bits(x: Tensor, dtype: "torch.dtype", group: int) -> tuple[Tensor, Tensor]:
    """[rows, inputs] -> levels of that shape in int8 or FP8, and float32 scales [rows, groups]."""
    groups = _groups(x.float(), group)
    scales = groups.abs().amax(-1).clamp_(min=1e-30) / (LARGEST_FP8 if dtype.is_floating_point else 127)
    levels = groups / scales[..., None]
    levels = levels.clamp_(-LARGEST_FP8, LARGEST_FP8) if dtype.is_floating_point else levels.round_()
    return levels.flatten(1)[:, : x.shape[1]].to(dtype), scales


def round_to_fp8(matrix: Tensor) -> Quantized:
    """`--weights fp8`"""
    levels, scales = round_to_8_bits(matrix, torch.float8_e4m3fn, _FP8_GROUP)
    factors = (Factor("scale", _FP8_GROUP, scales),)
    return Quantized(levels.view(torch.uint8), 8, factors, floating=True, rounds_inputs=True)


def _from_fp4(codes: Tensor) -> Tensor:
    """In a float16's places, the bits read as the level over 2 ** 14."""
    wide = codes.short()
    return ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float().mul_(2**14)


def _groups(matrix: Tensor, group: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % group)).reshape(len(matrix), -1, group)
