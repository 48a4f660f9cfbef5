"""Takes GGUF's blocks apart into their codes and factors, without decoding them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Factor, Quantized, Role, power_of_two

Bytes = NDArray[np.uint8]  # [rows, blocks, some of a block's bytes]


class BlockType(NamedTuple):
    unpack: Callable[[Bytes], Quantized]
    held_bits: float  # of memory for each weight, in a backend


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` above those, and so on."""
    runs = np.ascontiguousarray(data).reshape(*data.shape[:2], -1, run)
    fields = [(runs >> shift & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.concatenate(fields, -1).view(np.uint8).reshape(*data.shape[:2], -1)


def _bits(data: Bytes) -> Bytes:
    return np.unpackbits(data, -1, bitorder="little")


def _rows(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).flatten(1)


def _half(role: Role, group: int, blocks: Bytes, at: int, sign: int = 1) -> Factor:
    return Factor(role, group, sign * _rows(blocks[..., at : at + 2]).view(torch.float16))


def _q4_0(blocks: Bytes) -> Quantized:
    return Quantized(_rows(_fields(blocks[..., 2:], 4, 16)), 4, (_half("scale", 32, blocks, 0),), zero=8)


def _q4_1(blocks: Bytes) -> Quantized:
    factors = _half("scale", 32, blocks, 0), _half("min", 32, blocks, 2)
    return Quantized(_rows(_fields(blocks[..., 4:], 4, 16)), 4, factors)


def _q5_0(blocks: Bytes) -> Quantized:
    codes = _fields(blocks[..., 6:], 4, 16) | _bits(blocks[..., 2:6]) << 4
    return Quantized(_rows(codes), 5, (_half("scale", 32, blocks, 0),), zero=16)


def _q5_1(blocks: Bytes) -> Quantized:
    codes = _fields(blocks[..., 8:], 4, 16) | _bits(blocks[..., 4:8]) << 4
    return Quantized(_rows(codes), 5, (_half("scale", 32, blocks, 0), _half("min", 32, blocks, 2)))


def _q8_0(blocks: Bytes) -> Quantized:
    return Quantized(_rows(blocks[..., 2:]) ^ 128, 8, (_half("scale", 32, blocks, 0),), zero=128)


def _mxfp4(blocks: Bytes) -> Quantized:
    scales = Factor("scale", 32, power_of_two(_rows(blocks[..., :1])))
    return Quantized(_rows(_fields(blocks[..., 1:], 4, 16)), 4, (scales,), floating=True)


def _two_levels(
    blocks: Bytes, at: int, group: int, scales: NDArray[Any], mins: NDArray[Any]
) -> tuple[Factor, ...]:
    """A float16 scale and min for the block, and small integers that multiply them in each group."""
    return (
        _half("scale", 256, blocks, at),
        _half("min", 256, blocks, at + 2, sign=-1),
        Factor("scale", group, _rows(scales)),
        Factor("min", group, _rows(mins)),
    )


def _six_bit_factors(blocks: Bytes) -> tuple[Factor, ...]:
    scales, mins, rest = np.split(blocks[..., 4:16], 3, -1)
    scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    mins = np.concatenate([mins & 63, rest >> 4 | mins >> 6 << 4], -1)
    return _two_levels(blocks, 0, 32, scales, mins)


def _q2_k(blocks: Bytes) -> Quantized:
    factors = _two_levels(blocks, 80, 16, blocks[..., :16] & 15, blocks[..., :16] >> 4)
    return Quantized(_rows(_fields(blocks[..., 16:80], 2, 32)), 4, factors)


def _q3_k(blocks: Bytes) -> Quantized:
    codes = _fields(blocks[..., 32:96], 2, 32) | _fields(blocks[..., :32], 1, 32) << 2
    scales = _fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4) << 4
    factors = _half("scale", 256, blocks, 108), Factor("scale", 16, _rows(scales).char() - 32)
    return Quantized(_rows(codes), 4, factors, zero=4)


def _q4_k(blocks: Bytes) -> Quantized:
    return Quantized(_rows(_fields(blocks[..., 16:], 4, 32)), 4, _six_bit_factors(blocks))


def _q5_k(blocks: Bytes) -> Quantized:
    codes = _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4
    return Quantized(_rows(codes), 5, _six_bit_factors(blocks))


def _q6_k(blocks: Bytes) -> Quantized:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    scales = Factor("scale", 16, _rows(blocks[..., 192:208]).view(torch.int8))
    return Quantized(_rows(codes), 6, (_half("scale", 256, blocks, 208), scales), zero=32)


BLOCK_TYPES: Mapping[str, BlockType] = {
    "Q4_0": BlockType(_q4_0, 4.5),
    "Q4_1": BlockType(_q4_1, 5),
    "Q5_0": BlockType(_q5_0, 5.5),
    "Q5_1": BlockType(_q5_1, 6),
    "Q8_0": BlockType(_q8_0, 8.5),
    "Q2_K": BlockType(_q2_k, 5.125),  # these two keep their values exactly, in four bits
    "Q3_K": BlockType(_q3_k, 4.5625),
    "Q4_K": BlockType(_q4_k, 4.625),
    "Q5_K": BlockType(_q5_k, 5.625),
    "Q6_K": BlockType(_q6_k, 6.5625),
    "MXFP4": BlockType(_mxfp4, 4.5),
}
"""The others are decoded, and widened to int8."""
