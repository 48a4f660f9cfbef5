"""The tables of docs/models.md and docs/sampling.md."""

import json
from collections.abc import Iterable, Iterator

from model_runtime.models.families import FAMILIES, MULTIMODAL
from model_runtime.sampling.chain import STAGES
from model_runtime.settings import DECLARATIONS, Settings


def families() -> Iterator[tuple[str, ...]]:
    yield "`model_type`", "Also as the text model of", "Supported beyond Llama's layers"
    for name, family in FAMILIES.items():
        yield (
            f"`{name}`",
            _quoted(whole for whole in MULTIMODAL if name in MULTIMODAL[whole]),
            family.features,
        )


def stages() -> Iterator[tuple[str, ...]]:
    yield "Stage", "Other names", "Letter", "Settings, with their defaults"
    for name, stage in STAGES.items():
        prefixes = tuple({setting.partition("_")[0] for setting in stage.switches} & {"dry", "repeat"})
        settings = [key for key in DECLARATIONS if key in stage.parameters or key.startswith(prefixes)]
        defaults = ", ".join(f"`{key}={json.dumps(getattr(Settings(), key))}`" for key in settings)
        yield f"`{name}`", _quoted(stage.aliases), _quoted(stage.letters), defaults


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
