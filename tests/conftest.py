"""Settings for the whole suite. Imports nothing that a bare GPU machine lacks."""

import importlib.util
import logging
import os

import pytest

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """Keep databases and spools out of the user's state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLOTWISE_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _logging_as_before():
    """A command configures logging for its whole process, which must not reach the next test."""
    names = ("serve_app", "model_runtime", "slotwise_kernels", "slotwise", "slotwise.usage")
    loggers = [(each, each.handlers[:], each.propagate, each.level) for each in map(logging.getLogger, names)]
    filters = [(each, each.filters[:]) for each in (*logging.getLogger().handlers, logging.lastResort)]
    yield
    for logger, handlers, propagate, level in loggers:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
    for handler, before in filters:
        handler.filters = before


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI provides all that a test needs, so a skip there would hide a gap."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
