"""Load a model that does not generate."""

from pathlib import Path

from model_runtime.models.kind import ModelKind, checkpoint_kind
from model_runtime.pooling.embedding import EmbeddingModel
from model_runtime.pooling.reranker import Reranker


def load_pooling_model(
    path: Path, threads: int | None = None, kernels: str = "cpu"
) -> EmbeddingModel | Reranker:
    """`kernels` is cpu, gpu, or reference, which is transformers alone on the CPU."""
    return (Reranker if checkpoint_kind(path) is ModelKind.RERANKING else EmbeddingModel)(
        path, threads, kernels
    )
