"""A model's tensors on one device, in the form that `Ops` takes them."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from slotwise_kernels.layers import forward as f
from slotwise_kernels.layers.ops import Matrix, Mixture, Norm, Ops, Recurrence, Rotary
from slotwise_kernels.layers.quantized import Stored, alike, join, runs_of
from slotwise_kernels.layers.spec import DecoderSpec, Experts, WeightFormat, Weights


def _stack(matrices: list[Matrix]) -> Matrix:
    tensors = [matrix.tensors() for matrix in matrices]
    return matrices[0].with_tensors(
        {name: torch.stack([own[name] for own in tensors]) for name in tensors[0]}
    )


class Parameters:
    """Copies what each operation needs from a checkpoint to the device, and counts the bytes."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        ops: Ops[Any],
        weight_format: WeightFormat,
        device: torch.device,
    ) -> None:
        self._spec, self._weights, self._ops = spec, weights, ops
        self._format, self._device = weight_format, device
        # The head decides the logits directly, so the tables are never rounded more coarsely than to int8.
        self._table_format: WeightFormat = "int8" if weight_format in ("int4", "fp8") else weight_format
        self._shapes, self.loaded_bytes = spec.shapes(), 0
        self.matrices: dict[str, Matrix] = {}  # the tables, and the stacks with a matrix for each head
        # Matrices that read the same input go by the name of the first. Neighbours of one kind are joined.
        self.products: dict[str, list[Matrix]] = {}
        self.columns: dict[str, dict[str, slice]] = {}  # each one's share of such a product's result
        self.norms: dict[str, Norm] = {}
        self.vectors: dict[str, Tensor] = {}
        self.mixtures: dict[int, Mixture] = {}  # by layer, as are the recurrences
        self.recurrences: dict[int, Recurrence] = {}
        axes = spec.pictures and spec.pictures.axes
        self.rotaries = [
            Rotary(
                index,
                torch.tensor(kind.frequencies, dtype=torch.float64, device=device),
                kind.amplitude,
                kind.window > 0,
                kind.query_growth,
                kind.query_period,
                torch.tensor(axes, dtype=torch.int32, device=device) if axes else None,
            )
            for index, kind in enumerate(spec.kinds)
        ]
        if not spec.tied_head:
            self._load_table("head")

    @property
    def head(self) -> Matrix:
        return self.matrices["embed" if self._spec.tied_head else "head"]

    def load(self, operation: f.Operation) -> None:
        match operation:
            case f.Embed(_, table, _) if table not in self.matrices:
                self._load_table(table)
            case f.Normalize(_, _, norm, _, eps):
                self._load_norms(norm, eps=eps, copies=self._spec.ranks if operation.across_ranks else 1)
            case f.AddBranch(post_norm, norm, scale):
                self._load_norms(post_norm, norm, eps=self._spec.norm_eps)
                if scale:
                    self.vectors[scale] = self._vector(scale)
            case f.Project(_, _, matrices):
                self._load_product(*matrices)
            case f.ProjectHeads(matrix=name):
                self.matrices[name] = _stack([self._pack(head, None) for head in self._weights[name]])
            case f.Attend(q_norm=q_norm, k_norm=k_norm, sinks=sinks):
                self._load_norms(q_norm, k_norm, eps=self._spec.norm_eps)
                if sinks:
                    self.vectors[sinks] = self._vector(sinks)
            case f.Recur(layer, net):
                names = (f"layers.{layer}.{name}" for name in ("conv", "decay_rate", "decay_bias"))
                self.recurrences[layer] = Recurrence(net, *map(self._vector, names))
            case f.FeedForward(layer, mlp):
                self._load_product(*(f"layers.{layer}.{name}" for name in mlp.inputs))
                self._load_product(f"layers.{layer}.down")
            case f.Mix(layer, experts):
                self.mixtures[layer] = self._mixture(f"layers.{layer}.", experts)

    def _load_table(self, name: str) -> None:
        self.matrices[name] = self._pack(self._read(name), self._bias([name]), self._table_format)

    def _load_product(self, *names: str) -> None:
        parts = list(map(self._read, names))
        self.products[names[0]] = [
            self._pack(join(parts[run]), self._bias(names[run])) for run in runs_of(parts)
        ]
        bounds = pairwise(accumulate(map(len, parts), initial=0))
        self.columns[names[0]] = {name: slice(*ends) for name, ends in zip(names, bounds, strict=True)}

    def _load_norms(self, *names: str | None, eps: float, copies: int = 1) -> None:
        for name in filter(None, names):
            bias = self._vector(f"{name}.bias").repeat(copies) if f"{name}.bias" in self._weights else None
            self.norms[name] = Norm(
                self._vector(name).repeat(copies), bias, eps, centered=self._spec.norm == "layer"
            )

    def _mixture(self, at: str, experts: Experts) -> Mixture:
        def stacked(*names: str) -> Matrix:
            each = [[f"{at}experts.{number}.{name}" for name in names] for number in range(experts.total)]
            joined: Iterable[Stored] = (join(list(map(self._read, own))) for own in each)
            if self._format == "published":
                joined = alike(list(joined))
            return _stack([self._pack(one, self._bias(own)) for one, own in zip(joined, each, strict=True)])

        # The router is never quantized: it is small, and an error in it picks another expert.
        floats: WeightFormat = self._format if self._format in ("fp32", "published") else "bf16"
        router = self._pack(self._weights[at + "router"], self._bias([at + "router"]), floats)
        return Mixture(
            router,
            stacked("gate", "up"),
            stacked("down"),
            experts,
            self._vector(at + "choice_bias") if experts.choice_bias else None,
            self._vector(at + "expert_scales") if experts.scaled else None,
        )

    def _read(self, name: str) -> Stored:
        return self._weights.stored(name) if self._format == "published" else self._weights[name]

    def _bias(self, names: Sequence[str]) -> Tensor | None:
        """Of these matrices, joined."""
        weights = self._weights
        if not any(f"{name}.bias" in weights for name in names):
            return None
        return torch.cat(
            [
                weights[f"{name}.bias"].float().cpu()
                if f"{name}.bias" in weights
                else torch.zeros(self._shapes[name][0])
                for name in names
            ]
        )

    def _pack(self, weight: Stored, bias: Tensor | None, weight_format: WeightFormat | None = None) -> Matrix:
        matrix = self._ops.pack(weight, bias, weight_format or self._format, self._device)
        self.loaded_bytes += sum(tensor.nbytes for tensor in matrix.tensors().values())
        return matrix

    def _vector(self, name: str) -> Tensor:
        vector = self._weights[name].to(self._device, torch.float32, copy=True).contiguous()
        self.loaded_bytes += vector.nbytes
        return vector
