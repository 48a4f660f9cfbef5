"""What a model does. Its checkpoint decides that, and no option can change it."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from model_runtime.errors import StartError
from model_runtime.models.files import read_json


class ModelKind(StrEnum):
    GENERATING = "decoder"
    EMBEDDING = "embedding"
    RERANKING = "reranker"

    @property
    def noun(self) -> str:
        return {"decoder": "a generating model", "embedding": "an embedding model", "reranker": "a reranker"}[
            self
        ]


def checkpoint_kind(path: Path) -> ModelKind:
    """`path` is from `checkpoint.resolve`. Only sentence-transformers writes a modules.json."""
    with suppress(StartError):  # the loader reports a config that cannot be read
        if "ForSequenceClassification" in str(
            read_json(path / "config.json", required=False).get("architectures")
        ):
            return ModelKind.RERANKING
    return ModelKind.EMBEDDING if (path / "modules.json").exists() else ModelKind.GENERATING
