import pytest

from tests.cluster.levers import Levers
from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny", tokenizer=True)


@pytest.fixture(scope="module")
def levers(tmp_path_factory):
    return Levers(tmp_path_factory.mktemp("levers"))
