import logging
import subprocess
import sys

from serve_app.observability.logs import RepeatFilter
from tests.accounting.parts import Clock


def test_repeated_warnings_are_limited_and_counted():
    clock = Clock()
    limit = RepeatFilter(burst=2, clock=clock)

    def log(message, *args, level=logging.WARNING):
        record = logging.LogRecord("test", level, "file.py", 1, message, args, None)
        return record.getMessage() if limit.filter(record) else None

    assert [log("Full: %d%%", n) for n in range(5)] == ["Full: 0%", "Full: 1%", None, None, None]
    assert log("Another kind") and all(log("Request", level=logging.INFO) for _ in range(9))
    clock.now += 60
    assert log("Full: %d%%", 5) == "Full: 5% (3 more like it were left out)"
    assert sum(bool(log(f"Formatted {n}")) for n in range(5000)) < 1100


def test_a_configured_process_writes_bare_records_and_limits_everyones_warnings():
    script = """if True:
        import logging
        from serve_app.observability.logs import USAGE_LOGGER, configure_logging
        configure_logging()
        configure_logging("warning")
        for n in range(100):
            logging.getLogger("model_runtime.engine").warning("ours %d", n)
            logging.getLogger("asyncio").warning("theirs %d", n)
            logging.getLogger(USAGE_LOGGER).info('{"share":"100%"}')
    """
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert (log.count("WARNING ours"), log.count("theirs")) == (5, 5)
    assert log.splitlines().count('{"share":"100%"}') == 100
