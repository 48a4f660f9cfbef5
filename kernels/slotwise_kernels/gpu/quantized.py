"""How a `Quantized` matrix lies on the GPU.

A row is padded to whole steps of 128 inputs. With 8 bits a step is its 128 codes. With fewer, byte j of 64
has the low nibbles of inputs j and j + 64, so each half of a step is a tile without shuffling. For 5 or 6
bits, 16 or 32 bytes follow, in which byte j has the high bits of inputs j, j + 16 (or 32), and so on.

Scales, zeros and mins share one size of group. A scale with two levels is multiplied out, in float16.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.cpu.formats import INT4_GROUP
from slotwise_kernels.cpu.packing import padded, quantize_int4
from slotwise_kernels.gpu.language import ceil_div, has_fp8
from slotwise_kernels.layers.ops import FP8, INPUT_GROUP, Coding, Matrix
from slotwise_kernels.layers.quantized import Factor, Quantized, Role, join, round_to_fp8
from slotwise_kernels.layers.spec import WeightFormat

STEP = INPUT_GROUP
_SLAB_VALUES = 2**24  # quantized at a time, so that the float32 copies stay small


def quantize(weight: Tensor, weight_format: WeightFormat, device: torch.device) -> Quantized:
    """`--weights int4` or `fp8`."""

    def round_to_int4(slab: Tensor) -> Quantized:
        levels, scales = quantize_int4(padded(slab.float(), 1, INT4_GROUP).unflatten(1, (-1, INT4_GROUP)))
        codes = (levels + 8).byte().flatten(1)[:, : slab.shape[1]]
        return Quantized(codes, 4, (Factor("scale", INT4_GROUP, scales),), zero=8)

    round_slab = round_to_fp8 if weight_format == "fp8" else round_to_int4
    joined = join(
        [round_slab(slab.to(device)) for slab in weight.split(ceil_div(_SLAB_VALUES, weight.shape[1]))]
    )
    assert isinstance(joined, Quantized)
    return joined


def pack(matrix: Quantized, bias: Tensor | None, device: torch.device) -> Matrix:
    matrix = matrix.map_rows(lambda tensor: tensor.to(device))
    inputs, group = matrix.shape[1], matrix.shared_group(STEP)
    steps = functional.pad(matrix.codes, (0, -inputs % STEP)).unflatten(1, (-1, STEP))
    if matrix.bits < 8:
        high = [_merged(steps >> 4, matrix.bits - 4)] if matrix.bits > 4 else []
        steps = torch.cat([_merged(steps & 15, 4), *high], 2)

    def factor(role: Role) -> Tensor | None:
        if (values := matrix.combined(role, group)) is None:
            return None
        dtype = next(each.values.dtype for each in matrix.factors if each.role == role)
        return padded(values, 1, STEP // group).to(dtype).T.contiguous()

    weight, input_type = steps.flatten(1), _input_type(matrix, group)
    if input_type:
        weight = (weight if matrix.floating else weight ^ 128).view(input_type)
    return Matrix(
        weight.contiguous(),
        bias,
        factor("scale"),
        factor("zero"),
        factor("min"),
        None if matrix.order is None else matrix.order.to(device, torch.int32),
        Coding(inputs, matrix.bits, matrix.floating, matrix.zero, group),
        input_type,
    )


def _input_type(matrix: Quantized, group: int) -> torch.dtype | None:
    """A product of 8-bit operands needs a single scale for each step, and nothing else."""
    if not matrix.rounds_inputs or group < STEP or len(matrix.factors) > 1 or matrix.order is not None:
        return None
    return torch.int8 if not matrix.floating else FP8 if has_fp8() else None


def _merged(codes: Tensor, bits: int) -> Tensor:
    first, *others = codes.chunk(8 // bits, -1)
    for index, other in enumerate(others, 1):
        first = first | other << bits * index
    return first


def _split(data: Tensor, bits: int) -> Tensor:
    return torch.cat([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)


def values(matrix: Matrix) -> Tensor:
    """The float32 weights of a packed matrix, or of a stack. A graph can capture it for a single one."""
    if matrix.weight.ndim == 3:
        return torch.stack([values(matrix.expert(index)) for index in range(len(matrix.weight))])
    assert matrix.coding is not None
    inputs, bits, floating, zero, group = matrix.coding
    codes = matrix.weight.view(torch.uint8).unflatten(1, (-1, STEP * bits // 8))
    if matrix.input_type == torch.int8:
        codes = codes ^ 128
    elif bits < 8:
        low, high = codes.tensor_split([STEP // 2], -1)
        codes = _split(low, 4) | _split(high, bits - 4) << 4 if bits > 4 else _split(low, 4)
    stored: dict[Role, Tensor | None] = {"scale": matrix.scales, "zero": matrix.zeros, "min": matrix.mins}
    factors = tuple(Factor(role, group, each.T) for role, each in stored.items() if each is not None)
    whole = Quantized(codes.flatten(1)[:, :inputs], bits, factors, zero, floating)
    return replace(whole, order=matrix.order).values()
