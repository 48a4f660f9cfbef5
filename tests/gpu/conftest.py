"""Without a GPU, Triton's interpreter runs the kernels on CPU tensors."""

import os

import pytest
import torch

# Triton reads this as each kernel is defined, so it comes before any test module's imports.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def device():
    return torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
