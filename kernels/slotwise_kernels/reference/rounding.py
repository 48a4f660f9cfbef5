"""Simulates each weight format: rounds a matrix's values as the format would, but keeps them as float32."""

import torch
from torch import Tensor

from slotwise_kernels.cpu.formats import GROUP, INT4_GROUP
from slotwise_kernels.cpu.packing import hadamard, padded, quantize_int4, quantize_int8
from slotwise_kernels.layers.quantized import round_to_fp8
from slotwise_kernels.layers.spec import WeightFormat


def round_to_format(weight: Tensor, weight_format: WeightFormat) -> Tensor:
    """A float32 copy of weight [outputs, inputs], holding only values that the format can."""
    if weight_format in ("fp32", "published"):
        return weight.to(torch.float32, copy=True)
    if weight_format == "bf16":
        return weight.bfloat16().float()
    if weight_format == "fp8":
        return round_to_fp8(weight).values()
    # The CPU backend's own levels, so that both backends multiply by the same matrices.
    quantize, group = (quantize_int8, GROUP) if weight_format == "int8" else (quantize_int4, INT4_GROUP)
    levels, scales = quantize(hadamard(padded(weight, 1, GROUP)).unflatten(1, (-1, group)))
    values = hadamard((levels * scales.float()[..., None]).flatten(1), undo=True)
    return values[:, : weight.shape[1]].contiguous()
