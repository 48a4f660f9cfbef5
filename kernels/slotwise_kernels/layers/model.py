"""The decoder's layers, written once over a module of kernels: `reference.ops` or its Triton twin.

Nothing here waits for the device and no shape depends on data, so a CUDA graph can capture a step.
"""

import copy
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.layers.ops import Matrix, Mixture, Norm, Ops, Rotary, StepT
from slotwise_kernels.layers.spec import DecoderSpec, WeightFormat, Weights
from slotwise_kernels.progress import Progress, no_progress


@dataclass(frozen=True, slots=True)
class _Projection:
    """Matrices that read the same input, stacked into one product."""

    matrix: Matrix
    columns: dict[str, slice]  # each one's share of the result, by its name in `Weights`


@dataclass(frozen=True, slots=True)
class _Mlp:
    gate_up: _Projection
    down: _Projection


@dataclass(frozen=True, slots=True)
class _Layer:
    rotary: Rotary
    attn_norm: Norm
    qkv: _Projection
    q_norm: Norm | None
    k_norm: Norm | None
    o: _Projection
    post_attn_norm: Norm | None
    mlp_norm: Norm | None
    mlp: _Mlp | Mixture
    post_mlp_norm: Norm | None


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
        self._rotaries = [
            Rotary(index, torch.tensor(kind.frequencies, dtype=torch.float64, device=device), kind.amplitude)
            for index, kind in enumerate(spec.kinds)
        ]

    def layer(self, number: int) -> _Layer:
        at = f"layers.{number}."
        return _Layer(
            rotary=self._rotaries[self._spec.layer_kinds[number]],
            attn_norm=self.norm(at + "attn_norm"),
            qkv=self.projection(at + "q", at + "k", at + "v"),
            q_norm=self._optional_norm(at + "q_norm"),
            k_norm=self._optional_norm(at + "k_norm"),
            o=self.projection(at + "o"),
            post_attn_norm=self._optional_norm(at + "post_attn_norm"),
            mlp_norm=self._optional_norm(at + "mlp_norm"),
            mlp=self._mixture(at) if at + "router" in self._weights else self._mlp(at),
            post_mlp_norm=self._optional_norm(at + "post_mlp_norm"),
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

    def _optional_norm(self, name: str) -> Norm | None:
        return self.norm(name) if name in self._weights else None

    def _mlp(self, at: str) -> _Mlp:
        inputs = (at + "gate", at + "up") if at + "gate" in self._weights else (at + "up",)
        return _Mlp(self.projection(*inputs), self.projection(at + "down"))

    def _mixture(self, at: str) -> Mixture:
        assert self._spec.experts is not None
        # The router is small, and an error in it picks another expert.
        router = self.projection(at + "router", weight_format="fp32" if self._format == "fp32" else "bf16")
        mlps = [self._mlp(f"{at}experts.{expert}.") for expert in range(self._spec.experts.total)]
        gate_up, down = (
            _stack([mlp.gate_up.matrix for mlp in mlps]),
            _stack([mlp.down.matrix for mlp in mlps]),
        )
        return Mixture(router.matrix, gate_up, down, self._spec.experts)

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
        if "head" in weights:
            self._head = loader.projection("head", weight_format=table_format).matrix
        self._final_norm = loader.norm("final_norm")
        self._layers: list[_Layer] = []
        for number in range(spec.num_layers):
            self._layers.append(loader.layer(number))
            progress("loading", number + 1, spec.num_layers)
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
        ops = self._ops
        residual = ops.embed(step.token_ids, self._embed)
        if self.spec.embedding_scale != 1.0:
            residual = residual * self.spec.embedding_scale
        x = ops.normalize(residual, self._layers[0].attn_norm)
        # Each residual sum is fused with the norm that follows it.
        next_norms = [*(layer.attn_norm for layer in self._layers[1:]), self._final_norm]
        for layer, cache, next_norm in zip(self._layers, pool, next_norms, strict=True):
            attended = self._attention(x, layer, cache, step)
            if self.spec.parallel_residual:
                x = x if layer.mlp_norm is None else ops.normalize(residual, layer.mlp_norm)
                residual = residual + attended
            else:
                assert layer.mlp_norm is not None
                residual, x = ops.add_normalize(residual, attended, layer.mlp_norm)
            if isinstance(layer.mlp, Mixture):
                branch = ops.mix(x, layer.mlp, self.spec.activation)
            else:
                branch = self._feed_forward(x, layer.mlp, step)
            branch = self._normalize(branch, layer.post_mlp_norm)
            residual, x = ops.add_normalize(residual, branch, next_norm)
        return x

    def _attention(self, x: Tensor, layer: _Layer, cache: Tensor, step: StepT) -> Tensor:
        spec = self.spec
        qkv = self._project(x, layer.qkv, step).unflatten(1, (-1, spec.head_dim))
        queries = self._ops.rotate_and_store(qkv, cache, step, layer.rotary, layer.q_norm, layer.k_norm)
        attended = self._ops.attend(queries, cache, step, layer.rotary, spec.attention_scale)
        return self._normalize(self._project(attended.flatten(1), layer.o, step), layer.post_attn_norm)

    def _feed_forward(self, x: Tensor, mlp: _Mlp, step: StepT) -> Tensor:
        gated = len(mlp.gate_up.columns) == 2
        hidden = self._ops.activate(self._project(x, mlp.gate_up, step), self.spec.activation, gated)
        return self._project(hidden, mlp.down, step)

    def _project(self, x: Tensor, projection: _Projection, step: StepT) -> Tensor:
        y = self._ops.linear(x, projection.matrix)
        self._ops.add_adapters(y, x, projection.columns, step)
        return y

    def _normalize(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if norm is None else self._ops.normalize(x, norm)
