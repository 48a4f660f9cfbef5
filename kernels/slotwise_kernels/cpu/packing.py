"""Turn checkpoint tensors into the layouts of `formats`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.cpu.formats import FLIPS, GROUP, INT4_GROUP, PANEL, round_up
from slotwise_kernels.layers.spec import DecoderSpec, Experts, WeightFormat, Weights
from slotwise_kernels.progress import Progress

Bytes = NDArray[np.uint8]
Section = tuple[str, Iterator[Bytes]]

_SLAB_VALUES = 1 << 18  # converted at a time: fits the cache, and bounds temporary memory
_INT4_PEAKS = (7.0, 7.5, 8.0, 8.5, 9.0)  # levels tried for a group's largest weight
_HADAMARD = [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)]
_TRANSFORM = (torch.tensor(FLIPS)[:, None] * torch.tensor(_HADAMARD)).double().div(GROUP**0.5)


def float_format(weights: WeightFormat) -> WeightFormat:
    """For what is not quantized: the embedding table and adapters."""
    return "fp32" if weights == "fp32" else "bf16"


def head_format(weights: WeightFormat) -> WeightFormat:
    """The output projection keeps at least 8 bits, since its errors go straight into the logits."""
    return "int8" if weights == "int4" else weights


def padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Pad with zeros until the sides are multiples of `rows` and `columns`."""
    extra = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    return torch.nn.functional.pad(matrix, extra) if any(extra) else matrix


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


def hadamard(matrix: Tensor, *, undo: bool = False) -> Tensor:
    """Apply the transform that `formats` describes to each group of [..., whole groups], giving float32.

    In float64, so that the order of a library's sums cannot make two machines round a weight differently.
    """
    groups = matrix.double().reshape(-1, GROUP)
    return (groups @ (_TRANSFORM.T if undo else _TRANSFORM)).reshape(matrix.shape).float()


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
        return _bytes(values.reshape(panels, PANEL, -1).transpose(1, 2)).numpy().ravel()
    quantize, span = (quantize_int8, GROUP) if dtype == "int8" else (quantize_int4, INT4_GROUP)
    levels, scales = quantize(hadamard(matrix).reshape(panels, PANEL, -1, span))
    quads = (levels + (128 if dtype == "int8" else 8)).to(torch.uint8).view(torch.int32)
    if dtype == "int4":
        quads = quads[..., 0::2] | quads[..., 1::2] << 4
    packed = _bytes(quads.permute(0, 2, 3, 1)).flatten(2)  # [panel][span][quad][output]
    return torch.cat([packed, _bytes(scales.transpose(1, 2))], dim=2).numpy().ravel()


def interleaved(parts: Sequence[Tensor]) -> Tensor:
    """Alternate groups of gate and up rows, so that one task has all that a group of results needs."""
    groups = [padded(part, GROUP, 1).unflatten(0, (-1, GROUP)) for part in parts]
    return torch.stack(groups, dim=1).flatten(0, 2)


def _slabs(matrix: Tensor) -> Iterator[Tensor]:
    yield from matrix.split(round_up(_SLAB_VALUES // matrix.shape[1] + 1, PANEL))


def _matrix(matrix: Tensor, dtype: WeightFormat) -> Iterator[Bytes]:
    for slab in _slabs(matrix):
        yield pack_panels(padded(slab, PANEL, GROUP), dtype)


def _vector(vector: Tensor) -> Iterator[Bytes]:
    yield _bytes(padded(vector.float().reshape(1, -1), 1, GROUP)).numpy().ravel()


def _table(table: Tensor, dtype: WeightFormat) -> Iterator[Bytes]:
    for slab in _slabs(table):
        yield (
            _bytes(padded(slab, 1, GROUP).to(torch.float32 if dtype == "fp32" else torch.bfloat16))
            .numpy()
            .ravel()
        )


def _fused(weights: Weights, names: Sequence[str], activated: bool) -> Tensor:
    parts = [weights[name] for name in names]
    return interleaved(parts) if activated else parts[0] if len(parts) == 1 else torch.cat(parts)


def _product(
    weights: Weights, name: str, parts: Sequence[str], dtype: WeightFormat, activated: bool = False
) -> Iterator[Section]:
    yield name, _matrix(_fused(weights, parts, activated), dtype)
    if any(f"{part}.bias" in weights for part in parts):
        biases = [
            weights[f"{part}.bias"].float() if f"{part}.bias" in weights else torch.zeros(len(weights[part]))
            for part in parts
        ]
        yield (
            f"{name}.bias",
            _vector(interleaved([b[:, None] for b in biases]) if activated else torch.cat(biases)),
        )


def _experts(
    weights: Weights, layer: str, count: int, parts: Sequence[str], dtype: WeightFormat
) -> Iterator[Bytes]:
    for expert in range(count):
        names = [f"{layer}.experts.{expert}.{part}" for part in parts]
        yield from _matrix(_fused(weights, names, activated=len(parts) > 1), dtype)


def _norm(weights: Weights, name: str) -> Iterator[Section]:
    yield name, _vector(weights[name])
    if f"{name}.bias" in weights:
        yield f"{name}.bias", _vector(weights[f"{name}.bias"])


def pack_model(
    spec: DecoderSpec, weights: Weights, dtype: WeightFormat, progress: Progress
) -> Iterator[Section]:
    """All of a model's sections, in the order in which a step reads them."""
    yield "embed", _table(weights["embed"], float_format(dtype))
    for number, layer_spec in enumerate(spec.layers):
        progress("packing", number, spec.num_layers + 1)
        layer, part = f"layers.{number}", layer_spec.feed_forward
        for norm in layer_spec.norms:
            yield from _norm(weights, f"{layer}.{norm}")
        yield from _product(weights, f"{layer}.qkv", [f"{layer}.{name}" for name in "qkv"], dtype)
        yield from _product(weights, f"{layer}.o", [f"{layer}.o"], dtype)
        if isinstance(part, Experts):
            # Rounding would change which experts are chosen.
            yield from _product(weights, f"{layer}.router", [f"{layer}.router"], "fp32")
            yield f"{layer}.up", _experts(weights, layer, part.total, part.expert.inputs, dtype)
            yield f"{layer}.down", _experts(weights, layer, part.total, ("down",), dtype)
        else:
            inputs = [f"{layer}.{name}" for name in part.inputs]
            yield from _product(weights, f"{layer}.up", inputs, dtype, activated=True)
            yield from _product(weights, f"{layer}.down", [f"{layer}.down"], dtype)
    yield from _norm(weights, "final_norm")
    yield "head", _matrix(weights["embed" if spec.tied_head else "head"], head_format(dtype))
    if "head.bias" in weights:
        yield "head.bias", _vector(weights["head.bias"])
    progress("packing", spec.num_layers + 1, spec.num_layers + 1)


def packed_bytes(spec: DecoderSpec, dtype: WeightFormat) -> int:
    """About what `pack_model` will yield, padding aside."""
    per_weight = {"fp32": 4, "bf16": 2, "int8": 1 + 2 / GROUP, "int4": 0.5 + 2 / INT4_GROUP}
    layers = sum(math.prod(shape) for name, shape in spec.shapes().items() if name.startswith("layers."))
    tables = spec.vocab_size * (per_weight[float_format(dtype)] + per_weight[head_format(dtype)])
    return int(layers * per_weight[dtype] + spec.hidden_size * tables)
