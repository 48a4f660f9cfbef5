"""Random matrices with the structure of each published format, where no checkpoint is at hand."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from slotwise_kernels.layers.quantized import Factor, Quantized, Role, Stored, as_floats
from slotwise_kernels.layers.spec import Weights

_HALF, _BYTE, _ROW = torch.float16, torch.uint8, 2**20


class Structure(NamedTuple):
    bits: int
    zero: int
    factors: tuple[tuple[Role, int, torch.dtype], ...]
    floating: bool = False
    ordered: bool = False
    rounds_inputs: bool = False


_TWO_LEVELS: tuple[tuple[Role, int, torch.dtype], ...] = (
    ("scale", 256, _HALF), ("min", 256, _HALF), ("scale", 32, _BYTE), ("min", 32, _BYTE),
)  # fmt: skip
FORMATS = {
    "Q4_0": Structure(4, 8, (("scale", 32, _HALF),)),
    "Q4_1": Structure(4, 0, (("scale", 32, _HALF), ("min", 32, _HALF))),
    "Q5_0": Structure(5, 16, (("scale", 32, _HALF),)),
    "Q8_0": Structure(8, 128, (("scale", 32, _HALF),)),
    "Q4_K": Structure(4, 0, _TWO_LEVELS),
    "Q5_K": Structure(5, 0, _TWO_LEVELS),
    "Q6_K": Structure(6, 32, (("scale", 256, _HALF), ("scale", 16, torch.int8))),
    "AWQ": Structure(4, 0, (("scale", 128, _HALF), ("zero", 128, _BYTE))),
    "GPTQ-4-ordered": Structure(4, 8, (("scale", 128, _HALF),), ordered=True),
    "GPTQ-8": Structure(8, 0, (("scale", 64, _HALF), ("zero", 64, _BYTE))),
    "W8A8": Structure(8, 128, (("scale", _ROW, torch.bfloat16),), rounds_inputs=True),
    "FP8": Structure(8, 0, (("scale", 128, torch.float32),), floating=True, rounds_inputs=True),
    "FP8-weights": Structure(8, 0, (("scale", _ROW, torch.bfloat16),), floating=True),
    "MXFP4": Structure(4, 0, (("scale", 32, torch.bfloat16),), floating=True),
}


def random_quantized(name: str, outputs: int, inputs: int, size: float = 1.0, seed: int = 0) -> Quantized:
    """A matrix of one of FORMATS, whose weights have a mean near 0 and about this root mean square."""
    bits, zero, structure, floating, ordered, rounds_inputs = FORMATS[name]
    generator, middle = torch.Generator().manual_seed(seed), 1 << bits - 1

    def integers(low: int, high: int, group: int = 1) -> Tensor:
        return torch.randint(
            low, high, (outputs, -(-inputs // group)), generator=generator, dtype=torch.int16
        )

    def factor(role: Role, group: int, dtype: torch.dtype, gain: float) -> Factor:
        if role == "zero":
            values = integers(middle - 2, middle + 2, group)
        elif dtype.is_floating_point:
            values = integers(80, 120, group) * (gain / 100) * (0.5 - middle if role == "min" else 1)
        else:
            values = integers(40, 64, group) * (1 if dtype == _BYTE else 2 * integers(0, 2, group) - 1)
        return Factor(role, min(group, inputs) if group == _ROW else group, values.to(dtype))

    codes = integers(0, 1 << bits).byte()
    if floating and bits == 8:
        codes = codes.where(codes & 127 != 127, 0)  # NaN
    order = torch.randperm(inputs, generator=generator) if ordered else None
    unit = Quantized(
        codes, bits, tuple(factor(*each, 1.0) for each in structure), zero, floating, order, rounds_inputs
    )
    gain = size / float(unit[:16].values().square().mean().sqrt())
    return replace(unit, factors=tuple(factor(*each, gain) for each in structure))


class QuantizedWeights:
    """Implements `spec.Weights`. `choose` names the format of a matrix, or gives None for floats."""

    def __init__(self, plain: Weights, choose: Callable[[str], str | None]) -> None:
        self._plain, self._choose = plain, choose
        self.fingerprint, self.stored_bytes = f"{plain.fingerprint} {id(self)}", 0

    def __contains__(self, name: str) -> bool:
        return name in self._plain

    def __getitem__(self, name: str) -> Tensor:
        return as_floats(self.stored(name))

    def stored(self, name: str) -> Stored:
        tensor = self._plain[name]
        if tensor.ndim != 2 or name.endswith(("router", "conv")) or not (chosen := self._choose(name)):
            return tensor.bfloat16() if tensor.ndim > 1 else tensor
        size = float(tensor.float().square().mean().sqrt())
        return random_quantized(chosen, tensor.shape[0], tensor.shape[1], size, zlib.crc32(name.encode()))


def taking_turns(*formats: str | None) -> Callable[[str], str | None]:
    """For `QuantizedWeights`. In a layer, gate and up have the same format, and so have all experts."""

    def choose(name: str) -> str | None:
        if "." not in name:
            return "Q6_K"
        _, layer, *_, role = name.split(".")
        return formats[(int(layer) + zlib.crc32(role.replace("gate", "up").encode())) % len(formats)]

    return choose
