from tests.accounting.conftest import impatient, logs_reach_caplog, patient  # noqa: F401
