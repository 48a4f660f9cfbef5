"""A limit on the work of a chat template.

Published templates look through all the messages for each message, which takes minutes for the longest
conversation that we accept. A thread cannot be stopped, so each iteration of the template takes an item from
an iterator of ours. That also checks the time, since one iteration may copy all the text so far.
"""

import re
import threading
import time
from collections.abc import Iterator
from itertools import repeat

from serve_app.generation.workers import checkpoint

MAX_ITERATIONS = 2_000_000
RENDER_LIMIT_S = 10  # of processor time

_ITERATIONS_PER_CHECK = 32
_VARIABLE = "slotwise_iterations"
_END_OF_BODY = re.compile(r"(\{%[-+]?\s*)(?=(?:endfor|endmacro|continue)\s*[-+]?%\})")


def with_loop_limit(source: str) -> str:
    """A template that writes the same, but raises after running too long. It needs `begin_rendering`."""
    # Each new tag begins where an old one did, so whitespace is stripped as before.
    return _END_OF_BODY.sub(rf"\1if {_VARIABLE} | first %}}{{% endif %}}{{% ", source)


class _Rendering(threading.local):
    """The iterations left to this thread's rendering."""

    iterations: Iterator[None]

    def __iter__(self) -> Iterator[None]:
        return self.iterations


_RENDERING = _Rendering()


def begin_rendering(limited_source: str) -> None:
    """transformers turns a template's variables into plain data, so the iterator has to be a global."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    _compile_jinja_template(limited_source).globals[_VARIABLE] = _RENDERING  # it keeps what it has compiled
    _RENDERING.iterations = _iterations(time.thread_time() + RENDER_LIMIT_S)


def _iterations(deadline: float) -> Iterator[None]:
    limit = f"{MAX_ITERATIONS:,} iterations of its loops"
    for _ in range(MAX_ITERATIONS // _ITERATIONS_PER_CHECK):
        yield from repeat(None, _ITERATIONS_PER_CHECK)
        checkpoint()
        if time.thread_time() > deadline:
            limit = f"{RENDER_LIMIT_S} s to render"
            break
    raise ValueError(f"they take over {limit}. Send fewer messages or calls.")
