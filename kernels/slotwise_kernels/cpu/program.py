"""Translates a decoder's `forward_pass` into OP records over fixed buffers, for the compiled step to run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.formats import (
    ACTIVATION_GROUP_BYTES,
    FORMAT_CODES,
    GROUP,
    GROUP_BYTES,
    PANEL,
    round_up,
)
from slotwise_kernels.cpu.packing import float_format, head_format
from slotwise_kernels.cpu.weight_cache import PackedWeights
from slotwise_kernels.layers.forward import AddBranch, Attend, FeedForward, Mix, Normalize, forward_pass
from slotwise_kernels.layers.spec import DecoderSpec, Experts, Mlp, WeightFormat

_ACTIVATIONS = {"silu": r.SILU, "gelu": r.GELU, "gelu_tanh": r.GELU_TANH}


def aligned_zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Starts on a cache line. Memory is only taken as it is touched."""
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -r.address_of(raw) % 64
    return raw[start : start + size].view(dtype)


@dataclass(frozen=True, slots=True)
class LoraTarget:
    """A product that adapters can add to."""

    parts: dict[str, int]  # the fused matrices' names, and their outputs
    activated: bool


class Rows:
    """A buffer, and its ROWS record."""

    def __init__(self, count: int, width: int, quantized: bool = False) -> None:
        self.width, self.groups = width, round_up(width, GROUP) // GROUP
        # One vector more than the groups, which lets kernels run past a row's end.
        self.values = aligned_zeros(count * (self.groups * GROUP + PANEL), np.float32).reshape(count, -1)
        self._quantized = aligned_zeros(count * self.groups * ACTIVATION_GROUP_BYTES * quantized, np.uint8)
        self._record = r.make(
            r.ROWS,
            values=r.address_of(self.values),
            stride_bytes=self.values.strides[0],
            width=width,
            groups=self.groups,
            quantized=r.address_of(self._quantized) if quantized else 0,
        )
        self.address = r.address_of(self._record)
        self.size_bytes = self.values.nbytes + self._quantized.nbytes


class Program:
    def __init__(self, spec: DecoderSpec, packed: PackedWeights, options: DecoderOptions) -> None:
        self._spec, self._packed, self._dtype = spec, packed, options.weights
        self._ops: list[NDArray[np.void]] = []
        self.buffers: list[Rows] = []
        self.lora_targets: list[LoraTarget] = []

        tokens, quantized = options.max_step_tokens, options.weights in ("int4", "int8")
        self._hidden = self._rows(tokens, spec.hidden_size)
        self._normed = self._rows(tokens, spec.hidden_size, quantized)
        self._branch = self._rows(tokens, spec.hidden_size)
        self._projected = self._rows(tokens, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
        self._attended = self._rows(tokens, spec.num_heads * spec.head_dim, quantized)
        self._activated = self._rows(tokens, spec.intermediate_size, quantized)
        self.logits = self._rows(options.max_step_outputs, spec.vocab_size)
        if experts := spec.experts:
            self._routes = self._rows(tokens, experts.total)
            self._expert_inputs = self._rows(tokens * experts.active, spec.hidden_size, quantized)
            self._expert_activated = self._rows(tokens * experts.active, experts.intermediate_size, quantized)
            self._expert_results = self._rows(tokens * experts.active, spec.hidden_size)

        embedding_format = FORMAT_CODES[float_format(options.weights)]
        self._op(r.EMBED, target=self._hidden, weights=packed.address("embed"), format=embedding_format)
        operations = forward_pass(spec)
        for operation in operations:
            match operation:
                case Normalize(norm=norm):
                    self._op(r.NORM, source=self._hidden, target=self._normed, **self._parameters(norm))
                case AddBranch():
                    # The final norm is needed only for the tokens that get logits.
                    self._add_branch(operation, r.OUTPUTS if operation is operations[-1] else r.TOKENS)
                case Attend():
                    self._attend(operation)
                case FeedForward(layer, mlp):
                    self._mlp(f"layers.{layer}", mlp)
                case Mix(layer, experts):
                    self._mixture(f"layers.{layer}", experts)
        self._product("head", self._normed, self.logits, dtype=head_format(options.weights), over=r.OUTPUTS)
        self._op(r.SAMPLE)
        self.ops = np.concatenate(self._ops)

    def _add_branch(self, operation: AddBranch, over: int) -> None:
        fields = self._parameters(operation.norm) | self._parameters(operation.post_norm, "post_")
        self._op(r.NORM, over=over, source=self._hidden, target=self._normed, branch=self._branch, **fields)

    def _attend(self, operation: Attend) -> None:
        spec, layer = self._spec, f"layers.{operation.layer}"
        kv_width = spec.num_kv_heads * spec.head_dim
        qkv = {f"{layer}.q": self._attended.width, f"{layer}.k": kv_width, f"{layer}.v": kv_width}
        self._product(f"{layer}.qkv", self._normed, self._projected, parts=qkv)
        place = {
            "source": self._projected.address,
            "layer": operation.layer,
            "kind": operation.attention.kind,
        }
        self._op(r.WRITE_CACHE, **place, **self._parameters(operation.k_norm))
        if operation.layer == spec.num_layers - 1:
            self._op(r.TRIM)  # tokens after the last that gets logits were needed only for the cache
        self._op(r.ATTEND, **place, **self._parameters(operation.q_norm))
        self._op(r.MERGE, **place, target=self._attended)
        self._product(f"{layer}.o", self._attended, self._branch, parts={f"{layer}.o": spec.hidden_size})

    def _mlp(self, layer: str, mlp: Mlp) -> None:
        parts, down = {f"{layer}.{name}": mlp.intermediate_size for name in mlp.inputs}, f"{layer}.down"
        self._product(f"{layer}.up", self._normed, self._activated, parts=parts, input_of=mlp)
        self._product(down, self._activated, self._branch, parts={down: self._spec.hidden_size})

    def _mixture(self, layer: str, experts: Experts) -> None:
        inputs, activated = self._expert_inputs, self._expert_activated
        self._product(f"{layer}.router", self._normed, self._routes, dtype="fp32")
        self._op(r.ROUTE, source=self._routes)
        self._op(r.GATHER, over=r.ASSIGNMENTS, source=self._normed, target=inputs)
        self._product(f"{layer}.up", inputs, activated, input_of=experts.expert, over=r.ASSIGNMENTS)
        self._product(f"{layer}.down", activated, self._expert_results, over=r.ASSIGNMENTS)
        self._op(r.COMBINE, source=self._expert_results, target=self._branch)

    def _product(
        self,
        name: str,
        source: Rows,
        target: Rows,
        *,
        parts: dict[str, int] | None = None,
        input_of: Mlp | None = None,
        dtype: WeightFormat | None = None,
        over: int = r.TOKENS,
    ) -> None:
        """Adapters can add to the fused matrices in `parts`. An MLP's first product also activates."""
        activated, gated = input_of is not None, input_of is not None and input_of.gated
        lora_target = len(self.lora_targets) if parts else -1
        if parts:
            self.lora_targets.append(LoraTarget(parts, activated))
            self._op(r.LORA_DOWN, source=source, lora_target=lora_target)
        code = FORMAT_CODES[dtype or self._dtype]
        outputs = target.groups * GROUP * (1 + gated) if activated else round_up(target.width, PANEL)
        self._op(
            r.PRODUCT,
            over=over,
            source=source,
            target=target,
            format=code,
            panels=outputs // PANEL,
            expert_bytes=outputs // PANEL * source.groups * GROUP_BYTES[code],
            activation=_ACTIVATIONS[self._spec.activation] if activated else r.NO_ACTIVATION,
            gated=gated,
            lora_target=lora_target,
            **self._parameters(name),
        )

    def _parameters(self, name: str | None, prefix: str = "") -> dict[str, int]:
        """The OP fields that point at a tensor and at its bias. Kernels skip what has the address 0."""
        sections = {"weights": name, "bias": f"{name}.bias"} if name else {}
        return {prefix + field: self._packed.address(section) for field, section in sections.items()}

    def _rows(self, count: int, width: int, quantized: bool = False) -> Rows:
        self.buffers.append(Rows(count, width, quantized))
        return self.buffers[-1]

    def _op(self, code: int, **fields: int | Rows) -> None:
        values = {name: value.address if isinstance(value, Rows) else value for name, value in fields.items()}
        self._ops.append(r.make(r.OP, code=code, **values))
