"""The description of a decoder, layer by layer. Loaders write it, and every backend is built from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from slotwise_kernels.layers.quantized import Stored

# With "published", each quantized matrix keeps the checkpoint's own format, and the others become bf16.
WeightFormat = Literal["int4", "int8", "fp8", "bf16", "fp32", "published"]
Activation = Literal["silu", "gelu", "gelu_tanh", "sigmoid"]
BothWays = Literal["", "sliding", "all"]  # the layers in which a picture's tokens also see its later ones
# An encoder has no tables: it takes each row as a picture's embedding, and its two norms follow their parts.
# A draft head takes each token with a state, which comes as a picture's embedding does.
Role = Literal["decoder", "encoder", "draft head"]
# By tensor name. Matrices are [outputs, inputs], or [heads, outputs, inputs] where each head has its own.
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class AttentionKind:
    """The rotary table and sliding window that a group of layers shares.

    Dimension i pairs with i + len(frequencies); dimensions past twice that are not rotated.
    Layers without rotation have the one frequency 0.
    """

    frequencies: tuple[float, ...]  # radians per position
    amplitude: float = 1.0  # YaRN: scales cos and sin, once for a query and once for a key
    window: int = 0  # a sliding layer's width; 0 is full attention
    # A query is multiplied by 1 + query_growth * ln(1 + place // query_period), where `place` is its
    # position less the dropped tokens.
    query_growth: float = 0.0
    query_period: int = 1


@dataclass(frozen=True, slots=True)
class KeysValues:
    """A cache with a key and a value for each token and KV head."""

    num_kv_heads: int
    head_dim: int

    @property
    def value_dim(self) -> int:
        return self.head_dim


@dataclass(frozen=True, slots=True)
class SharedCache:
    """The layer keeps nothing, and reads the `KeysValues` of an earlier layer of its own kind."""

    layer: int
    num_kv_heads: int
    head_dim: int

    @property
    def value_dim(self) -> int:
        return self.head_dim


@dataclass(frozen=True, slots=True)
class Latent:
    """A cache with one vector for each token: a rotated part, then the latent.

    All heads use the whole vector as their key, and the latent as their value.
    """

    rotary_dim: int
    rank: int

    @property
    def num_kv_heads(self) -> int:
        return 1

    @property
    def head_dim(self) -> int:
        return self.rotary_dim + self.rank

    @property
    def value_dim(self) -> int:
        return self.rank


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """What a `DeltaNet` keeps for each sequence, whatever its length, in float32."""

    history: tuple[int, int]  # [conv_width - 1, channels]: the convolution's last inputs, oldest first
    memory: tuple[int, int, int]  # [value heads, key_dim, value_dim]

    @property
    def num_values(self) -> int:
        return math.prod(self.history) + math.prod(self.memory)


AttentionCache = KeysValues | SharedCache | Latent
CacheSpec = AttentionCache | RecurrentState


@dataclass(frozen=True, slots=True)
class LatentHeads:
    """How the heads of latent attention reach a `Latent` cache.

    A head's query is a rotated part and then `key_dim` more. `key_up` takes those into the latent's
    space, and `value_up` takes the attended latent out of it, so no key or value is ever expanded.
    """

    key_dim: int
    value_dim: int
    query_rank: int = 0  # if set, the queries are q(q_down_norm(q_down(x)))
    norm_eps: float = 1e-6  # of q_down_norm and latent_norm


@dataclass(frozen=True, slots=True)
class Attention:
    """A mixer, which is the part of a layer where tokens see each other."""

    num_heads: int
    scale: float  # multiplies the scores
    kind: int = 0  # an index into `DecoderSpec.kinds`
    softcap: float = 0.0  # if set, a scaled score s becomes softcap * tanh(s / softcap)
    sinks: bool = False  # each head's softmax has one more score, from `sinks`, whose value is zero
    gated: bool = False  # the result is multiplied by sigmoid(attn_gate(x))
    norms_span_heads: bool = False  # q_norm and k_norm take all heads as one vector
    values_from_keys: bool = False  # there is no matrix v: the values are the keys, before k_norm
    latent: LatentHeads | None = None  # given if and only if the cache is a `Latent`

    def shapes(self, hidden_size: int, cache: AttentionCache) -> Shapes:
        heads, latent = self.num_heads, self.latent
        if isinstance(cache, Latent):
            assert latent is not None
            rank, attended = latent.query_rank, heads * latent.value_dim
            shapes: Shapes = {"q_down": (rank, hidden_size), "q_down_norm": (rank,)} if rank else {}
            shapes |= {
                "q": (heads * (cache.rotary_dim + latent.key_dim), rank or hidden_size),
                "k": (cache.rotary_dim, hidden_size),
                "latent": (cache.rank, hidden_size),
                "latent_norm": (cache.rank,),
                "key_up": (heads, cache.rank, latent.key_dim),
                "value_up": (heads, latent.value_dim, cache.rank),
            }
        else:
            attended = heads * cache.head_dim
            shapes = {"q": (attended, hidden_size)}
            if isinstance(cache, KeysValues):
                names = "k" if self.values_from_keys else "kv"
                shapes |= dict.fromkeys(names, (cache.num_kv_heads * cache.head_dim, hidden_size))
        if self.gated:
            shapes["attn_gate"] = (attended, hidden_size)
        if self.sinks:
            shapes["sinks"] = (heads,)
        return shapes | {"o": (hidden_size, attended)}


@dataclass(frozen=True, slots=True)
class DeltaNet:
    """A recurrent mixer: Gated DeltaNet. `forward.Recur` gives its arithmetic."""

    num_key_heads: int  # divides num_value_heads; neighbouring value heads share a query and a key
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The queries of all heads, then their keys, then their values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def state(self) -> RecurrentState:
        memory = (self.num_value_heads, self.key_dim, self.value_dim)
        return RecurrentState((self.conv_width - 1, self.channels), memory)

    def shapes(self, hidden_size: int) -> Shapes:
        heads, values = self.num_value_heads, self.num_value_heads * self.value_dim
        return {
            **dict.fromkeys("qk", (self.num_key_heads * self.key_dim, hidden_size)),
            "v": (values, hidden_size),
            "recall_gate": (values, hidden_size),
            "beta": (heads, hidden_size),
            "decay": (heads, hidden_size),
            "conv": (self.channels, self.conv_width),
            "decay_rate": (heads,),
            "decay_bias": (heads,),
            "recall_norm": (self.value_dim,),
            "o": (hidden_size, values),
        }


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
class ClampedSwiglu:
    """g * sigmoid(alpha * g) * (u + 1), where g is min(gate, limit) and u is up, clamped to ±limit."""

    alpha: float
    limit: float


@dataclass(frozen=True, slots=True)
class ExpertGroups:
    """Neighbouring experts form `total` equal groups, and a token may choose only within the `active` best.

    A group is ranked by the sum of its `ranked_by` best experts, ties to the lower index.
    """

    total: int
    active: int
    ranked_by: Literal[1, 2]


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of gated MLPs. A token takes the `active` with the best scores, ties to the lower index.

    An expert's score is also its share of the result.
    """

    total: int
    active: int
    intermediate_size: int
    renormalize: bool  # whether the chosen experts' shares are scaled to sum to 1
    scores: Literal["softmax", "sigmoid"] = "softmax"  # of the router's logits
    choice_bias: bool = False  # `choice_bias` is added to the scores for choosing, but not to the shares
    groups: ExpertGroups | None = None
    scaled: bool = False  # last, each share is multiplied by its expert's entry of `expert_scales`
    swiglu: ClampedSwiglu | None = None  # in place of the model's activation
    shared: Mlp | None = None  # an MLP for every token, whose result is added
    shared_gate: bool = False  # that result is first multiplied by sigmoid(shared_gate(x))

    @property
    def expert(self) -> Mlp:
        return Mlp(self.intermediate_size)

    def shapes(self, hidden_size: int) -> Shapes:
        shapes: Shapes = {"router": (self.total, hidden_size)}
        if self.choice_bias:
            shapes["choice_bias"] = (self.total,)
        if self.scaled:
            shapes["expert_scales"] = (self.total,)
        if self.shared:
            shapes |= self.shared.shapes(hidden_size)
        if self.shared_gate:
            shapes["shared_gate"] = (1, hidden_size)
        each = self.expert.shapes(hidden_size)
        return shapes | {
            f"experts.{number}.{name}": each[name] for number in range(self.total) for name in each
        }


# The matrices of a layer that an adapter may change: all but the router's and the experts'.
ADAPTABLE = (
    *("q", "k", "v", "attn_gate", "o", "latent", "q_down", "key_up", "value_up"),
    *("recall_gate", "beta", "decay"),
    *("gate", "up", "down", "shared_gate", "input_gate", "input_up"),
)


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One layer; `forward.py` puts its parts in order. It may have these norms:

    attn_norm, mlp_norm                   on each part's input
    q_norm, k_norm, v_norm                on each head, before the rotation
    post_attn_norm, post_mlp_norm         on each part's result, before it is added to the residual stream
    router_norm, experts_norm             in place of mlp_norm, for a mixture's router and its experts
    post_experts_norm, post_shared_norm   on the results of the experts and the shared MLP, before their sum

    Without attn_norm or mlp_norm a part reads the residual stream itself, except that in a parallel
    residual the feed-forward part then shares attn_norm.
    """

    mixer: Attention | DeltaNet
    cache: CacheSpec
    feed_forward: Mlp | Experts
    norms: tuple[str, ...] = ("attn_norm", "mlp_norm")
    parallel_residual: bool = False  # the mixer and the feed-forward part both read the layer's input
    input_size: int = 0  # of the layer's own embedding of each token, which a third part adds
    scaled: bool = False  # the residual stream is multiplied by `scale` at the layer's end

    def with_attention(self, **changes: Any) -> "LayerSpec":
        assert isinstance(self.mixer, Attention)
        return replace(self, mixer=replace(self.mixer, **changes))

    def shapes(self, hidden_size: int) -> Shapes:
        shapes: Shapes = dict.fromkeys(self.norms, (hidden_size,))
        if isinstance(self.mixer, DeltaNet):
            shapes |= self.mixer.shapes(hidden_size)
        else:
            assert not isinstance(self.cache, RecurrentState)
            shapes |= self.mixer.shapes(hidden_size, self.cache)
            for name in "qkv":
                if f"{name}_norm" in shapes:
                    whole = self.mixer.norms_span_heads
                    shapes[f"{name}_norm"] = (shapes[name][0] if whole else self.cache.head_dim,)
        shapes |= self.feed_forward.shapes(hidden_size)
        if size := self.input_size:
            shapes |= {"input_gate": (size, hidden_size), "input_up": (hidden_size, size)}
            shapes["post_input_norm"] = (hidden_size,)
        return shapes | ({"scale": (1,)} if self.scaled else {})


@dataclass(frozen=True, slots=True)
class Folded:
    """What the loader works into the weights and adapters that it reads, so that no backend has to."""

    interleaved_rotary: bool = False  # the checkpoint rotates dimension 2i with 2i + 1
    logit_scale: float = 1.0  # goes into `final_norm`
    expert_scale: float = 1.0  # goes into `expert_scales`


@dataclass(frozen=True, slots=True)
class PictureSpec:
    """How a decoder takes the embeddings of pictures. `batch.ChunkPictures` brings them."""

    # A token's first embedding replaces its own. Further ones are added after the first layers, one each.
    levels: int = 1
    axes: tuple[int, ...] = ()  # if positions have three axes: the one that each rotary pair follows
    both_ways: BothWays = ""
    most_rows: int = 0  # of one picture, if its tokens see each other both ways


@dataclass(frozen=True, slots=True)
class DecoderSpec:
    """A whole decoder."""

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
    logit_softcap: float = 0.0  # as `Attention.softcap`, for the logits
    family: str = "llama"  # whose module names an adapter uses; no backend reads it
    folded: Folded = Folded()
    pictures: PictureSpec | None = None
    ranks: int = 1  # with more, the layers are one rank's (`splitting.py`), and the tables are divided too
    role: Role = "decoder"

    def __post_init__(self) -> None:
        heads = {(mixer.kind, mixer.num_heads, of.num_kv_heads, of.head_dim) for mixer, of in self.attention}
        if len(heads) > len({kind for kind, *_ in heads}):
            raise ValueError("the backends need all attention of one kind to have one shape")
        if len({layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, Experts)}) > 1:
            raise ValueError("the backends need all mixtures to have one shape")

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attention(self) -> list[tuple[Attention, AttentionCache]]:
        """The mixer and the cache of each layer that has attention."""
        return [
            (layer.mixer, layer.cache)
            for layer in self.layers
            if isinstance(layer.mixer, Attention) and not isinstance(layer.cache, RecurrentState)
        ]

    @property
    def num_heads(self) -> int:
        """Of the first layer with attention, as are the next three."""
        return self.attention[0][0].num_heads

    @property
    def attention_scale(self) -> float:
        return self.attention[0][0].scale

    @property
    def num_kv_heads(self) -> int:
        return self.attention[0][1].num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention[0][1].head_dim

    @property
    def intermediate_size(self) -> int:
        """The width of the widest layer with a dense MLP; 0 if there is none."""
        parts = (layer.feed_forward for layer in self.layers)
        return max((part.intermediate_size for part in parts if isinstance(part, Mlp)), default=0)

    @property
    def experts(self) -> Experts | None:
        parts = (layer.feed_forward for layer in self.layers)
        return next((part for part in parts if isinstance(part, Experts)), None)

    @property
    def table_rows(self) -> int:
        """The tokens that one rank embeds and scores."""
        return -(-self.vocab_size // self.ranks)

    def first_token(self, rank: int) -> int:
        """Of a rank's tables. The last rank's may overlap the one before, so that all have one size."""
        return min(rank * self.table_rows, self.vocab_size - self.table_rows)

    def outer_shapes(self) -> Shapes:
        """The tensors that belong to no layer."""
        table = (self.table_rows, self.hidden_size)
        shapes: Shapes = {"embed": table, "final_norm": table[1:]} | (
            {} if self.tied_head else {"head": table}
        )
        if self.role == "draft head":
            shapes |= dict.fromkeys(("embed_norm", "state_norm"), table[1:])
            shapes |= dict.fromkeys(("embed_projection", "state_projection"), (self.hidden_size,) * 2)
        if inputs := sum(layer.input_size for layer in self.layers):
            shapes["input_embed"] = (self.table_rows, inputs)
            shapes["input_projection"] = (inputs, self.hidden_size)
            shapes["input_norm"] = (self.layers[0].input_size,)
        return shapes

    def shapes(self) -> Shapes:
        """Every tensor of the model, biases aside."""
        shapes = self.outer_shapes()
        for number, layer in enumerate(self.layers):
            own = layer.shapes(self.hidden_size)
            shapes |= {f"layers.{number}.{name}": shape for name, shape in own.items()}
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

    def stored(self, name: str) -> "Stored":
        """The same for a product's matrix or bias, but a quantized matrix stays so."""

    @property
    def stored_bytes(self) -> int:
        """About what all tensors take in the "published" format."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """LoRA: matrix name -> (a [rank, inputs], b [outputs, rank]), adding x @ a.T @ b.T; b holds the scale.

    The names are those of `ADAPTABLE`. The factors of a matrix for each head have that axis too.
    """

    matrices: Mapping[str, tuple["Tensor", "Tensor"]]
