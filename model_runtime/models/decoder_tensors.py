"""A checkpoint's tensors in the one layout that the tables of `Family` describe.

Published checkpoints differ in two ways. A multimodal one holds its text model under a prefix, beside other
models. And a mixture has tensors for each expert, or stacks of them all.
"""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from model_runtime.errors import StartError
from model_runtime.models.families.family import Family, StackedExperts
from model_runtime.models.remembered import remembered
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Quantized, Stored, as_floats, map_rows

logger = logging.getLogger(__name__)

_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)(language|text)_model\.")
_OTHER_MODELS = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|vision_model|connector)\."
)


def text_name(stored: str) -> str | None:
    """A tensor's name as a text-only checkpoint would have it; None if it is not the text model's."""
    return None if _OTHER_MODELS.match(stored) else _TEXT_PREFIX.sub("", stored)


class StoredTensors(Protocol):
    """Tensors under their files' names. `rows` is a part of the first axis."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, rows: slice | None = None) -> Stored: ...

    def read_slice(self, name: str, axis: int, span: slice) -> Stored | None:
        """See `TensorSource`."""


class _Slice(NamedTuple):
    """One expert's matrix or bias in a stack."""

    stack: str
    expert: int
    transposed: bool
    outputs: slice


class DecoderTensors:
    """Implements `weights.TensorSource`."""

    def __init__(self, files: StoredTensors, family: Family) -> None:
        self._files, self._family = files, family
        self._places: dict[str, str | _Slice] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for stored, shape in files.shapes.items():
            name = text_name(stored)
            if name and not (family.stacked and self._add_stack(name, stored, family.stacked)):
                self._add(name, stored, shape)

    def read(self, name: str) -> Tensor:
        return as_floats(self.read_stored(name))

    def read_stored(self, name: str) -> Stored:
        place = self._places[name]
        if isinstance(place, str):
            return self._files.read(place)
        tensor = self._files.read(place.stack, slice(place.expert, place.expert + 1))
        if not isinstance(tensor, Quantized):
            tensor = tensor[0].T if place.transposed else tensor[0]
        return map_rows(tensor, lambda rows: rows[place.outputs].contiguous())

    def read_slice(self, name: str, axis: int, span: slice) -> Stored | None:
        place = self._places[name]
        return self._files.read_slice(place, axis, span) if isinstance(place, str) else None

    def tie(self, embedding: str, head: str, stamp: str | None = None) -> bool:
        """Make one tensor of two modules that the config ties, unless they differ, as transformers does.

        With the files' `stamp`, the tensors are compared only once.
        """
        embedding, head = f"{embedding}.weight", f"{head}.weight"
        if head not in self.shapes:
            return True
        if embedding not in self.shapes:
            logger.warning("The checkpoint lacks %s, so the tied %s stands in for it.", embedding, head)
            self._add(embedding, self._places[head], self.shapes[head])
        elif self.shapes[head] != self.shapes[embedding] or not remembered(
            stamp and f"tied {stamp}", lambda: torch.equal(self.read(head), self.read(embedding))
        ):
            logger.warning("The config has tie_word_embeddings, but %s is not a copy, so it is used.", head)
            return False
        del self.shapes[head]
        return True

    def _add(self, name: str, place: str | _Slice, shape: tuple[int, ...]) -> None:
        if name in self.shapes:
            raise StartError(f"the checkpoint has the tensor {name} twice, in different layouts")
        self._places[name], self.shapes[name] = place, shape

    def _add_stack(self, name: str, stored: str, stacked: StackedExperts) -> bool:
        """If the tensor is a stack, add each expert's part of it."""
        family, shape = self._family, self._files.shapes[stored]
        number, _, within = name.removeprefix(f"{family.layers}.").partition(".")
        stack = within.removesuffix("_bias")
        if not number.isdigit() or stack not in (stacked.gate_up, stacked.down):
            return False
        kind, axes = ("weight", 3) if stack == within else ("bias", 2)
        if len(shape) != axes:
            raise StartError(f"the tensor {stored} is {list(shape)}, but should have {axes} axes")
        transposed = bool(stacked.transposed) and kind == "weight"
        if stacked.transposed is None and kind == "weight":
            norm = f"{family.outer['final_norm']}.weight"
            hidden = next(own[0] for each, own in self._files.shapes.items() if text_name(each) == norm)
            transposed = shape[1 if stack == stacked.down else 2] != hidden
        outputs, *inputs = shape[:0:-1] if transposed else shape[1:]
        if stack == stacked.down:
            shares = {"down": slice(None)}
        elif stacked.alternating:
            shares = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        else:
            shares = {"gate": slice(outputs // 2), "up": slice(outputs // 2, None)}
        for expert in range(shape[0]):
            for matrix, share in shares.items():
                module = f"{family.layers}.{number}.{family.expert[matrix].format(expert)}"
                place = _Slice(stored, expert, transposed, share)
                self._add(f"{module}.{kind}", place, (len(range(outputs)[share]), *inputs))
        return True
