"""The test's side of `faults/sitecustomize.py`, and streams that it can watch."""

import contextlib
import json
import os
import threading
from pathlib import Path

from tests.servers import PATIENCE_S, wait_until

POISON_SEED = 666  # kills any replica that is given it
LINGERING_SEED = 777


class Levers:
    def __init__(self, folder):
        self._folder = folder
        search_path = [str(Path(__file__).parent / "faults"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(search_path), "FAULT_FOLDER": str(folder)}

    @contextlib.contextmanager
    def holding(self, lever="hold"):
        """Each request keeps its slot but stops at 40 tokens, so that a test need not race the model.

        The lever `linger` holds only those with LINGERING_SEED.
        """
        (self._folder / lever).touch()
        try:
            yield
        finally:
            (self._folder / lever).unlink()

    def pull(self, fault):
        """`stall` or `raise`, in one busy engine."""
        (self._folder / fault).touch()


def completion(**fields):
    return {
        "prompt": "The special method",
        "max_tokens": 120,
        "ignore_eos": True,
        "return_tokens": True,
    } | fields


class Stream(threading.Thread):
    """A streamed completion, read in the background."""

    def __init__(self, client, **fields):
        super().__init__(daemon=True)
        self._client, self._body = client, completion(stream=True, **fields)
        self.events, self.done, self.failure = [], False, None
        self.start()

    def run(self):
        try:
            with self._client.stream("POST", "/v1/completions", json=self._body) as response:
                assert response.status_code == 200, response.read()
                for line in response.iter_lines():
                    if line == "data: [DONE]":
                        self.done = True
                    elif line.startswith("data: "):
                        self.events.append(json.loads(line.removeprefix("data: ")))
        except Exception as error:
            self.failure = error

    def begun(self):
        wait_until(lambda: self.events or not self.is_alive(), "a stream's first text")
        assert self.is_alive(), (self.failure, self.events[-1:])
        return self

    def finished(self):
        self.join(PATIENCE_S)
        assert self.done and not self.failure, (self.failure, self.events[-1:])
        return self

    @property
    def id(self):
        return self.events[0]["id"]

    @property
    def details(self):
        return self.events[-1]["slotwise"]

    def text(self, choice=0):
        parts = (part for event in self.events for part in event["choices"])
        return "".join(part["text"] for part in parts if part["index"] == choice)
