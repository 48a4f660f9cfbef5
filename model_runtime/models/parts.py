"""Where each of our tensors lies in a checkpoint's modules, and how its rows are rearranged."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from model_runtime.models.families.family import ByHead, Family, Parameter
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.spec import (
    Attention,
    DecoderSpec,
    DeltaNet,
    Experts,
    Latent,
    LayerSpec,
    RecurrentState,
)


@dataclass(frozen=True, slots=True)
class Part:
    """Some rows of a module, which may hold other tensors too."""

    module: str
    module_shape: tuple[int, ...]
    shape: tuple[int, ...]  # ours
    first_row: int
    rows: int
    interleaved: int = 1  # the module's rows repeat their pattern this many times
    head_order: tuple[int, ...] = ()  # if set, each head's rows are taken in this order
    # Where each head has a matrix of its own: whether ours is the module's, or its transpose.
    by_head: Literal["", "plain", "transposed"] = ""
    bare: bool = False  # `module` names the tensor itself

    @property
    def weight_name(self) -> str:
        return self.module if self.bare else f"{self.module}.weight"

    def cut(self, tensor: Tensor) -> Tensor:
        """Our rows of the module's weight, of its bias, or of an adapter's second factor."""
        first, rows = self.first_row // self.interleaved, self.rows // self.interleaved
        tensor = tensor.unflatten(0, (self.interleaved, -1))[:, first : first + rows].flatten(0, 1)
        if self.head_order:
            tensor = tensor.unflatten(0, (-1, len(self.head_order)))[:, list(self.head_order)].flatten(0, 1)
        return tensor

    def weight(self, stored: Tensor) -> Tensor:
        if self.by_head == "transposed":
            return torch.unflatten(self.cut(stored), 0, (self.shape[0], -1)).mT.contiguous()
        return self.cut(stored).reshape(self.shape)

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Our matrix's LoRA factors, from the module's."""
        b = self.cut(b)
        if self.by_head:
            a, b = a.expand(self.shape[0], -1, -1), b.unflatten(0, (self.shape[0], -1))
        if self.by_head == "transposed":
            a, b = b.mT, a.mT
        return a.contiguous(), b.contiguous()


def all_parts(spec: DecoderSpec, family: Family) -> Iterator[tuple[str, Part]]:
    """By our name. A tensor that the family's tables lack is left out."""
    for name, shape in spec.outer_shapes().items():
        yield name, _whole(family.outer[name], shape)
    for number, layer in enumerate(spec.layers):
        yield from layer_parts(spec, family, number).items()
        if isinstance(layer.feed_forward, Experts):
            shapes = layer.feed_forward.expert.shapes(spec.hidden_size)
            for expert in range(layer.feed_forward.total):
                for name, module in family.expert.items():
                    part = _whole(f"{family.layers}.{number}.{module.format(expert)}", shapes[name])
                    yield f"layers.{number}.experts.{expert}.{name}", part


def layer_parts(spec: DecoderSpec, family: Family, number: int) -> dict[str, Part]:
    """One layer's tensors by our name, apart from its experts'."""
    layer = spec.layers[number]
    shapes = layer.shapes(spec.hidden_size)
    table = {name: module for name, module in family.modules(layer).items() if name in shapes}
    stored = {name: _stored_shape(name, shapes[name]) for name in table}
    heads = layer.mixer.num_key_heads if isinstance(layer.mixer, DeltaNet) else layer.mixer.num_heads
    parts = {}
    for name, module in table.items():
        sharing = [other for other in table if table[other] == module]
        rows = [stored[other][0] for other in sharing]
        parts[f"layers.{number}.{name}"] = Part(
            f"{family.layers}.{number}.{module}",
            module_shape=(sum(rows), *stored[name][1:]),
            shape=shapes[name],
            first_row=sum(rows[: sharing.index(name)]),
            rows=stored[name][0],
            interleaved=heads if isinstance(module, ByHead) else 1,
            head_order=_head_order(spec, layer, name),
            by_head="transposed" if name == "key_up" else "plain" if name == "value_up" else "",
            bare=isinstance(module, Parameter),
        )
    return parts


def _whole(module: str, shape: tuple[int, ...]) -> Part:
    return Part(module, shape, shape, 0, shape[0])


def _stored_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that one of our tensors would have as a module by itself."""
    match name:
        case "conv":
            return (shape[0], 1, shape[1])
        case "key_up":
            return (shape[0] * shape[2], shape[1])
        case "value_up":
            return (shape[0] * shape[1], shape[2])
    return shape


def _head_order(spec: DecoderSpec, layer: LayerSpec, name: str) -> tuple[int, ...]:
    """Our heads begin with their rotated part, in which the first halves of all pairs come first."""
    mixer, cache = layer.mixer, layer.cache
    if name not in ("q", "k") or not isinstance(mixer, Attention) or isinstance(cache, RecurrentState):
        return ()
    rotated = 2 * len(spec.kinds[mixer.kind].frequencies)
    interleaved = spec.folded.interleaved_rotary
    order = [*range(0, rotated, 2), *range(1, rotated, 2)] if interleaved else [*range(rotated)]
    if isinstance(cache, Latent):
        assert mixer.latent is not None
        plain = mixer.latent.key_dim if name == "q" else 0  # the checkpoint has this part first
        return (*(plain + row for row in order), *range(plain))
    return (*order, *range(rotated, cache.head_dim)) if interleaved else ()
