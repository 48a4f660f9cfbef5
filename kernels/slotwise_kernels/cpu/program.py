"""Translates a decoder's `forward_pass` into OP records over fixed buffers, for the compiled step to run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.cpu import delta_net, row_kernels
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.buffers import Rows
from slotwise_kernels.cpu.formats import (
    ACTIVATION_GROUP_BYTES,
    BF16,
    FORMAT_CODES,
    GROUP,
    GROUP_BYTES,
    PANEL,
    PLAIN_GROUP_BYTES,
    PUBLISHED,
    round_up,
)
from slotwise_kernels.cpu.jit import task_function
from slotwise_kernels.cpu.outliers import NUM_OUTLIERS, outliers_name
from slotwise_kernels.cpu.packing import float_format, head_format, outliers_format, unquantized_format
from slotwise_kernels.cpu.pools import Pools
from slotwise_kernels.cpu.published_kernels import tiles_address
from slotwise_kernels.cpu.published_layout import Layout
from slotwise_kernels.cpu.weight_cache import PackedWeights
from slotwise_kernels.layers import forward as f
from slotwise_kernels.layers.spec import ClampedSwiglu, DecoderSpec, Mlp, WeightFormat

_ACTIVATIONS = {"silu": r.SILU, "gelu": r.GELU, "gelu_tanh": r.GELU_TANH, "sigmoid": r.SIGMOID}
_Field = float | Rows | f.Array | f.Columns
_GROUP_BYTES = {
    "int4": ACTIVATION_GROUP_BYTES,
    "int8": ACTIVATION_GROUP_BYTES,
    "published": PLAIN_GROUP_BYTES,
}
_compiled = cache(task_function)


@dataclass(frozen=True, slots=True)
class LoraTarget:
    """A product that adapters can add to."""

    parts: dict[str, int]  # the fused matrices' names, and their outputs
    activated: bool = False
    head: int | None = None  # where each head has its own matrix


class Program:
    def __init__(
        self, spec: DecoderSpec, packed: PackedWeights, options: DecoderOptions, pools: Pools, state: int
    ) -> None:
        """`state` is the address of the STATE record. This compiles the kernels that the step lacks."""
        self._spec, self._packed, self._pools, self._state = spec, packed, pools, state
        self._dtype, self._tokens = options.weights, options.max_step_tokens
        self._ops: list[NDArray[np.void]] = []
        self._arguments: list[NDArray[np.void]] = []  # of the calls, which hold only their addresses
        self._buffers: dict[f.Array, Rows] = {}
        self.lora_targets: list[LoraTarget] = []
        self.outliers: dict[str, list[int]] = {}  # by layer: the neurons that were split off its MLP

        operations = f.forward_pass(spec)
        self._residual, self._x, self._branch = (
            f.Array(n, spec.hidden_size) for n in (f.RESIDUAL, f.X, f.BRANCH)
        )
        products = (op for op in operations if isinstance(op, f.Project | f.FeedForward | f.Mix))
        self._multiplied = {self._x, *(product.source for product in products)}
        self._last_writer = [op for op in operations if _writes_cache(op)][-1]
        self.logits = self._rows(f.Array("logits", spec.vocab_size), options.max_step_outputs)
        self.states = self._rows(self._x)

        self._op(r.ROTATIONS)
        for operation in operations[:-1]:
            self._translate(operation)
        if isinstance(operations[-1], f.AddBranch):
            self._draw(operations[-1])
        else:
            self._translate(operations[-1])
        self.ops = np.concatenate(self._ops)
        self.buffers = list(self._buffers.values())

    def _draw(self, last: f.AddBranch) -> None:
        self._add_branch(last, r.OUTPUTS)  # the final norm is only for the tokens that get logits
        head, bias = "head" if self._address("head") else "embed", self._address("head.bias")
        self._product(
            head, self.states, self.logits, dtype=head_format(self._dtype), over=r.OUTPUTS, bias=bias
        )
        if cap := self._spec.logit_softcap:
            self._call(row_kernels.cap, r.OUTPUTS, target=self.logits, cap=cap)
        self._op(r.SAMPLE)

    def _translate(self, operation: f.Operation) -> None:
        match operation:
            case f.Embed(target, table, scale):
                stored = self._format(table, self._rows(target), float_format(self._dtype))
                self._op(r.EMBED, target=target, weights=self._packed.address(table), scale=scale, **stored)
            case f.Inject(target, level) if self._spec.pictures:
                levels = self._spec.pictures.levels
                self._call(row_kernels.inject, target=target, state=self._state, level=level, levels=levels)
            case f.Normalize(source, target, norm, size, eps):
                self._op(r.NORM, source=source, target=target, size=size, eps=eps, **self._parameters(norm))
            case f.AddBranch():
                self._add_branch(operation, r.TOKENS)
            case f.Project():
                self._project(operation)
            case f.ProjectHeads():
                self._project_heads(operation)
            case f.Attend():
                self._attend(operation)
            case f.Recur():
                self._recur(operation)
            case f.Gate(gate, values, target, activation):
                code = _ACTIVATIONS[activation]
                self._call(row_kernels.gate, source=gate, second=values, target=target, activation=code)
            case f.Add(first, second, target):
                self._call(row_kernels.add, source=first, second=second, target=target)
            case f.FeedForward():
                self._feed_forward(operation)
            case f.Mix():
                self._mixture(operation)

    def _add_branch(self, operation: f.AddBranch, over: int) -> None:
        self._op(
            r.ADD_BRANCH,
            over=over,
            source=self._residual,
            second=self._branch,
            target=self._x,
            eps=self._spec.norm_eps,
            scales=self._address(operation.scale),
            **self._parameters(operation.norm),
            **self._parameters(operation.post_norm, "post_"),
        )

    def _attend(self, operation: f.Attend) -> None:
        attention = operation.attention
        place: dict[str, Any] = {
            "kind": list(self._pools.kinds).index(attention.kind),
            "cache_offset": self._pools.offsets[operation.layer],
            "eps": self._spec.norm_eps,
        }
        if operation.keys and operation.values:
            norm = self._parameters(operation.k_norm)
            self._op(r.WRITE_CACHE, source=operation.keys, second=operation.values, **place, **norm)
        self._trim_after(operation)
        scoring = {"scale": attention.scale, "cap": attention.softcap} | self._parameters(operation.q_norm)
        self._op(r.ATTEND, source=operation.queries, **place, **scoring)
        self._op(r.MERGE, target=operation.target, scales=self._address(operation.sinks), **place)

    def _recur(self, operation: f.Recur) -> None:
        layer, net = operation.layer, operation.net
        argument = self._record(
            delta_net.ARGUMENT,
            state=self._state,
            qkv=operation.qkv,
            beta=operation.beta,
            decay=operation.decay,
            target=operation.target,
            offset=self._pools.offsets[layer],
            **{
                name: self._address(f"layers.{layer}.{name}") for name in ("conv", "decay_rate", "decay_bias")
            },
            **delta_net.sizes(net),
        )
        self._op(r.CALL_TASKS, heads=net.num_key_heads, **self._callee(delta_net.recur, argument))
        self._trim_after(operation)

    def _trim_after(self, operation: f.Operation) -> None:
        """Tokens after the last that gets logits are needed only until the last cache has been written."""
        if operation is self._last_writer and self._spec.role != "encoder":
            self._op(r.TRIM)

    def _project(self, operation: f.Project) -> None:
        """A product for each run of fused matrices. Each overwrites the padding of the one before."""
        runs: list[dict[str, int]] = []
        for name, outputs in operation.matrices.items():
            if self._packed.address(name):
                runs.append({})
            runs[-1][name] = outputs
        source, first = self._rows(operation.source), 0
        for run in runs:
            target = operation.target.columns(first, sum(run.values()))
            self._product(next(iter(run)), source, target, LoraTarget(run))
            first += target.width

    def _project_heads(self, operation: f.ProjectHeads) -> None:
        source, target, matrix, heads, passed = operation
        widths = [array.width // heads - passed for array in (source, target)]
        inputs = self._rows(
            f.Array(f"{source.name}_by_head", widths[0]), heads * self._tokens, multiplied=True
        )
        results = self._rows(f.Array(f"{target.name}_from_heads", widths[1]), heads * self._tokens)
        shape = {"heads": heads, "passed": passed, "max_tokens": self._tokens}
        self._call(row_kernels.split_heads, r.TOKENS, source=source, target=inputs, **shape)
        adaptable = (LoraTarget({matrix: results.width}, head=head) for head in range(heads))
        self._product(matrix, inputs, results, *adaptable)
        self._call(row_kernels.join_heads, r.TOKENS, source=source, second=results, target=target, **shape)

    def _feed_forward(self, operation: f.FeedForward) -> None:
        number, mlp, source, target = operation
        layer, small = f"layers.{number}", outliers_name(f"layers.{number}")
        activated = self._rows(f.Array("activated", mlp.intermediate_size), multiplied=True)
        self._mlp(layer, mlp, self._rows(source), activated, self._rows(target), self._dtype)
        if self._packed.address(small):
            self.outliers[layer] = self._packed.integers(small, NUM_OUTLIERS)
            activated = self._rows(f.Array("outliers_activated", NUM_OUTLIERS))
            results = self._rows(f.Array("outliers_results", target.width))
            self._mlp(small, mlp, self._rows(source), activated, results, outliers_format(self._dtype))
            self._call(row_kernels.add, source=target, second=results, target=target)

    def _mlp(
        self, name: str, mlp: Mlp, source: Rows, activated: Rows, target: Rows, dtype: WeightFormat
    ) -> None:
        inputs = LoraTarget({f"{name}.{part}": activated.width for part in mlp.inputs}, activated=True)
        self._product(f"{name}.up", source, activated, inputs, input_of=mlp, dtype=dtype)
        down = f"{name}.down"
        self._product(down, activated, target, LoraTarget({down: target.width}), dtype=dtype)

    def _mixture(self, operation: f.Mix) -> None:
        layer, experts, width = f"layers.{operation.layer}", operation.experts, operation.source.width
        count, over = self._tokens * experts.active, r.ASSIGNMENTS
        routes = self._rows(f.Array("routes", experts.total))
        inputs = self._rows(f.Array("expert_inputs", width), count, multiplied=True)
        activated = self._rows(f.Array("expert_activated", experts.intermediate_size), count, multiplied=True)
        results = self._rows(f.Array("expert_results", width), count)
        self._product(f"{layer}.router", self._rows(operation.router_source), routes, dtype="fp32")
        bias, scales = (self._address(f"{layer}.{name}") for name in ("choice_bias", "expert_scales"))
        self._op(r.CHOOSE, source=routes, bias=bias, scales=scales)
        self._op(r.ROUTE)
        code = self._format(f"{layer}.experts.up", inputs, self._dtype)["format"]
        code = BF16 if self._address(f"{layer}.experts.up.order") else code  # reordering reads floats
        self._op(r.GATHER, over=over, source=operation.source, target=inputs, format=code)
        self._product(
            f"{layer}.experts.up",
            inputs,
            activated,
            input_of=experts.expert,
            swiglu=experts.swiglu,
            over=over,
        )
        self._product(f"{layer}.experts.down", activated, results, over=over)
        self._op(r.COMBINE, source=results, target=operation.target)

    def _product(
        self,
        name: str,
        source: Rows,
        target: Rows | f.Columns,
        *adaptable: LoraTarget,
        input_of: Mlp | None = None,
        swiglu: ClampedSwiglu | None = None,
        dtype: WeightFormat | None = None,
        over: int = r.TOKENS,
        bias: int = 0,
    ) -> None:
        """`adaptable` has an entry for each head, if adapters apply. An MLP's first product activates."""
        heads, lora_target = max(len(adaptable), 1), len(self.lora_targets) if adaptable else -1
        if adaptable:
            self.lora_targets += adaptable
            self._op(r.LORA_DOWN, source=source, lora_target=lora_target, heads=heads)
        if order := self._address(f"{name}.order"):
            source = self._reordered(source, order, over)
        outputs = round_up(target.width, PANEL)
        activation: dict[str, float] = {}
        if input_of:
            outputs = round_up(target.width, GROUP) * len(input_of.inputs)
            activation = {"activation": _ACTIVATIONS[self._spec.activation], "gated": input_of.gated}
        if swiglu:
            activation |= {"activation": r.CLAMPED_SWIGLU, "alpha": swiglu.alpha, "cap": swiglu.limit}
        self._op(
            r.PRODUCT,
            over=over,
            source=source,
            target=target,
            heads=heads,
            panels=outputs // PANEL,
            weights=self._address(name),
            bias=bias or self._address(f"{name}.bias"),
            lora_target=lora_target,
            **activation,
            **self._format(name, source, dtype or self._dtype),
        )

    def _format(self, name: str, inputs: Rows, dtype: WeightFormat) -> dict[str, int]:
        """The OP fields that say how a matrix is packed."""
        if text := self._packed.text(f"{name}.layout"):
            layout = Layout.parse(text)
            panel_bytes = layout.panel_bytes(inputs.groups)
            return {"format": PUBLISHED, "panel_bytes": panel_bytes, "kernel": tiles_address(layout)}
        code = FORMAT_CODES[unquantized_format(dtype)]
        return {"format": code, "panel_bytes": inputs.groups * GROUP_BYTES[code]}

    def _reordered(self, source: Rows, order: int, over: int) -> Rows:
        count = len(source.values)
        target = self._rows(f.Array(f"reordered_{count}", source.width), count, multiplied=True)
        state = self._state if over == r.ASSIGNMENTS else 0
        self._call(row_kernels.reorder, over, source=source, target=target, order=order, state=state)
        return target

    def _address(self, name: str | None) -> int:
        """Kernels skip what has the address 0."""
        return self._packed.address(name) if name else 0

    def _parameters(self, name: str | None, prefix: str = "") -> dict[str, int]:
        """The OP fields that point at a tensor and at its bias."""
        return {
            f"{prefix}weights": self._address(name),
            f"{prefix}bias": self._address(name and f"{name}.bias"),
        }

    def _rows(self, array: f.Array, count: int | None = None, multiplied: bool = False) -> Rows:
        """An array's buffer, by default with a row for each token. Integer products read a quantized copy."""
        if array not in self._buffers:
            group_bytes = _GROUP_BYTES.get(self._dtype, 0) * (multiplied or array in self._multiplied)
            self._buffers[array] = Rows(count or self._tokens, array.width, group_bytes)
        return self._buffers[array]

    def _call(self, kernel: Callable[[int, int, int], None], over: int = r.TOKENS, **fields: _Field) -> None:
        self._op(r.CALL_ROWS, over=over, **self._callee(kernel, self._record(row_kernels.ARGUMENT, **fields)))

    def _callee(self, kernel: Callable[[int, int, int], None], argument: NDArray[np.void]) -> dict[str, int]:
        self._arguments.append(argument)
        return {"kernel": _compiled(kernel).address, "argument": r.address_of(argument)}

    def _op(self, code: int, **fields: _Field) -> None:
        self._ops.append(self._record(r.OP, code=code, **fields))

    def _record(self, dtype: np.dtype[np.void], **fields: _Field) -> NDArray[np.void]:
        return r.make(dtype, **{name: self._number(value) for name, value in fields.items()})

    def _number(self, field: _Field) -> float:
        """Buffers, and columns of them, are given by the address of a ROWS record."""
        if isinstance(field, f.Columns):
            return self._rows(field.array).columns(field.first, field.width)
        if isinstance(field, f.Array):
            return self._rows(field).address
        return field.address if isinstance(field, Rows) else field


def _writes_cache(operation: f.Operation) -> bool:
    return isinstance(operation, f.Recur) or (isinstance(operation, f.Attend) and operation.keys is not None)
