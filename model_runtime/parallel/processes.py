"""Starts the processes of the other ranks, and ends them all when one ends."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from model_runtime.parallel.channel import Channel


class Follower(NamedTuple):
    process: "subprocess.Popen[bytes]"
    steps: Channel
    copies: Channel


class Followers(list[Follower]):
    """Ranks 1 and up."""

    def __init__(self, on_failure: Callable[[], None]) -> None:
        self.failure: str | None = None
        self._on_failure, self._closing = on_failure, False
        self._watchers: list[threading.Thread] = []

    def start(self, environments: Sequence[Mapping[str, str]]) -> None:
        """One rank for each set of further variables."""
        for rank, environment in enumerate(environments, 1):
            started: Future[Follower] = Future()
            # Linux kills a follower when the thread that started it ends, so each has a thread of its own.
            watcher = threading.Thread(
                target=self._run, args=(rank, environment, started), name=f"rank-{rank}", daemon=True
            )
            watcher.start()
            self._watchers.append(watcher)
            self.append(started.result())

    def close(self) -> None:
        self._closing = True
        self._kill()
        for watcher in self._watchers:
            watcher.join()
        for follower in self:
            follower.steps.close()
            follower.copies.close()

    def _run(self, rank: int, environment: Mapping[str, str], started: "Future[Follower]") -> None:
        try:
            started.set_result(follower := _spawn(environment))
        except OSError as error:
            return started.set_exception(error)
        status = follower.process.wait()
        if not self._closing and self.failure is None:
            cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            self.failure = f"rank {rank} {cause}"
            self._kill()
            self._on_failure()

    def _kill(self) -> None:
        for follower in self:
            follower.process.kill()


def _spawn(environment: Mapping[str, str]) -> Follower:
    (steps, their_steps), (copies, their_copies) = socket.socketpair(), socket.socketpair()
    with their_steps, their_copies:
        theirs = their_steps.fileno(), their_copies.fileno()
        process = subprocess.Popen(
            [sys.executable, "-m", "model_runtime.parallel.follower", *map(str, theirs)],
            stdin=subprocess.DEVNULL,
            pass_fds=theirs,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            process_group=0,  # or Ctrl-C in a terminal would end it while rank 0 drains
        )
    return Follower(process, Channel(steps.detach()), Channel(copies.detach()))
