"""What a model does. Its checkpoint decides that, and no option can change it."""

from enum import StrEnum
from pathlib import Path


class ModelKind(StrEnum):
    GENERATING = "decoder"
    EMBEDDING = "embedding"


def checkpoint_kind(path: Path) -> ModelKind:
    """`path` is from `checkpoint.resolve`. Only sentence-transformers writes a modules.json."""
    return ModelKind.EMBEDDING if (path / "modules.json").exists() else ModelKind.GENERATING
