"""The order of a decoder's operations, written once. `TorchModel` runs this list, and the CPU compiles it.

Each operation reads columns of named arrays, which have a row for each token, and writes one whole array
that it does not read. Three are as wide as the model: `residual`, the residual stream; `x`, a normalized
copy of it; and `branch`, the result of a mixer or a feed-forward part. Tensors are named as in `Weights`,
and None stands for one that the model does not have.
"""

from collections.abc import Iterator
from typing import NamedTuple

from slotwise_kernels.layers.spec import (
    Activation,
    Attention,
    AttentionCache,
    DecoderSpec,
    DeltaNet,
    Experts,
    Latent,
    Mlp,
    RecurrentState,
)


class Array(NamedTuple):
    name: str
    width: int

    def columns(self, first: int = 0, width: int | None = None) -> "Columns":
        return Columns(self, first, self.width if width is None else width)


class Columns(NamedTuple):
    array: Array
    first: int
    width: int


class Embed(NamedTuple):
    """target = table[token] * scale"""

    target: Array
    table: str
    scale: float


class Inject(NamedTuple):
    """In the rows of pictures' tokens: target = their embedding of level 0, or target += that of another."""

    target: Array
    level: int


class Normalize(NamedTuple):
    """target = norm(source), for each group of `size` columns by itself"""

    source: Columns
    target: Array
    norm: str
    size: int  # the length of the norm's weight
    eps: float
    across_ranks: bool = False  # the statistics are those of all ranks' columns together


class AddBranch(NamedTuple):
    """residual = (residual + post_norm(branch)) * scale; then x = norm(residual), if there is a norm.

    It is one operation, since backends fuse these.
    """

    post_norm: str | None
    norm: str | None
    scale: str | None = None  # a tensor with one value


class Project(NamedTuple):
    """target = the products of source with each matrix, side by side, with their biases and adapters"""

    source: Array
    target: Array
    matrices: dict[str, int]  # each one's outputs


class ProjectHeads(NamedTuple):
    """For each head: its first `passed` columns as they are, then the rest times that head's own matrix."""

    source: Array
    target: Array
    matrix: str  # [heads, outputs, inputs], without a bias; it may have an adapter
    heads: int
    passed: int


class Attend(NamedTuple):
    """Normalize and rotate queries and keys, write the cache, and attend: target is [heads, value size].

    With a `SharedCache` there are no keys and values. With a `Latent`, `keys` is the rotated part and
    `values` is the latent.
    """

    layer: int
    attention: Attention
    cache: AttentionCache
    queries: Columns
    keys: Columns | None
    values: Columns | None
    target: Array
    q_norm: str | None  # on each head
    k_norm: str | None
    sinks: str | None


class Recur(NamedTuple):
    """The gated delta rule, token by token, with the layer's tensors `conv`, `decay_rate` and `decay_bias`.

    q, k, v = silu(each channel's last conv_width inputs @ conv[channel]), with the newest input last.
    Each head of q and k is divided by sqrt(its sum of squares + 1e-6), and q also by sqrt(key_dim).
    Then for each value head, with its memory M [key_dim, value_dim]:

        M *= exp(-decay_rate * softplus(decay + decay_bias))
        M += outer(k, (v - k @ M) * sigmoid(beta))
        target = q @ M
    """

    layer: int
    net: DeltaNet
    qkv: Columns
    beta: Columns
    decay: Columns
    target: Array


class Gate(NamedTuple):
    """target = activation(gate) * values. A gate of one column applies to the whole row."""

    gate: Columns
    values: Columns
    target: Array
    activation: Activation


class Add(NamedTuple):
    """target = first + second"""

    first: Array
    second: Array
    target: Array


class FeedForward(NamedTuple):
    """target = mlp(source), with the layer's gate, up and down"""

    layer: int
    mlp: Mlp
    source: Array
    target: Array


class Mix(NamedTuple):
    """target = the sum of the chosen experts' shares of source. The shared MLP is not part of it."""

    layer: int
    experts: Experts
    router_source: Array
    source: Array
    target: Array


class SumRanks(NamedTuple):
    """target = its own sum over all ranks. A model on one rank has none of these."""

    target: Array


Operation = (
    Embed | Normalize | AddBranch | Project | ProjectHeads | Attend | Recur | Gate | Add | FeedForward | Mix
) | (SumRanks | Inject)
RESIDUAL, X, BRANCH, STATES = "residual", "x", "branch", "states"
_INPUTS = "layer_inputs"


def forward_pass(spec: DecoderSpec) -> list[Operation]:
    """Everything before the head, which reads `x`. A decoder's last `AddBranch` has the final norm."""
    layers = [_Layer(spec, number) for number in range(spec.num_layers)]
    if spec.role == "encoder":
        return [Inject(Array(X, spec.hidden_size), 0), *(op for layer in layers for op in layer.of_encoder())]
    operations: list[Operation] = [Embed(layers[0].residual, "embed", spec.embedding_scale)]
    if spec.role == "draft head":
        operations += _join_states(spec)
    elif spec.pictures:
        operations.append(Inject(layers[0].residual, 0))
    operations += _layer_inputs(spec)
    if first_norm := layers[0].name("attn_norm"):
        operations.append(layers[0].normalize_residual(first_norm, X))
    next_norms = [*(layer.name("attn_norm") for layer in layers[1:]), "final_norm"]
    for layer, next_norm in zip(layers, next_norms, strict=True):
        operations += layer.operations(next_norm)
    return operations


def _join_states(spec: DecoderSpec) -> Iterator[Operation]:
    """Replace a token's embedding by the sum of two projections: its own, and its state's."""
    width = spec.hidden_size
    residual, states, normalized = (Array(name, width) for name in (RESIDUAL, STATES, X))
    yield Embed(states, "embed", 1.0)  # for the rows that pad a step
    yield Inject(states, 0)
    for name, source in ("embed", residual), ("state", states):
        yield Normalize(source.columns(), normalized, f"{name}_norm", width, spec.norm_eps)
        yield Project(normalized, Array(f"{name}_projected", width), {f"{name}_projection": width})
    yield Add(Array("embed_projected", width), Array("state_projected", width), residual)


def _layer_inputs(spec: DecoderSpec) -> Iterator[Operation]:
    """Each layer's own embedding of the tokens, side by side: a lookup, plus a projection of the main one.

    The model multiplies the sum by 2 ** -0.5, and `input_norm` is loaded with that factor in it.
    """
    if not (size := spec.layers[0].input_size):
        return
    width = size * spec.num_layers
    looked_up, projected, normalized = (
        Array(f"inputs_{n}", width) for n in ("looked_up", "projected", "normed")
    )
    yield Embed(looked_up, "input_embed", (size / 2) ** 0.5)
    yield Project(Array(RESIDUAL, spec.hidden_size), projected, {"input_projection": width})
    # The model divides the projection by sqrt(hidden_size), which a norm notices only through its epsilon.
    yield Normalize(projected.columns(), normalized, "input_norm", size, spec.norm_eps * spec.hidden_size)
    yield Add(normalized, looked_up, Array(_INPUTS, width))


class _Layer:
    """Writes one layer's operations."""

    def __init__(self, spec: DecoderSpec, number: int) -> None:
        self._spec, self._number, self._layer = spec, number, spec.layers[number]
        self._shapes = self._layer.shapes(spec.hidden_size)
        self.residual, self._x, self._branch = (Array(n, spec.hidden_size) for n in (RESIDUAL, X, BRANCH))
        self._operations: list[Operation] = []

    def name(self, tensor: str) -> str | None:
        return self._at(tensor) if tensor in self._shapes else None

    def normalize_residual(self, norm: str, target: str) -> Normalize:
        width = self.residual.width
        return Normalize(self.residual.columns(), Array(target, width), norm, width, self._spec.norm_eps)

    def operations(self, next_norm: str | None) -> list[Operation]:
        layer, name, emit = self._layer, self.name, self._operations.append
        source = self._x if name("attn_norm") else self.residual
        if isinstance(layer.mixer, DeltaNet):
            mixed = self._recur(layer.mixer, source)
        else:
            assert not isinstance(layer.cache, RecurrentState)
            mixed = self._attend(layer.mixer, layer.cache, source)
        self._project(mixed, BRANCH, "o")
        self._sum_ranks(self._branch)

        if layer.parallel_residual:
            # The feed-forward part reads the layer's input. Without a norm of its own it reuses `x`.
            if mlp_norm := name("mlp_norm"):
                emit(self.normalize_residual(mlp_norm, X))
            emit(AddBranch(name("post_attn_norm"), None))
        else:
            emit(AddBranch(name("post_attn_norm"), name("mlp_norm")))
            source = self._x if name("mlp_norm") else self.residual
        if isinstance(layer.feed_forward, Mlp):
            emit(FeedForward(self._number, layer.feed_forward, source, self._branch))
            self._sum_ranks(self._branch)
        else:
            self._mix(layer.feed_forward, source)

        if self._spec.pictures and self._number + 1 < self._spec.pictures.levels:
            emit(Inject(self._branch, self._number + 1))
        post_norm = name("post_mlp_norm")
        if size := layer.input_size:
            emit(AddBranch(post_norm, None))
            (gate,) = self._project(self.residual, "input_gate", "input_gate")
            own = Array(_INPUTS, size * self._spec.num_layers).columns(size * self._number, size)
            self._project(self._gate(gate, own, "input_gated", self._spec.activation), BRANCH, "input_up")
            post_norm = name("post_input_norm")
        emit(AddBranch(post_norm, next_norm, name("scale")))
        return self._operations

    def of_encoder(self) -> list[Operation]:
        layer, x, emit = self._layer, self._x, self._operations.append
        assert isinstance(layer.mixer, Attention) and isinstance(layer.feed_forward, Mlp)
        assert not isinstance(layer.cache, RecurrentState)
        self._project(self._attend(layer.mixer, layer.cache, x), BRANCH, "o")
        emit(Add(x, self._branch, self.residual))
        emit(self.normalize_residual(self._at("attn_norm"), X))
        emit(FeedForward(self._number, layer.feed_forward, x, self._branch))
        emit(Add(x, self._branch, self.residual))
        emit(self.normalize_residual(self._at("mlp_norm"), X))
        return self._operations

    def _attend(self, attention: Attention, cache: AttentionCache, source: Array) -> Array:
        if isinstance(cache, Latent):
            return self._attend_to_latent(attention, cache, source)
        names: list[str] = [name for name in ("q", "k", "v", "attn_gate") if name in self._shapes]
        parts = dict(zip(names, self._project(source, "projected", *names), strict=True))
        if attention.values_from_keys and "k" in parts:
            parts["v"] = parts["k"]
        # `Attend` itself normalizes single heads of the queries and keys.
        fused = () if attention.norms_span_heads else ("q_norm", "k_norm")
        for name in "qkv":
            if f"{name}_norm" in self._shapes and f"{name}_norm" not in fused:
                across = attention.norms_span_heads and self._spec.ranks > 1
                parts[name] = self._normalize(parts[name], f"{name}_norm", across_ranks=across)
        norms = [self.name(norm) if fused else None for norm in ("q_norm", "k_norm")]
        attended = Array("attended", parts["q"].width)
        heads = parts["q"], parts.get("k"), parts.get("v")
        self._operations.append(
            Attend(self._number, attention, cache, *heads, attended, norms[0], norms[1], self.name("sinks"))
        )
        if attention.gated:
            return self._gate(parts["attn_gate"], attended.columns(), "gated", "sigmoid")
        return attended

    def _attend_to_latent(self, attention: Attention, cache: Latent, source: Array) -> Array:
        heads, shape, emit = attention.num_heads, attention.latent, self._operations.append
        assert shape is not None
        if shape.query_rank:
            keys, latent, reduced = self._project(source, "compressed", "k", "latent", "q_down")
            source = self._normalize(reduced, "q_down_norm", shape.norm_eps).array
        else:
            keys, latent = self._project(source, "compressed", "k", "latent")
        latent = self._normalize(latent, "latent_norm", shape.norm_eps)
        (projected,) = self._project(source, "projected", "q")
        queries, attended = Array("queries", heads * cache.head_dim), Array("attended", heads * cache.rank)
        values = Array("values", heads * shape.value_dim)
        emit(ProjectHeads(projected.array, queries, self._at("key_up"), heads, cache.rotary_dim))
        emit(
            Attend(
                self._number, attention, cache, queries.columns(), keys, latent, attended, None, None, None
            )
        )
        emit(ProjectHeads(attended, values, self._at("value_up"), heads, 0))
        return values

    def _recur(self, net: DeltaNet, source: Array) -> Array:
        *_, gate, beta, decay = self._project(source, "projected", *"qkv", "recall_gate", "beta", "decay")
        qkv, recalled = gate.array.columns(0, net.channels), Array("recalled", gate.width)
        self._operations.append(Recur(self._number, net, qkv, beta, decay, recalled))
        return self._gate(gate, self._normalize(recalled.columns(), "recall_norm"), "gated", "silu")

    def _mix(self, experts: Experts, source: Array) -> None:
        emit, width = self._operations.append, source.width
        router_source, experts_source = (
            self._normalize(self.residual.columns(), norm).array if norm in self._shapes else source
            for norm in ("router_norm", "experts_norm")
        )
        routed = Array("routed", width) if experts.shared else self._branch
        emit(Mix(self._number, experts, router_source, experts_source, routed))
        if experts.shared is None:
            return self._sum_ranks(routed)
        shared = Array("shared", width)
        emit(FeedForward(self._number, experts.shared, source, shared))
        if experts.shared_gate:
            (gate,) = self._project(source, "shared_gate", "shared_gate")
            shared = self._gate(gate, shared.columns(), "shared_gated", "sigmoid")
        has_norms = "post_experts_norm" in self._shapes or "post_shared_norm" in self._shapes
        if has_norms:
            self._sum_ranks(routed, shared)
        routed, shared = (
            self._normalize(result.columns(), norm).array if norm in self._shapes else result
            for result, norm in ((routed, "post_experts_norm"), (shared, "post_shared_norm"))
        )
        emit(Add(routed, shared, self._branch))
        if not has_norms:
            self._sum_ranks(self._branch)

    def _sum_ranks(self, *arrays: Array) -> None:
        if self._spec.ranks > 1:
            self._operations += map(SumRanks, arrays)

    def _project(self, source: Array, target: str, *matrices: str) -> list[Columns]:
        """Returns each matrix's columns of the target."""
        widths = [self._shapes[matrix][0] for matrix in matrices]
        array = Array(target, sum(widths))
        self._operations.append(
            Project(source, array, dict(zip(map(self._at, matrices), widths, strict=True)))
        )
        return [array.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]

    def _normalize(
        self, source: Columns, norm: str, eps: float | None = None, *, across_ranks: bool = False
    ) -> Columns:
        target, (size,) = Array(f"{norm}_result", source.width), self._shapes[norm]
        self._operations.append(
            Normalize(source, target, self._at(norm), size, eps or self._spec.norm_eps, across_ranks)
        )
        return target.columns()

    def _gate(self, gate: Columns, values: Columns, target: str, activation: Activation) -> Array:
        array = Array(target, values.width)
        self._operations.append(Gate(gate, values, array, activation))
        return array

    def _at(self, tensor: str) -> str:
        return f"layers.{self._number}.{tensor}"
