"""Without a GPU, Triton's interpreter runs the kernels on CPU tensors."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

# Triton reads this as each kernel is defined, so it comes before any test module's imports.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# What a bare GPU machine lacks, but a developer's has.
ABSENT = ("gguf", "llguidance", "llvmlite", "numba", "peft", "psutil", "pydantic", "ray", "starlette")


def pytest_configure(config):
    """When these tests have the process to themselves, importing an absent package fails here too."""
    if all(Path(argument).resolve().is_relative_to(Path(__file__).parent) for argument in config.args):
        sys.modules.update(dict.fromkeys(ABSENT))


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """The interpreter spends a third of its time on a table that it rebuilds and checks that it discards."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        from triton.runtime import interpreter

        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)  # asserted only when debugging
        numpy_type, known = interpreter._get_np_dtype, {}

        def remembered_type(kind):
            element = kind.scalar
            name = "pointer" if element.is_ptr() else element.name
            if name not in known:
                known[name] = numpy_type(element)
            return known[name]

        interpreter._get_np_dtype = remembered_type


@pytest.fixture(scope="session")
def device():
    return torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")


@pytest.fixture
def rows_alike(monkeypatch):
    """The interpreter's products come from BLAS, which sums differently by a row's place in the tile."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj->ij", a, b, dtype=dtype))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
