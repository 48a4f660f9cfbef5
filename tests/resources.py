"""Models and reference data that tests share."""

import pydoc_data.topics
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def shared(relative: str) -> Path:
    """A reference file or tool that lies beside the checkout."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def real_text() -> str:
    return " ".join(pydoc_data.topics.topics["specialnames"].split())
