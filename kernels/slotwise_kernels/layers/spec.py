"""The description of a decoder, layer by layer. Loaders write it, and every backend is built from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

WeightFormat = Literal["int4", "int8", "bf16", "fp32"]
Activation = Literal["silu", "gelu", "gelu_tanh"]
Shapes = dict[str, tuple[int, ...]]  # by tensor name; matrices are [outputs, inputs]


@dataclass(frozen=True, slots=True)
class AttentionKind:
    """The rotary table and sliding window that a group of layers shares.

    Dimension i pairs with i + len(frequencies); dimensions past twice that are not rotated.
    """

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0  # YaRN: scales cos and sin, once for a query and once for a key
    window: int = 0  # a sliding layer's width; 0 is full attention


@dataclass(frozen=True, slots=True)
class Attention:
    """The mixer, which is the part of a layer where tokens see each other."""

    num_heads: int
    scale: float  # multiplies the scores
    kind: int = 0  # an index into `DecoderSpec.kinds`


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """What a layer keeps for each token: a key and a value for each KV head."""

    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class Mlp:
    """A dense feed-forward part: down(act(gate(x)) * up(x)), or down(act(up(x))) without a gate."""

    intermediate_size: int
    gated: bool = True

    @property
    def inputs(self) -> tuple[str, ...]:
        """The matrices that read x. Backends fuse them into one product."""
        return ("gate", "up") if self.gated else ("up",)

    def shapes(self, hidden_size: int) -> Shapes:
        size = self.intermediate_size
        return dict.fromkeys(self.inputs, (size, hidden_size)) | {"down": (hidden_size, size)}


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of gated MLPs. The router's softmax picks the `active` likeliest, ties to the lower index."""

    total: int
    active: int
    intermediate_size: int
    renormalize: bool  # whether the chosen experts' shares are scaled to sum to 1

    @property
    def expert(self) -> Mlp:
        return Mlp(self.intermediate_size)

    def shapes(self, hidden_size: int) -> Shapes:
        each = self.expert.shapes(hidden_size)
        experts = {f"experts.{number}.{name}": each[name] for number in range(self.total) for name in each}
        return {"router": (self.total, hidden_size)} | experts


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One layer; `forward.py` puts its parts in order. It may have these norms:

    attn_norm, mlp_norm             on each part's input; only a parallel residual can do without mlp_norm
    q_norm, k_norm                  on each head, before the rotation
    post_attn_norm, post_mlp_norm   on each part's result, before it is added to the residual stream
    """

    mixer: Attention
    cache: CacheSpec
    feed_forward: Mlp | Experts
    norms: tuple[str, ...] = ("attn_norm", "mlp_norm")
    parallel_residual: bool = False  # the mixer and the feed-forward part both read the layer's input

    def shapes(self, hidden_size: int) -> Shapes:
        head_dim = self.cache.head_dim
        queries, keys = self.mixer.num_heads * head_dim, self.cache.num_kv_heads * head_dim
        return {
            **{name: (head_dim if name in ("q_norm", "k_norm") else hidden_size,) for name in self.norms},
            "q": (queries, hidden_size),
            **dict.fromkeys("kv", (keys, hidden_size)),
            "o": (hidden_size, queries),
            **self.feed_forward.shapes(hidden_size),
        }


@dataclass(frozen=True, slots=True)
class DecoderSpec:
    """A whole decoder. Backends size their pool and buffers by the properties, which hold for all layers."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    kinds: tuple[AttentionKind, ...]
    trained_tokens: int
    tied_head: bool = False  # the embedding table is also the output projection
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    family: str = "llama"  # whose module names an adapter uses; no backend reads it

    def __post_init__(self) -> None:
        heads = {(layer.mixer.num_heads, layer.mixer.scale, layer.cache) for layer in self.layers}
        parts = {layer.feed_forward for layer in self.layers}
        if len(heads) != 1 or len(parts) > len(set(map(type, parts))):
            raise ValueError("the backends need all attention, all MLPs and all mixtures to have one shape")

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        return self.layers[0].mixer.num_heads

    @property
    def attention_scale(self) -> float:
        return self.layers[0].mixer.scale

    @property
    def num_kv_heads(self) -> int:
        return self.layers[0].cache.num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.layers[0].cache.head_dim

    @property
    def intermediate_size(self) -> int:
        """The width of the dense MLPs; 0 if there are none."""
        parts = (layer.feed_forward for layer in self.layers)
        return next((part.intermediate_size for part in parts if isinstance(part, Mlp)), 0)

    @property
    def experts(self) -> Experts | None:
        parts = (layer.feed_forward for layer in self.layers)
        return next((part for part in parts if isinstance(part, Experts)), None)

    def shapes(self) -> Shapes:
        """Every tensor of the model, biases aside."""
        table = (self.vocab_size, self.hidden_size)
        shapes: Shapes = {"embed": table, "final_norm": table[1:]} | (
            {} if self.tied_head else {"head": table}
        )
        for number, layer in enumerate(self.layers):
            shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.shapes(table[1]).items()}
        return shapes


class Weights(Protocol):
    """The tensors of `DecoderSpec.shapes`, read one at a time so that loading never holds the model twice.

    Any of them may have a `NAME.bias`. A norm's weight multiplies as it is (Gemma's 1 is already added).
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
