"""The decoder in PyTorch, over a set of kernels: `reference.ops` or the GPU's.

Nothing here waits for the device and no shape depends on data, so a CUDA graph can capture a step.
"""

import copy
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.layers.forward import AddBranch, Attend, FeedForward, forward_pass
from slotwise_kernels.layers.ops import Matrix, Mixture, Norm, Ops, Rotary, StepT
from slotwise_kernels.layers.spec import DecoderSpec, Experts, Mlp, WeightFormat, Weights
from slotwise_kernels.progress import Progress, no_progress


@dataclass(frozen=True, slots=True)
class _Projection:
    """Matrices that read the same input, stacked into one product."""

    matrix: Matrix
    columns: dict[str, slice]  # each matrix's columns of the result, by its name in `Weights`


@dataclass(frozen=True, slots=True)
class _Mlp:
    gate_up: _Projection
    down: _Projection
    gated: bool


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: _Projection
    o: _Projection
    feed_forward: _Mlp | Mixture


def _stack(matrices: list[Matrix]) -> Matrix:
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    return Matrix(
        torch.stack([matrix.weight for matrix in matrices]),
        torch.stack(biases) if biases else None,
        torch.stack(scales) if scales else None,
    )


class _Loader:
    """Copies a checkpoint's tensors to the device, counting their bytes."""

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
        self.loaded_bytes = 0

    def layer(self, number: int) -> _Layer:
        at, part = f"layers.{number}.", self._spec.layers[number].feed_forward
        return _Layer(
            self.projection(at + "q", at + "k", at + "v"),
            self.projection(at + "o"),
            self._mixture(at, part) if isinstance(part, Experts) else self._mlp(at, part),
        )

    def projection(self, *names: str, weight_format: WeightFormat | None = None) -> _Projection:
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
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        matrix = self._ops.pack(weight, bias, weight_format or self._format, self._device)
        self._count(matrix.weight, matrix.bias, matrix.scales)
        return _Projection(matrix, columns)

    def norm(self, name: str) -> Norm:
        def vector(key: str) -> Tensor:
            return self._weights[key].to(self._device, torch.float32, copy=True)

        weight, bias = vector(name), vector(f"{name}.bias") if f"{name}.bias" in self._weights else None
        self._count(weight, bias)
        return Norm(weight, bias, self._spec.norm_eps, centered=self._spec.norm == "layer")

    def _mlp(self, at: str, mlp: Mlp) -> _Mlp:
        gate_up = self.projection(*(at + name for name in mlp.inputs))
        return _Mlp(gate_up, self.projection(at + "down"), mlp.gated)

    def _mixture(self, at: str, experts: Experts) -> Mixture:
        # The router is never quantized: it is small, and an error in it picks another expert.
        router = self.projection(at + "router", weight_format="fp32" if self._format == "fp32" else "bf16")
        mlps = [self._mlp(f"{at}experts.{number}.", experts.expert) for number in range(experts.total)]
        gate_up = _stack([mlp.gate_up.matrix for mlp in mlps])
        return Mixture(router.matrix, gate_up, _stack([mlp.down.matrix for mlp in mlps]), experts)

    def _count(self, *tensors: Tensor | None) -> None:
        self.loaded_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)


class TorchModel(Generic[StepT]):
    """One model's weights on one device. The caller owns the KV pool, and each step brings its adapters."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        ops: Ops[StepT],
        weight_format: WeightFormat,
        device: torch.device,
        progress: Progress = no_progress,
    ) -> None:
        self.spec, self._ops = spec, ops
        loader = _Loader(spec, weights, ops, weight_format, device)
        # The head decides the logits directly, so it never drops to four bits.
        table_format: WeightFormat = "int8" if weight_format == "int4" else weight_format
        self._embed = loader.projection("embed", weight_format=table_format).matrix
        self._head = self._embed
        if not spec.tied_head:
            self._head = loader.projection("head", weight_format=table_format).matrix
        self._rotaries = [
            Rotary(index, torch.tensor(kind.frequencies, dtype=torch.float64, device=device), kind.amplitude)
            for index, kind in enumerate(spec.kinds)
        ]
        self._norms: dict[str | None, Norm] = {"final_norm": loader.norm("final_norm")}
        self._layers: list[_Layer] = []
        for number, layer in enumerate(spec.layers):
            names = [f"layers.{number}.{name}" for name in layer.norms]
            self._norms.update((name, loader.norm(name)) for name in names)
            self._layers.append(loader.layer(number))
            progress("loading", number + 1, spec.num_layers)
        self._operations = forward_pass(spec)
        self.weight_bytes = loader.loaded_bytes

    def with_ops(self, ops: Ops[StepT]) -> "TorchModel[StepT]":
        """The same weights under other kernels, which must read the same packing."""
        model = copy.copy(self)
        model._ops = ops
        return model

    def pool_shape(self, num_blocks: int) -> tuple[int, ...]:
        spec = self.spec
        return (spec.num_layers, 2, num_blocks, spec.num_kv_heads, BLOCK_TOKENS, spec.head_dim)

    def logits(self, hidden: Tensor) -> Tensor:
        """Rows of `forward`'s result -> float32 [rows, vocab]"""
        return self._ops.logits(hidden, self._head)

    def forward(self, step: StepT, pool: Tensor) -> Tensor:
        """Write the step's keys and values to `pool`; returns the final states [tokens, hidden]."""
        ops, norms, caches = self._ops, self._norms, pool.unbind()
        residual = ops.embed(step.token_ids, self._embed)
        if self.spec.embedding_scale != 1.0:
            residual = residual * self.spec.embedding_scale
        x = branch = residual  # the operations write each before they read it
        for operation in self._operations:
            if isinstance(operation, AddBranch):
                if operation.post_norm:
                    branch = ops.normalize(branch, norms[operation.post_norm])
                if operation.norm:
                    residual, x = ops.add_normalize(residual, branch, norms[operation.norm])
                else:
                    residual = residual + branch
            elif isinstance(operation, Attend):
                branch = self._attend(x, operation, caches[operation.layer], step)
            elif isinstance(operation, FeedForward):
                branch = self._feed_forward(x, self._layers[operation.layer].feed_forward, step)
            else:
                x = ops.normalize(residual, norms[operation.norm])
        return x

    def _attend(self, x: Tensor, operation: Attend, cache: Tensor, step: StepT) -> Tensor:
        layer, rotary = self._layers[operation.layer], self._rotaries[operation.attention.kind]
        q_norm, k_norm = self._norms.get(operation.q_norm), self._norms.get(operation.k_norm)
        qkv = self._project(x, layer.qkv, step).unflatten(1, (-1, self.spec.head_dim))
        queries = self._ops.rotate_and_store(qkv, cache, step, rotary, q_norm, k_norm)
        attended = self._ops.attend(queries, cache, step, rotary, operation.attention.scale)
        return self._project(attended.flatten(1), layer.o, step)

    def _feed_forward(self, x: Tensor, part: _Mlp | Mixture, step: StepT) -> Tensor:
        if isinstance(part, Mixture):
            return self._ops.mix(x, part, self.spec.activation)
        hidden = self._ops.activate(self._project(x, part.gate_up, step), self.spec.activation, part.gated)
        return self._project(hidden, part.down, step)

    def _project(self, x: Tensor, projection: _Projection, step: StepT) -> Tensor:
        y = self._ops.linear(x, projection.matrix)
        self._ops.add_adapters(y, x, projection.columns, step)
        return y
