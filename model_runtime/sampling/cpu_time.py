"""The processor time that a thread has used, with what other threads and processes did for it."""

import threading
import time

_delegated = threading.local()


def cpu_seconds() -> float:
    """A clock for the calling thread. Unlike the wall clock, it runs no faster on a busy machine."""
    delegated_s: float = getattr(_delegated, "seconds", 0.0)
    return time.thread_time() + delegated_s


def add_cpu_seconds(seconds: float) -> None:
    _delegated.seconds = getattr(_delegated, "seconds", 0.0) + seconds
