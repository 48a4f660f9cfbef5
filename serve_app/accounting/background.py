"""Tasks that outlive the request that starts them."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

_tasks: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


def in_background(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Start a task in an empty context, since Ray cancels the calls made in a disconnected request's."""
    task = asyncio.get_running_loop().create_task(work, context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def run_to_end(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Like `in_background`, for a request's work: if the client has gone, its exception is not logged."""
    task = in_background(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task
