from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.ops.programs import program, run
from tests.resources import ROOT
from tests.tiny_models import write_tiny_model


@dataclass(frozen=True)
class Secrets:
    """The folder that deploy/make-secrets fills."""

    folder: Path

    @property
    def tenants(self) -> Path:
        return self.folder / "tenants/tenants.yaml"

    def key(self, tenant: str) -> str:
        return (self.folder / f"{tenant}.key").read_text()

    def headers(self, tenant: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key(tenant)}"}


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    program("openssl")
    folder = tmp_path_factory.mktemp("deploy") / "secrets"
    run("sh", ROOT / "deploy/make-secrets", folder)
    return Secrets(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=True)
