"""A checkpoint's tensors under our names, checked against the spec before any is read."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from typing import Protocol

from model_runtime.errors import StartError
from model_runtime.models.families.family import Family
from model_runtime.models.parts import Part, all_parts
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Quantized, Stored
from slotwise_kernels.layers.spec import DecoderSpec

logger = logging.getLogger(__name__)

# Masks and tables that older checkpoints saved, and that follow from the config.
_BUFFER = re.compile(r"\.(rotary_emb\.inv_freq|attention\.(masked_)?bias)$")
# Vectors that some families multiply by without storing them. They are all ones.
_IMPLIED = (".v_norm", ".expert_scales")


class TensorSource(Protocol):
    """Tensors under a file's own names."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str) -> Tensor:
        """A tensor in memory of its own, so that no page of the file stays resident."""

    def read_stored(self, name: str) -> Stored:
        """The same, but a quantized matrix stays so."""

    def read_slice(self, name: str, axis: int, span: slice) -> Stored | None:
        """Some of a matrix's outputs (axis 0) or inputs. None if that takes reading it whole."""


class CheckpointWeights:
    """Implements `spec.Weights`. A tensor that is missing or misshapen refuses the checkpoint.

    If a config says which modules are `biased`, further tensors are ignored with a warning, as in
    transformers. Otherwise, as in GGUF, each stored bias counts, and any other tensor is refused.
    Tensors that begin with one of the prefixes in `unused` are passed over in silence.
    """

    def __init__(
        self,
        source: TensorSource,
        spec: DecoderSpec,
        family: Family,
        fingerprint: str,
        biased: Collection[str] | None,
        unused: tuple[str, ...],
    ) -> None:
        self.fingerprint = fingerprint
        self.stored_bytes = 2 * sum(map(math.prod, source.shapes.values()))  # less, if it is quantized
        self._source, self._family = source, family
        self._tensors: dict[str, tuple[str, Part]] = {}
        self._implied = {name: shape for name, shape in spec.shapes().items() if name.endswith(_IMPLIED)}
        # `forward.py` leaves these factors to the weights.
        self._factors = {
            "final_norm": spec.folded.logit_scale,
            "expert_scales": spec.folded.expert_scale,
            "router_norm": spec.hidden_size**-0.5,
            "input_norm": 0.5**0.5,
        }
        for name, part in all_parts(spec, family):
            self._expect(name, part.weight_name, part, part.module_shape)
            if biased is None:
                has_bias = f"{part.module}.bias" in source.shapes
            else:
                is_layer_norm = family.layer_norm and name.endswith("norm")
                has_bias = is_layer_norm or part.module.rpartition(".")[2] in biased
            if has_bias:
                self._expect(f"{name}.bias", f"{part.module}.bias", part, part.module_shape[:1])

        known = {stored for stored, _ in self._tensors.values()}
        extra = [name for name in source.shapes if name not in known and not name.startswith(unused)]
        if extra := sorted(name for name in extra if not _BUFFER.search(name)):
            problem = f"{extra[0]} has no place in this {spec.family} model"
            if biased is None:
                raise StartError(f"the tensor {problem}")
            logger.warning(
                "By its config, the tensor %s. Like transformers, Slotwise ignores all such tensors (%d). "
                "If the answers are poor, check config.json.",
                problem,
                len(extra),
            )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._implied

    def __getitem__(self, name: str) -> Tensor:
        role = name.rpartition(".")[2]
        if name in self._tensors:
            stored, part = self._tensors[name]
            tensor = self._source.read(stored)
            tensor = part.cut(tensor) if role == "bias" else part.weight(tensor)
        else:
            tensor = torch.ones(self._implied[name])
        if self._family.norm_offset and role.endswith("norm") and role != "recall_norm":
            tensor = tensor.float() + self._family.norm_offset
        if role == "decay_rate" and self._family.log_decay:
            tensor = tensor.float().exp()
        return tensor.float() * self._factors[role] if role in self._factors else tensor

    def stored(self, name: str) -> Stored:
        if name.endswith(".bias"):
            return self[name]
        stored, part = self._tensors[name]
        matrix = self._source.read_stored(stored)
        return matrix.map_rows(part.cut) if isinstance(matrix, Quantized) else part.weight(matrix)

    def read_slice(self, name: str, axis: int, span: slice) -> Stored | None:
        """As in `TensorSource`, by our name."""
        stored, part = self._tensors.get(name, ("", None))
        if part is None or len(part.module_shape) != 2 or name.endswith(".bias"):
            return None
        if (
            part.interleaved > 1
            or part.head_order
            or part.by_head
            or (axis and part.module_shape != part.shape)
        ):
            return None
        return self._source.read_slice(
            stored, axis, slice(part.first_row + span.start, part.first_row + span.stop)
        )

    def _expect(self, name: str, stored: str, part: Part, shape: tuple[int, ...]) -> None:
        found = self._source.shapes.get(stored)
        if found is None:
            raise StartError(f"the checkpoint lacks the tensor {stored}")
        if found != shape:
            raise StartError(f"the tensor {stored} is {list(found)}, but the config makes it {list(shape)}")
        self._tensors[name] = (stored, part)
