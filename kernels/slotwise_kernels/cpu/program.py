"""A decoder as a list of operations over fixed buffers."""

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
from slotwise_kernels.layers.spec import DecoderSpec, WeightFormat

_ACTIVATIONS = {"silu": r.SILU, "gelu": r.GELU, "gelu_tanh": r.GELU_TANH}


def aligned_zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Starts on a cache line. Memory is only taken as it is touched."""
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -r.address_of(raw) % 64
    return raw[start : start + size].view(dtype)


@dataclass(frozen=True, slots=True)
class Site:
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
    def __init__(
        self, spec: DecoderSpec, packed: PackedWeights, gated: bool, options: DecoderOptions
    ) -> None:
        self._spec, self._packed, self._gated, self._form = spec, packed, gated, options.weights
        self._ops: list[NDArray[np.void]] = []
        self.buffers: list[Rows] = []
        self.sites: list[Site] = []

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
        unadded: str | None = None
        for layer in range(spec.num_layers):
            self._layer(layer, unadded)
            unadded = f"layers.{layer}.post_mlp_norm"
        self._norm("final_norm", unadded, over=r.OUTPUTS)
        self._product("head", self._normed, self.logits, form=head_format(options.weights), over=r.OUTPUTS)
        self._op(r.SAMPLE)
        self.ops = np.concatenate(self._ops)

    def _layer(self, number: int, unadded: str | None) -> None:
        spec, layer = self._spec, f"layers.{number}"
        self._norm(f"{layer}.attn_norm", unadded)
        kv_width = spec.num_kv_heads * spec.head_dim
        qkv = {f"{layer}.q": self._attended.width, f"{layer}.k": kv_width, f"{layer}.v": kv_width}
        self._product(f"{layer}.qkv", self._normed, self._projected, parts=qkv)
        place = {"source": self._projected.address, "layer": number, "kind": spec.layer_kinds[number]}
        self._op(r.WRITE_CACHE, **place, **self._parameters(f"{layer}.k_norm"))
        if number == spec.num_layers - 1:
            self._op(r.TRIM)  # tokens after the last that gets logits were needed only for the cache
        self._op(r.ATTEND, **place, **self._parameters(f"{layer}.q_norm"))
        self._op(r.MERGE, **place, target=self._attended)
        self._product(f"{layer}.o", self._attended, self._branch, parts={f"{layer}.o": spec.hidden_size})
        if spec.parallel_residual:
            # The MLP's input is taken before attention's result joins the residual stream.
            if self._packed.address(f"{layer}.mlp_norm"):
                self._norm(f"{layer}.mlp_norm", None)
            self._norm(None, f"{layer}.post_attn_norm")
        else:
            self._norm(f"{layer}.mlp_norm", f"{layer}.post_attn_norm")
        if self._packed.address(f"{layer}.router"):
            self._mixture(layer)
            return
        parts = {f"{layer}.{part}": spec.intermediate_size for part in ["gate"] * self._gated + ["up"]}
        self._product(f"{layer}.up", self._normed, self._activated, parts=parts, activated=True)
        self._product(
            f"{layer}.down", self._activated, self._branch, parts={f"{layer}.down": spec.hidden_size}
        )

    def _mixture(self, layer: str) -> None:
        self._product(f"{layer}.router", self._normed, self._routes, form="fp32")
        self._op(r.ROUTE, source=self._routes)
        self._op(r.GATHER, over=r.ASSIGNMENTS, source=self._normed, target=self._expert_inputs)
        self._product(
            f"{layer}.up", self._expert_inputs, self._expert_activated, activated=True, over=r.ASSIGNMENTS
        )
        self._product(f"{layer}.down", self._expert_activated, self._expert_results, over=r.ASSIGNMENTS)
        self._op(r.COMBINE, source=self._expert_results, target=self._branch)

    def _norm(self, name: str | None, unadded: str | None, over: int = r.TOKENS) -> None:
        """Apply the norm `name`. First, with `unadded`, add the branch, through that norm if it exists."""
        fields = self._parameters(name) if name else {}
        if unadded:
            post = self._parameters(unadded)
            fields |= {
                "branch": self._branch.address,
                "post_weights": post["weights"],
                "post_bias": post["bias"],
            }
        self._op(r.NORM, over=over, source=self._hidden, target=self._normed, **fields)

    def _product(
        self,
        name: str,
        source: Rows,
        target: Rows,
        *,
        parts: dict[str, int] | None = None,
        activated: bool = False,
        form: WeightFormat | None = None,
        over: int = r.TOKENS,
    ) -> None:
        site = len(self.sites) if parts else -1
        if parts:
            self.sites.append(Site(parts, activated))
            self._op(r.LORA_DOWN, source=source, site=site)
        code, gated = FORMAT_CODES[form or self._form], activated and (self._gated or over == r.ASSIGNMENTS)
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
            site=site,
            **self._parameters(name),
        )

    def _parameters(self, name: str) -> dict[str, int]:
        return {"weights": self._packed.address(name), "bias": self._packed.address(f"{name}.bias")}

    def _rows(self, count: int, width: int, quantized: bool = False) -> Rows:
        self.buffers.append(Rows(count, width, quantized))
        return self.buffers[-1]

    def _op(self, code: int, **fields: int | Rows) -> None:
        values = {name: value.address if isinstance(value, Rows) else value for name, value in fields.items()}
        self._ops.append(r.make(r.OP, code=code, **values))
