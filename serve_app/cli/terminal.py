"""What `slotwise serve` shows: log lines, and progress as bars on a terminal or as a few lines elsewhere."""

import os
import sys
import threading
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn

from serve_app.cluster.console import READY
from serve_app.observability.logs import json_line

_LINE_INTERVAL_S = 5.0


class Terminal:
    """Shows the replicas' logs and progress, and is the stream of this process's own log. Thread-safe."""

    def __init__(self, *, as_json: bool = False) -> None:
        self._file, self._as_json = sys.stderr, as_json
        self._console = Console(file=self._file, force_terminal=False if as_json else None)
        self._lock = threading.Lock()
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._last_line: dict[str, tuple[str, float]] = {}

    def write(self, text: str) -> int:
        self.line(text.rstrip("\n"))
        return len(text)

    def line(self, text: str) -> None:
        if self._as_json and not text.startswith('{"'):  # the logs' own lines are objects already
            text = json_line(text)
        with self._lock:
            if self._bars:
                self._console.out(text, highlight=False)
            else:
                self._file.write(text + "\n")
                self._file.flush()

    def progress(self, model: str, activity: str, done: int, total: int) -> None:
        if self._console.is_terminal:
            with self._lock:
                self._move_bar(model, activity, done, total)
            return
        last_activity, last_time = self._last_line.get(model, ("", 0.0))
        if activity != READY and (
            activity != last_activity or time.monotonic() - last_time > _LINE_INTERVAL_S
        ):
            self._last_line[model] = (activity, time.monotonic())
            self.line(f"{model}: {activity}" + (f", {done / total:.0%}" if done and total else ""))

    def end_progress(self) -> None:
        with self._lock:
            self._stop_bars()

    def duplicate_descriptor(self) -> None:
        """Keep writing lines to the present standard error, even if that is redirected later."""
        with self._lock:
            self._file = os.fdopen(os.dup(self._file.fileno()), "w", errors="backslashreplace")

    def _move_bar(self, model: str, activity: str, done: int, total: int) -> None:
        if self._bars and model in self._tasks:
            self._bars.remove_task(self._tasks.pop(model))
        if activity != READY:
            if self._bars is None:
                text = TextColumn("{task.description}", markup=False)
                columns = (SpinnerColumn(), text, BarColumn(), TaskProgressColumn())
                self._bars = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
                self._bars.start()
            self._tasks[model] = self._bars.add_task(
                f"{model}: {activity}", total=total or None, completed=done
            )
        elif not self._tasks:
            self._stop_bars()

    def _stop_bars(self) -> None:
        if self._bars:
            self._bars.stop()
        self._bars = None
        self._tasks.clear()
