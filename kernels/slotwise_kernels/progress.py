"""How a slow start reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with (activity, done, total), for instance ("packing", 12, 30)."""


def no_progress(activity: str, done: int, total: int) -> None:
    """The default for callers that show no progress."""
