"""A model's tensors on one device, in the form that `Ops` takes them."""

from typing import Any

import torch
from torch import Tensor

from slotwise_kernels.layers import forward as f
from slotwise_kernels.layers.ops import Matrix, Mixture, Norm, Ops, Recurrence, Rotary
from slotwise_kernels.layers.spec import DecoderSpec, Experts, WeightFormat, Weights


def _stack(matrices: list[Matrix]) -> Matrix:
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    return Matrix(
        torch.stack([matrix.weight for matrix in matrices]),
        torch.stack(biases) if biases else None,
        torch.stack(scales) if scales else None,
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
        # The head decides the logits directly, so the tables never drop to four bits.
        self._table_format: WeightFormat = "int8" if weight_format == "int4" else weight_format
        self.loaded_bytes = 0
        # Matrices that read the same input are stacked into one product, under the name of the first.
        self.matrices: dict[str, Matrix] = {}
        self.columns: dict[str, dict[str, slice]] = {}  # each one's share of such a product's result
        self.norms: dict[str, Norm] = {}
        self.vectors: dict[str, Tensor] = {}
        self.mixtures: dict[int, Mixture] = {}  # by layer, as are the recurrences
        self.recurrences: dict[int, Recurrence] = {}
        self.rotaries = [
            Rotary(
                index,
                torch.tensor(kind.frequencies, dtype=torch.float64, device=device),
                kind.amplitude,
                kind.window > 0,
                kind.query_growth,
                kind.query_period,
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
            case f.Embed(_, table, _):
                self._load_table(table)
            case f.Normalize(_, _, norm, _, eps):
                self._load_norms(norm, eps=eps)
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
        self.matrices[name], _ = self._fuse(name, weight_format=self._table_format)

    def _load_product(self, *names: str) -> None:
        self.matrices[names[0]], self.columns[names[0]] = self._fuse(*names)

    def _load_norms(self, *names: str | None, eps: float) -> None:
        for name in filter(None, names):
            bias = self._vector(f"{name}.bias") if f"{name}.bias" in self._weights else None
            self.norms[name] = Norm(self._vector(name), bias, eps, centered=self._spec.norm == "layer")

    def _mixture(self, at: str, experts: Experts) -> Mixture:
        def stacked(*names: str) -> Matrix:
            each = ([f"{at}experts.{number}.{name}" for name in names] for number in range(experts.total))
            return _stack([self._fuse(*own)[0] for own in each])

        # The router is never quantized: it is small, and an error in it picks another expert.
        router, _ = self._fuse(at + "router", weight_format="fp32" if self._format == "fp32" else "bf16")
        return Mixture(
            router,
            stacked("gate", "up"),
            stacked("down"),
            experts,
            self._vector(at + "choice_bias") if experts.choice_bias else None,
            self._vector(at + "expert_scales") if experts.scaled else None,
        )

    def _fuse(
        self, *names: str, weight_format: WeightFormat | None = None
    ) -> tuple[Matrix, dict[str, slice]]:
        parts = [self._weights[name] for name in names]
        columns, first = {}, 0
        for name, part in zip(names, parts, strict=True):
            columns[name] = slice(first, first + len(part))
            first += len(part)
        bias = None
        if any(f"{name}.bias" in self._weights for name in names):
            bias = torch.zeros(first)
            for name in names:
                if f"{name}.bias" in self._weights:
                    bias[columns[name]] = self._weights[f"{name}.bias"]
        return self._pack(torch.cat(parts) if len(parts) > 1 else parts[0], bias, weight_format), columns

    def _pack(self, weight: Tensor, bias: Tensor | None, weight_format: WeightFormat | None = None) -> Matrix:
        matrix = self._ops.pack(weight, bias, weight_format or self._format, self._device)
        tensors = (matrix.weight, matrix.bias, matrix.scales)
        self.loaded_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return matrix

    def _vector(self, name: str) -> Tensor:
        vector = self._weights[name].to(self._device, torch.float32, copy=True).contiguous()
        self.loaded_bytes += vector.nbytes
        return vector
