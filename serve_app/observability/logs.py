"""Logging, the same in every process: one line a request, and no warning repeated without bound."""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

USAGE_LOGGER = "slotwise.usage"
_PACKAGES = ("serve_app", "model_runtime", "slotwise_kernels", "slotwise")
_MAX_KINDS = 1024


@dataclass(slots=True)
class _Window:
    opened: float
    seen: int = 0


class RepeatFilter(logging.Filter):
    """Lets each kind of warning or error through `burst` times in `window_s`.

    A kind is a logger and a message before its arguments are filled in. The first line of the next window
    says how many were left out.
    """

    def __init__(
        self, burst: int = 5, window_s: float = 60.0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__()
        self._burst, self._window_s, self._clock = burst, window_s, clock
        self._windows: dict[tuple[str, str], _Window] = {}
        self._lock = threading.Lock()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        kind, now = (record.name, str(record.msg)), self._clock()
        with self._lock:
            if kind not in self._windows and len(self._windows) >= _MAX_KINDS:
                # Preformatted messages all differ, so group them by the line of code that logs them.
                kind = (record.pathname, str(record.lineno))
            window = self._windows.setdefault(kind, _Window(now))
            left_out = 0
            if now - window.opened >= self._window_s:
                left_out = window.seen - self._burst
                window.opened, window.seen = now, 0
            window.seen += 1
            passes = window.seen <= self._burst
        if left_out > 0:
            record.msg, record.args = f"{record.getMessage()} ({left_out} more like it were left out)", None
        return passes


class _Formatter(logging.Formatter):
    """A usage record is a line of JSON and nothing else, so that a log shipper can parse it."""

    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if record.name == USAGE_LOGGER else super().format(record)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name == USAGE_LOGGER:
            return record.getMessage()
        more = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json_line(record.getMessage(), record.levelname, record.name, record.created, **more)


def json_line(
    message: str, level: str = "INFO", logger: str = "slotwise", at: float | None = None, **more: str
) -> str:
    when = (
        datetime.fromtimestamp(at or time.time(), UTC)
        .isoformat(timespec="milliseconds")
        .replace("+00:00", "Z")
    )
    return json.dumps({"time": when, "level": level, "logger": logger, "message": message, **more})


def _log_thread_failure(failure: "threading.ExceptHookArgs") -> None:
    name = failure.thread.name if failure.thread else "unknown"
    logging.getLogger(__name__).error("The thread %s has failed", name, exc_info=failure.exc_value)


def configure_logging(
    level: int | str = logging.INFO,
    handler: logging.Handler | None = None,
    *,
    as_json: bool = False,
    file: Path | None = None,
) -> None:
    """Send our loggers to `handler` or standard error, and limit repeats in the libraries' loggers too.

    Usage records are written at any level. `file` also gets our warnings and errors, and Ray Serve's.
    A second call replaces the first.
    """
    handler = handler or logging.StreamHandler(sys.stderr)
    formatter = (
        _JsonFormatter()
        if as_json
        else _Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    )
    handler.setFormatter(formatter)
    handlers = [handler]
    if file:
        handlers.append(copy := WatchedFileHandler(file, encoding="utf-8", errors="backslashreplace"))
        copy.setFormatter(formatter)
        copy.setLevel(logging.WARNING)
        logging.getLogger("ray.serve").addHandler(copy)
        threading.excepthook = _log_thread_failure
    for name in _PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [*handlers], False
        logger.setLevel(level.upper() if isinstance(level, str) else level)
    logging.getLogger(USAGE_LOGGER).setLevel(logging.INFO)
    libraries = ("", "ray", "ray.serve", "uvicorn", "uvicorn.error", "transformers")
    others = [other for name in libraries for other in logging.getLogger(name).handlers]
    for each in (*handlers, *others, *filter(None, [logging.lastResort])):
        if not any(isinstance(existing, RepeatFilter) for existing in each.filters):
            each.addFilter(RepeatFilter())
