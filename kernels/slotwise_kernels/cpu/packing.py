"""Turn checkpoint tensors into the layouts of `formats`."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.cpu.formats import FLIPS, GROUP, INT4_GROUP, PANEL
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.spec import WeightFormat

Bytes = NDArray[np.uint8]
Section = tuple[str, Iterator[Bytes]]

_INT4_PEAKS = (7.0, 7.5, 8.0, 8.5, 9.0)  # levels tried for a group's largest weight
_HADAMARD = [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)]
_TRANSFORM = np.array(FLIPS)[:, None] * np.array(_HADAMARD) / GROUP**0.5


def float_format(weights: WeightFormat) -> WeightFormat:
    """For what is not quantized: the embedding table and adapters."""
    return "fp32" if weights == "fp32" else "bf16"


def unquantized_format(weights: WeightFormat) -> WeightFormat:
    """For a matrix that the checkpoint has as floats."""
    return "bf16" if weights == "published" else weights


def outliers_format(weights: WeightFormat) -> WeightFormat:
    """Quantized weights are not exact in bf16."""
    return "fp32" if weights == "published" else "bf16"


def head_format(weights: WeightFormat) -> WeightFormat:
    """The output projection keeps at least 8 bits, since its errors go straight into the logits."""
    return "int8" if weights == "int4" else weights


def padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Pad with zeros until the sides are multiples of `rows` and `columns`."""
    extra = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    return torch.nn.functional.pad(matrix, extra) if any(extra) else matrix


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


def hadamard(matrix: Tensor, *, undo: bool = False) -> Tensor:
    """Apply the transform that `formats` describes to each group of [..., whole groups], giving float32.

    In float64, so that the order of a library's sums cannot make two machines round a weight differently.
    """
    groups = matrix.double().reshape(-1, GROUP)
    return (groups @ torch.from_numpy(_TRANSFORM.T if undo else _TRANSFORM)).reshape(matrix.shape).float()


def quantize_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """[..., group] -> levels of that shape, and bf16 scales [...]."""
    scales = (groups.abs().amax(-1) / 127).bfloat16()
    return (groups / scales.float().clamp_min(1e-30)[..., None]).round().clamp(-128, 127), scales


def quantize_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """As `quantize_int8`. Levels run from -8 to 7, so the scale's sign makes the largest one negative."""
    peaks = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    unit = groups / -peaks.where(peaks.abs() > 1e-30, 1.0)
    scales, gains = [], []
    for level in _INT4_PEAKS:
        levels = (unit * level).round_().clamp_(-8, 7)
        match = (levels * groups).sum(-1)
        scales.append(match / (levels * levels).sum(-1).clamp_min(1))  # least squares
        gains.append(match * scales[-1])
    best = torch.stack(scales, -1).gather(-1, torch.stack(gains, -1).argmax(-1, keepdim=True)).bfloat16()
    return (groups / best.float().where(best != 0, 1.0)).round_().clamp_(-8, 7), best[..., 0]


def pack_panels(matrix: Tensor, dtype: WeightFormat) -> Bytes:
    """[whole panels, inputs] -> bytes. The integer formats need whole groups of inputs."""
    panels = matrix.shape[0] // PANEL
    if dtype in ("fp32", "bf16"):
        values = matrix.to(torch.float32 if dtype == "fp32" else torch.bfloat16)
        return as_bytes(values.reshape(panels, PANEL, -1).transpose(1, 2)).numpy().ravel()
    quantize, span = (quantize_int8, GROUP) if dtype == "int8" else (quantize_int4, INT4_GROUP)
    levels, scales = quantize(hadamard(matrix).reshape(panels, PANEL, -1, span))
    quads = (levels + (128 if dtype == "int8" else 8)).to(torch.uint8).view(torch.int32)
    if dtype == "int4":
        quads = quads[..., 0::2] | quads[..., 1::2] << 4
    packed = as_bytes(quads.permute(0, 2, 3, 1)).flatten(2)  # [panel][span][quad][output]
    return torch.cat([packed, as_bytes(scales.transpose(1, 2))], dim=2).numpy().ravel()


def interleaved(parts: Sequence[Tensor]) -> Tensor:
    """Alternate groups of gate and up rows, so that one task has all that a group of results needs."""
    groups = [padded(part, GROUP, 1).unflatten(0, (-1, GROUP)) for part in parts]
    return torch.stack(groups, dim=1).flatten(0, 2)
