"""What each weight format does to a matrix's values, without its storage."""

import torch
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.spec import WeightFormat

_GROUP_INPUTS = 32


def round_to_format(weight: Tensor, weight_format: WeightFormat) -> Tensor:
    """A float32 copy of weight [outputs, inputs], holding only values that the format can."""
    if weight_format == "fp32":
        return weight.to(torch.float32, copy=True)
    if weight_format == "bf16":
        return weight.bfloat16().float()
    inputs = weight.shape[1]
    groups = functional.pad(weight.float(), (0, -inputs % _GROUP_INPUTS)).unflatten(1, (-1, _GROUP_INPUTS))
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    # Four bits have no level to spare, so a group's extreme takes the one that has no opposite.
    lowest, highest = (-127, 127) if weight_format == "int8" else (-8, 7)
    scales = torch.where(extreme == 0, 1.0, extreme / lowest)
    rounded = (groups / scales).round_().clamp_(lowest, highest).mul_(scales)
    return rounded.flatten(1)[:, :inputs].contiguous()
