from tests.accounting.conftest import patient  # noqa: F401
from tests.api_fixtures import tiny_folder  # noqa: F401
from tests.databases import database, database_url, postgres  # noqa: F401
