"""The kernels that `TorchModel` is built from. `reference.ops` defines what each computes."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from slotwise_kernels.spec import Activation, WeightFormat
from slotwise_kernels.step_tensors import StepTensors


@dataclass(frozen=True, slots=True)
class Matrix:
    """A matrix as one backend's `pack` stores it; only that backend looks inside."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # of integer weights


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor  # float32, as is the bias
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm, as against RMSNorm


@dataclass(frozen=True, slots=True)
class Rotary:
    """An `AttentionKind`'s rotation, on the device."""

    kind: int  # its index in the spec, and so in `StepTensors`
    frequencies: Tensor  # float64 [pairs]
    amplitude: float


class Ops(Protocol):
    """A module satisfies this. Activations may be views whose rows lie apart; their last axis is dense."""

    def pack(
        self, weight: Tensor, bias: Tensor | None, weight_format: WeightFormat, device: torch.device
    ) -> Matrix: ...

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_normalize(self, residual: Tensor, branch: Tensor, norm: Norm) -> tuple[Tensor, Tensor]: ...

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor: ...

    def store(self, k: Tensor, v: Tensor, cache: Tensor, step: StepTensors, rotary: Rotary) -> None: ...

    def attend(self, q: Tensor, cache: Tensor, step: StepTensors, rotary: Rotary, scale: float) -> Tensor: ...
