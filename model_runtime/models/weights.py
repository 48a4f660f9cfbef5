"""A checkpoint's tensors under our names, checked against the spec before any is read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from model_runtime.errors import StartError
from model_runtime.models.families import Family
from slotwise_kernels.layers.spec import DecoderSpec, Experts

# Masks and tables that older checkpoints saved, and that follow from the config.
_BUFFER = re.compile(r"\.(rotary_emb\.inv_freq|attention\.(masked_)?bias)$")


class TensorSource(Protocol):
    """Tensors under a file's own names."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Tensor:
        """A tensor in memory of its own, so that no page of the file stays resident."""


@dataclass(frozen=True, slots=True)
class Part:
    """Where one of our tensors lies in a checkpoint's module, which may hold others too."""

    module: str
    shape: tuple[int, ...]  # ours
    first_row: int
    module_rows: int
    interleaved: int = 1  # the module's rows repeat their pattern this many times

    @property
    def module_shape(self) -> tuple[int, ...]:
        return (self.module_rows, *self.shape[1:])

    def cut(self, tensor: Tensor) -> Tensor:
        """Our rows of the module's weight, of its bias, or of an adapter's second factor."""
        first, rows = self.first_row // self.interleaved, self.shape[0] // self.interleaved
        repeats = tensor.reshape(self.interleaved, -1, *tensor.shape[1:])
        return repeats[:, first : first + rows].flatten(0, 1)


def layer_parts(spec: DecoderSpec, family: Family, layer: int) -> dict[str, Part]:
    """Where each of one layer's tensors lies in a checkpoint, by our name."""
    shapes, part = spec.layers[layer].shapes(spec.hidden_size), spec.layers[layer].feed_forward
    table = {name: module for name, module in family.layer.items() if name in shapes}
    parts = {}
    for name, module in table.items():
        sharing = [other for other in table if table[other] == module]
        rows = [shapes[other][0] for other in sharing]
        parts[f"layers.{layer}.{name}"] = Part(
            f"{family.layers}.{layer}.{module}",
            shapes[name],
            first_row=sum(rows[: sharing.index(name)]),
            module_rows=sum(rows),
            interleaved=spec.num_heads if family.fused_by_head and len(sharing) > 1 else 1,
        )
    for expert in range(part.total if isinstance(part, Experts) else 0):
        for name, module in family.expert.items():
            stored, ours = f"{family.layers}.{layer}.{module.format(expert)}", f"experts.{expert}.{name}"
            parts[f"layers.{layer}.{ours}"] = Part(stored, shapes[ours], 0, shapes[ours][0])
    return parts


class CheckpointWeights:
    """Implements `spec.Weights`. A tensor that is missing, misshapen or unknown refuses the checkpoint."""

    def __init__(self, source: TensorSource, spec: DecoderSpec, family: Family, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self._source, self._norm_offset = source, family.norm_offset
        self._tensors: dict[str, tuple[str, Part]] = {}
        for name, part in _parts(spec, family):
            self._expect(name, f"{part.module}.weight", part, part.module_shape)
            if f"{part.module}.bias" in source.shapes:
                self._expect(f"{name}.bias", f"{part.module}.bias", part, (part.module_rows,))
        # Checkpoints often store a head even though it is tied; that copy is ignored.
        known = {stored for stored, _ in self._tensors.values()} | {family.outer["head"] + ".weight"}
        for stored in source.shapes:
            if stored not in known and not stored.startswith(family.unused) and not _BUFFER.search(stored):
                raise StartError(f"the tensor {stored} has no place in this {spec.family} model")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        stored, part = self._tensors[name]
        tensor = part.cut(self._source.read(stored))
        return tensor.float() + self._norm_offset if self._norm_offset and name.endswith("norm") else tensor

    def _expect(self, name: str, stored: str, part: Part, shape: tuple[int, ...]) -> None:
        found = self._source.shapes.get(stored)
        if found is None:
            raise StartError(f"the checkpoint lacks the tensor {stored}")
        if found != shape:
            raise StartError(f"the tensor {stored} is {list(found)}, but the config makes it {list(shape)}")
        self._tensors[name] = (stored, part)


def _parts(spec: DecoderSpec, family: Family) -> Iterator[tuple[str, Part]]:
    shapes = spec.shapes()
    for name, module in family.outer.items():
        if name in shapes:
            yield name, Part(module, shapes[name], 0, shapes[name][0])
    for layer in range(spec.num_layers):
        yield from layer_parts(spec, family, layer).items()
