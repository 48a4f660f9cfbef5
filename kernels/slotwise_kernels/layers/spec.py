"""What a decoder is made of: the description that every backend executes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

WeightFormat = Literal["int4", "int8", "bf16", "fp32"]
Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True, slots=True)
class AttentionKind:
    """What a group of layers shares: a rotary table and a reach.

    Dimension i pairs with i + len(frequencies); dimensions past twice that are not rotated.
    """

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0  # YaRN: scales cos and sin, once for a query and once for a key
    window: int = 0  # a sliding layer's width; 0 is full attention


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture: softmax over all experts, keep the `active` likeliest, ties to the lower index."""

    total: int
    active: int
    intermediate_size: int
    renormalize: bool


@dataclass(frozen=True, slots=True)
class DecoderSpec:
    """A decoder's shape. Optional parts are switched on by the presence of their tensors (`Weights`)."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    kinds: tuple[AttentionKind, ...]
    layer_kinds: tuple[int, ...]  # for each layer, an index into `kinds`
    attention_scale: float
    trained_tokens: int
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    activation: Activation = "silu"
    parallel_residual: bool = False  # attention and MLP both read the layer's input
    embedding_scale: float = 1.0
    experts: Experts | None = None
    family: str = "llama"  # whose module names an adapter uses; no backend reads it

    @property
    def num_layers(self) -> int:
        return len(self.layer_kinds)


class Weights(Protocol):
    """A checkpoint under our names, read one tensor at a time so that loading never holds it twice.

    Matrices are [outputs, inputs]. Any matrix or norm `NAME` may have a `NAME.bias`. A norm's
    weight multiplies as it is (Gemma's 1 is already added). Names in brackets are optional.

        embed, [head] (absent: tied to embed), final_norm
        layers.L.attn_norm, .q, .k, .v, .o
        layers.L.[q_norm], .[k_norm]           per head, [head_dim], before the rotation
        layers.L.[mlp_norm]                    absent, with a parallel residual: shares attn_norm's result
        layers.L.[gate], .up, .down            down(act(gate) * up), or down(act(up)) without a gate
        layers.L.[router], .experts.E.gate, .experts.E.up, .experts.E.down      in place of that MLP
        layers.L.[post_attn_norm], .[post_mlp_norm]     on a branch's result, before the residual sum
    """

    @property
    def fingerprint(self) -> str:
        """Changes whenever the tensors may have; it keys the cache of packed weights."""

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> "Tensor":
        """A CPU tensor of any floating type, which the caller must not change."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """LoRA: matrix name -> (a [rank, inputs], b [outputs, rank]), adding x @ a.T @ b.T; b holds the scale.

    The names are those of a layer's q, k, v, o, gate, up and down.
    """

    matrices: Mapping[str, tuple["Tensor", "Tensor"]]
