from tests.accounting.conftest import impatient, patient  # noqa: F401
