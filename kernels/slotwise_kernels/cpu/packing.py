"""Turn checkpoint tensors into the layouts of `formats`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.cpu.formats import FLIPS, GROUP, INT4_GROUP, PANEL, round_up
from slotwise_kernels.cpu.outliers import find_outliers, outliers_name, split_weights
from slotwise_kernels.layers import forward as f
from slotwise_kernels.layers.spec import DecoderSpec, DeltaNet, Mlp, WeightFormat, Weights
from slotwise_kernels.progress import Progress

Bytes = NDArray[np.uint8]
Section = tuple[str, Iterator[Bytes]]
_Tensors = Weights | dict[str, Tensor]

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


def _fused(weights: _Tensors, names: Sequence[str], activated: bool) -> Tensor:
    parts = [weights[name] for name in names]
    return interleaved(parts) if activated else parts[0] if len(parts) == 1 else torch.cat(parts)


def _fused_bias(weights: _Tensors, names: Sequence[str], activated: bool) -> Bytes:
    """One float32 for each output of the packed matrix."""
    parts = [
        weights[f"{name}.bias"].float() if f"{name}.bias" in weights else torch.zeros(len(weights[name]))
        for name in names
    ]
    column = interleaved([part[:, None] for part in parts]) if activated else torch.cat(parts)[:, None]
    return _bytes(padded(column, PANEL, 1)).numpy().ravel()


def _product(
    weights: _Tensors,
    name: str,
    matrices: Sequence[Sequence[str]],
    dtype: WeightFormat,
    activated: bool = False,
) -> Iterator[Section]:
    """`matrices` has the names of the fused parts of one matrix, or those of each expert's."""
    yield name, (slab for parts in matrices for slab in _matrix(_fused(weights, parts, activated), dtype))
    if any(f"{part}.bias" in weights for part in matrices[0]):
        yield f"{name}.bias", (_fused_bias(weights, parts, activated) for parts in matrices)


def _mlps(
    weights: _Tensors, name: str, owners: Sequence[str], inputs: Sequence[str], dtype: WeightFormat
) -> Iterator[Section]:
    """The two products of one MLP, or of all experts."""
    first = [[f"{owner}.{part}" for part in inputs] for owner in owners]
    yield from _product(weights, f"{name}.up", first, dtype, activated=True)
    yield from _product(weights, f"{name}.down", [[f"{owner}.down"] for owner in owners], dtype)


def _dense_mlp(weights: Weights, layer: str, mlp: Mlp, dtype: WeightFormat) -> Iterator[Section]:
    names = [f"{layer}.{part}{suffix}" for part in (*mlp.inputs, "down") for suffix in ("", ".bias")]
    tensors = {name: weights[name] for name in names if name in weights}
    # In a parallel layer without a norm of its own, the MLP reads what attention does.
    norms = (weights[name] for name in (f"{layer}.mlp_norm", f"{layer}.attn_norm") if name in weights)
    quantized = dtype in ("int4", "int8")
    if quantized and (neurons := find_outliers(tensors, layer, mlp, next(norms, torch.ones(1)))) is not None:
        tensors, small = split_weights(tensors, layer, neurons), outliers_name(layer)
        yield small, iter([_bytes(neurons).numpy()])
        yield from _mlps(tensors, small, [small], mlp.inputs, "bf16")
    yield from _mlps(tensors, layer, [layer], mlp.inputs, dtype)


def _vectors(weights: Weights, *names: str | None) -> Iterator[Section]:
    for name in filter(None, names):
        yield name, _vector(weights[name])
        if f"{name}.bias" in weights:
            yield f"{name}.bias", _vector(weights[f"{name}.bias"])


def _convolution(conv: Tensor, net: DeltaNet) -> Iterator[Bytes]:
    """[channels, conv_width] -> [key head][conv_width][that head's channels]; see `delta_net`."""
    keys = net.num_key_heads * net.key_dim
    parts = zip(conv.tensor_split([keys, 2 * keys]), (net.key_dim, net.key_dim, net.value_dim), strict=True)
    heads = [
        torch.nn.functional.pad(part.unflatten(0, (-1, size)), (0, 0, 0, -size % PANEL))
        .reshape(net.num_key_heads, -1, net.conv_width)
        for part, size in parts
    ]  # fmt: skip
    return _vector(torch.cat(heads, dim=1).transpose(1, 2))


def _sections(weights: Weights, operation: f.Operation, dtype: WeightFormat) -> Iterator[Section]:
    """What one operation reads. Fused matrices go by the name of the first, and an MLP's inputs by `up`."""
    match operation:
        case f.Embed(table=table):
            yield table, _table(weights[table], float_format(dtype))
        case f.Normalize(norm=norm):
            yield from _vectors(weights, norm)
        case f.AddBranch(post_norm, norm, scale):
            yield from _vectors(weights, post_norm, norm, scale)
        case f.Project(matrices=matrices):
            yield from _product(weights, next(iter(matrices)), [list(matrices)], dtype)
        case f.ProjectHeads(matrix=name):
            yield name, (slab for head in weights[name] for slab in _matrix(head, dtype))
        case f.Attend(q_norm=q_norm, k_norm=k_norm, sinks=sinks):
            yield from _vectors(weights, q_norm, k_norm, sinks)
        case f.Recur(number, net):
            yield f"layers.{number}.conv", _convolution(weights[f"layers.{number}.conv"], net)
            yield from _vectors(weights, f"layers.{number}.decay_rate", f"layers.{number}.decay_bias")
        case f.FeedForward(number, mlp):
            yield from _dense_mlp(weights, f"layers.{number}", mlp, dtype)
        case f.Mix(number, experts):
            layer = f"layers.{number}"
            # Rounding would change which experts are chosen.
            yield from _product(weights, f"{layer}.router", [[f"{layer}.router"]], "fp32")
            if experts.choice_bias:
                yield from _vectors(weights, f"{layer}.choice_bias")
            if experts.scaled:
                yield from _vectors(weights, f"{layer}.expert_scales")
            owners = [f"{layer}.experts.{expert}" for expert in range(experts.total)]
            yield from _mlps(weights, f"{layer}.experts", owners, experts.expert.inputs, dtype)


def pack_model(
    spec: DecoderSpec, weights: Weights, dtype: WeightFormat, progress: Progress
) -> Iterator[Section]:
    """All of a model's sections, in the order in which a step reads them."""
    for operation in f.forward_pass(spec):
        if isinstance(operation, f.Attend | f.Recur):
            progress("packing", operation.layer, spec.num_layers + 1)
        yield from _sections(weights, operation, dtype)
    progress("packing", spec.num_layers, spec.num_layers + 1)
    yield "head", _matrix(weights["embed" if spec.tied_head else "head"], head_format(dtype))
    if "head.bias" in weights:
        yield "head.bias", _vector(weights["head.bias"])
    progress("packing", spec.num_layers + 1, spec.num_layers + 1)


def packed_bytes(spec: DecoderSpec, dtype: WeightFormat) -> int:
    """About what `pack_model` will yield, padding aside."""
    per_weight = {"fp32": 4, "bf16": 2, "int8": 1 + 2 / GROUP, "int4": 0.5 + 2 / INT4_GROUP}
    sizes = {name: math.prod(shape) for name, shape in spec.shapes().items() if name != "head"}
    tables = sizes["embed"] + sizes.get("input_embed", 0)
    return int(
        (sum(sizes.values()) - tables) * per_weight[dtype]
        + tables * per_weight[float_format(dtype)]
        + sizes["embed"] * per_weight[head_format(dtype)]
    )
