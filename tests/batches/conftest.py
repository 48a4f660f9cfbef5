import pytest

from serve_app.batches import run, runner
from tests.api_fixtures import tiny_folder  # noqa: F401
from tests.databases import database, database_url, postgres  # noqa: F401


@pytest.fixture(scope="package", autouse=True)
def brisk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "POLL_S", 0.05)
        patch.setattr(run, "RECORD_S", 0.02)
        patch.setattr(run, "RENEW_S", 0.05)
        yield
