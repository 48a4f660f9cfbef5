"""The kernels that `TorchModel` is built from. `reference.ops` defines what each computes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from slotwise_kernels.layers.quantized import Stored
from slotwise_kernels.layers.spec import Activation, DeltaNet, Experts, WeightFormat

FP8 = torch.float8_e4m3fn
INPUT_GROUP = 128


class Coding(NamedTuple):
    """What a kernel must know of a `Quantized` matrix besides its tensors."""

    inputs: int
    bits: int
    floating: bool
    zero: int
    group: int


@dataclass(frozen=True, slots=True)
class Matrix:
    """A matrix as one backend's `pack` stores it; only that backend looks inside."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # of quantized weights: [groups of inputs, outputs], as are the next two
    zeros: Tensor | None = None
    mins: Tensor | None = None
    order: Tensor | None = None  # see `Quantized`
    coding: Coding | None = None
    input_type: torch.dtype | None = None  # if set, each INPUT_GROUP inputs are rounded to it, with a scale

    def tensors(self) -> dict[str, Tensor]:
        """By field."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def with_tensors(self, tensors: Mapping[str, Any]) -> "Matrix":
        return replace(self, **tensors)

    def expert(self, index: int) -> "Matrix":
        """One of a stack."""
        return self.with_tensors({name: tensor[index] for name, tensor in self.tensors().items()})

    def rows(self, rows: slice | Tensor) -> "Matrix":
        """Some outputs."""
        tensors = ((name, tensor) for name, tensor in self.tensors().items() if name != "order")
        return self.with_tensors({n: t[rows] if n in ("weight", "bias") else t[:, rows] for n, t in tensors})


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
    sliding: bool = False  # whether its layers use the sliding pool and its block tables
    query_growth: float = 0.0
    query_period: int = 1
    axes: Tensor | None = None  # int32 [pairs]; see `PictureSpec`


@dataclass(frozen=True, slots=True)
class Scoring:
    """How attention turns the products of queries and keys into weights; see `spec.Attention`."""

    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None  # float32 [heads]


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One `DeltaNet` layer's small tensors, in float32."""

    net: DeltaNet
    conv: Tensor  # [channels, conv_width]
    decay_rate: Tensor  # [value heads], as is the bias
    decay_bias: Tensor


@dataclass(frozen=True, slots=True)
class Mixture:
    """One layer's experts. Each tensor of `gate_up` and `down` has a first axis over them."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    experts: Experts
    choice_bias: Tensor | None = None  # float32 [experts], as are the scales
    scales: Tensor | None = None


class Heads(NamedTuple):
    """Attention's inputs, each [tokens, heads * size]. `forward.Attend` says what the last two hold."""

    queries: Tensor
    keys: Tensor | None = None
    values: Tensor | None = None


class PictureTensors(NamedTuple):
    """A step's `batch.ChunkPictures`, on the device."""

    table: Tensor
    embeddings: Tensor | None


class Tokens(Protocol):
    """The part of a step that `TorchModel` reads itself. It passes the step on to the backend's kernels."""

    @property
    def token_ids(self) -> Tensor: ...

    @property
    def pictures(self) -> PictureTensors | None: ...


StepT = TypeVar("StepT", bound=Tokens, contravariant=True)


class Ops(Protocol[StepT]):
    """A module or an object with these functions. Activations may be strided views with a dense last axis."""

    def pack(
        self, weight: Stored, bias: Tensor | None, weight_format: WeightFormat, device: torch.device
    ) -> Matrix: ...

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_normalize(
        self, residual: Tensor, branch: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor: ...

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor: ...

    def rotate_and_store(
        self,
        heads: Heads,
        cache: Tensor,
        step: StepT,
        rotary: Rotary,
        q_norm: Norm | None,
        k_norm: Norm | None,
    ) -> Tensor: ...

    def attend(
        self, queries: Tensor, cache: Tensor, step: StepT, rotary: Rotary, scoring: Scoring
    ) -> Tensor: ...

    def recur(
        self, qkv: Tensor, beta: Tensor, decay: Tensor, states: Tensor, step: StepT, recurrence: Recurrence
    ) -> Tensor: ...

    def mix(self, x: Tensor, router_x: Tensor, mixture: Mixture, activation: Activation) -> Tensor: ...

    def add_adapters(self, y: Tensor, x: Tensor, columns: Mapping[str, slice], step: StepT) -> None: ...

    def add_adapters_by_head(self, y: Tensor, x: Tensor, name: str, step: StepT) -> None: ...
