"""The tables of docs/models.md and docs/sampling.md."""

import json
from collections.abc import Iterable, Iterator

from model_runtime.models.families import FAMILIES, Family
from model_runtime.sampling.chain import STAGES
from model_runtime.settings import DECLARATIONS, Settings


def families() -> Iterator[tuple[str, ...]]:
    yield "`model_type`", "Supported beyond Llama's layers"
    llama = Family()
    for name, family in FAMILIES.items():
        features = {
            "sliding window": family.sliding,
            "partial rotary": family.partial_rotary,
            "LayerNorm": family.layer_norm,
            "parallel residual": family.parallel_residual is not llama.parallel_residual,
            "query and key norms": "q_norm" in family.layer,
            "four norms a layer": "post_attn_norm" in family.layer,
            "fused matrices": family.layer["q"] == family.layer["k"],
            "experts": bool(family.expert),
        }
        yield f"`{name}`", ", ".join(feature for feature, present in features.items() if present)


def stages() -> Iterator[tuple[str, ...]]:
    yield "Stage", "Other names", "Letter", "Settings, with their defaults"
    for name, stage in STAGES.items():
        prefixes = tuple({setting.partition("_")[0] for setting in stage.switches} & {"dry", "repeat"})
        settings = [key for key in DECLARATIONS if key in stage.parameters or key.startswith(prefixes)]
        defaults = ", ".join(f"`{key}={json.dumps(getattr(Settings(), key))}`" for key in settings)
        yield f"`{name}`", _quoted(stage.aliases), _quoted(stage.letters), defaults


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
