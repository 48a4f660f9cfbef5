"""A checkpoint's own multi-token head, opened as a decoder of one layer."""

from dataclasses import replace

from model_runtime.models.decoder_tensors import DecoderTensors, StoredTensors, text_name
from model_runtime.models.families.family import DraftModules, Family
from model_runtime.models.weights import CheckpointWeights
from slotwise_kernels.layers.quantized import Stored, as_floats
from slotwise_kernels.layers.spec import Attention, DecoderSpec, PictureSpec

# One stored matrix multiplies the embedding and the state, side by side. These are its two halves.
_HALVES = ("embed_projection", "state_projection")


def find_head(files: StoredTensors, spec: DecoderSpec, family: Family) -> DraftModules | None:
    """The head's modules, if the checkpoint has them."""
    if family.draft_head is None:
        return None
    modules = DraftModules(*(name.format(spec.num_layers) for name in family.draft_head))
    return modules if f"{modules.projection}.weight" in map(text_name, files.shapes) else None


def open_head(
    files: StoredTensors, main: DecoderSpec, family: Family, stamp: str, biased: tuple[str, ...]
) -> tuple[DecoderSpec, CheckpointWeights]:
    """Its layer is like the model's last with attention, and its tables are the model's."""
    modules = find_head(files, main, family)
    assert modules is not None
    layer = next(layer for layer in reversed(main.layers) if isinstance(layer.mixer, Attention))
    assert isinstance(layer.mixer, Attention)
    spec = replace(
        main,
        layers=(layer.with_attention(kind=0),),
        kinds=(main.kinds[layer.mixer.kind],),
        pictures=PictureSpec(),
        role="draft head",
    )
    tables = [family.outer[name] for name in ("embed", "head") if name in spec.outer_shapes()]
    outer = {name: getattr(modules, name) for name in ("embed_norm", "state_norm", "final_norm")}
    tensors = _HeadTensors(files, modules, f"{family.layers}.0", [*tables, *outer.values()])
    family = replace(family, outer={**family.outer, **outer, **{half: half for half in _HALVES}})
    # DeepSeek's head has copies of the tables, in its layer.
    copies = (f"{family.layers}.0.embed_tokens.", f"{family.layers}.0.shared_head.")
    return spec, CheckpointWeights(
        DecoderTensors(tensors, family), spec, family, f"{stamp} head", biased, copies
    )


class _HeadTensors:
    """Implements `StoredTensors`: the head's layer under the name of a first one, and the `kept` modules."""

    def __init__(
        self, files: StoredTensors, modules: DraftModules, first_layer: str, kept: list[str]
    ) -> None:
        self._files, self._stored = files, dict[str, str]()
        self.shapes: dict[str, tuple[int, ...]] = {}
        for stored, shape in files.shapes.items():
            name = text_name(stored) or ""
            module, names = name.rpartition(".")[0], []
            if module == modules.projection:
                names, shape = [f"{half}.weight" for half in _HALVES], (*shape[:-1], shape[-1] // 2)
            elif module in kept:
                names = [name]
            elif name.startswith(f"{modules.layer}."):
                names = [first_layer + name.removeprefix(modules.layer)]
            self._stored |= dict.fromkeys(names, stored)
            self.shapes |= dict.fromkeys(names, shape)

    def read(self, name: str, rows: slice | None = None) -> Stored:
        tensor, module = self._files.read(self._stored[name], rows), name.removesuffix(".weight")
        if module in _HALVES:
            return as_floats(tensor).chunk(2, 1)[_HALVES.index(module)].contiguous()
        return tensor

    def read_slice(self, name: str, axis: int, span: slice) -> None:
        """A head is never split over ranks."""
