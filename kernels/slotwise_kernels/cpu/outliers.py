"""Keeps an MLP's outlier neurons out of the integer formats.

In trained models, a few neurons of an early layer give the first token "massive activations", a thousand
times the usual size, and a few neurons of the last layers take them away again. The prediction comes from
what is left, so a rounding error of 0.1% in those neurons swamps it. They have far larger weights than their
neighbours, which finds them without running the model. They are moved to a small MLP of their own, in floats,
whose result is added to that of the rest.
"""

from collections.abc import Iterator, Mapping

from slotwise_kernels.cpu.formats import GROUP
from slotwise_kernels.cpu.packing import padded
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Quantized, Stored, as_floats, slabs
from slotwise_kernels.layers.spec import Adapter, Mlp

NUM_OUTLIERS = GROUP
# A neuron's gain is the product of its weights' norms. In an ordinary layer of SmolLM2, the largest is under
# 5 times the median.
_OUTLIER_GAIN = 8
# Decoding takes long, so quantized weights are first judged by the scales of their gate and up rows. By
# those, the outliers in SmolLM2 are over 11 times the median.
_SUSPECT_GAIN = 5


def outliers_name(layer: str) -> str:
    """The name of the small MLP, and of the packed section that lists its neurons."""
    return f"{layer}.outliers"


def find_outliers(tensors: Mapping[str, Stored], layer: str, mlp: Mlp, norm: Tensor) -> Tensor | None:
    """The neurons with the largest gains, if any of them is an outlier. `norm` multiplies the MLP's input."""

    def floats(name: str) -> Iterator[Tensor]:
        return (as_floats(slab).float() for slab in slabs(tensors[f"{layer}.{name}"]))

    quantized = [each for name in mlp.inputs if isinstance(each := tensors[f"{layer}.{name}"], Quantized)]
    if len(quantized) == len(mlp.inputs) and not _look_suspect(quantized, norm):
        return None
    gains = torch.stack([slab.square().sum(0) for slab in floats("down")]).sum(0).sqrt()
    for name in mlp.inputs:
        gains *= torch.cat([torch.linalg.vector_norm(slab * norm.float(), dim=1) for slab in floats(name)])
    if len(gains) < NUM_OUTLIERS or gains.max() <= _OUTLIER_GAIN * gains.median():
        return None
    return gains.topk(NUM_OUTLIERS).indices.sort().values


def _look_suspect(matrices: list[Quantized], norm: Tensor) -> bool:
    gains = torch.ones(len(matrices[0]))
    for matrix in matrices:
        inputs, group = matrix.shape[1], matrix.shared_group(GROUP)
        scales, sizes = matrix.combined("scale", group), norm.float().expand(inputs)
        assert scales is not None
        sizes = sizes if matrix.order is None else sizes[matrix.order]
        gains *= (scales * padded(sizes[None], 1, group).view(-1, group).norm(dim=1)).norm(dim=1)
    return bool(gains.max() > _SUSPECT_GAIN * gains.median())


def split_weights(tensors: Mapping[str, Stored], layer: str, neurons: Tensor) -> dict[str, Stored]:
    """One MLP's matrices and biases -> those of both MLPs. The large one has zeros for these neurons."""
    split = dict(tensors)
    for name, tensor in tensors.items():
        part = name.removeprefix(f"{layer}.")
        small = f"{outliers_name(layer)}.{part}"
        if not isinstance(tensor, Quantized):
            if part != "down.bias":
                split[name], split[small] = _move(tensor, neurons, int(part == "down"))
        elif part == "down":  # its columns cannot be cleared, but their inputs will be zero
            split[small] = torch.cat([as_floats(slab)[:, neurons] for slab in slabs(tensor)])
        else:
            split[name] = tensor.map_rows(lambda rows: rows.index_fill(0, neurons, 0))
            split[small] = tensor[neurons].values()
    return split


def split_adapter(adapter: Adapter, outliers: Mapping[str, list[int]]) -> Adapter:
    """An adapter for a model that was split at these neurons, which are given by layer."""
    matrices = dict(adapter.matrices)
    for layer, numbers in outliers.items():
        neurons = torch.tensor(numbers)
        for part in ("gate", "up", "down"):
            name, small = f"{layer}.{part}", f"{outliers_name(layer)}.{part}"
            if name not in matrices:
                continue
            first, second = matrices[name]
            if part == "down":
                matrices[name], matrices[small] = ((each, second) for each in _move(first, neurons, 1))
            else:
                matrices[name], matrices[small] = ((first, each) for each in _move(second, neurons, 0))
    return Adapter(matrices)


def _move(tensor: Tensor, neurons: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return tensor.index_fill(dim, neurons, 0), tensor.index_select(dim, neurons)
