"""Shorten a chat that is over the window, for `truncation: "auto"`.

Cuts lie on a grid that is measured from the prompt's beginning. So a growing conversation keeps the
same cut, and its cached prefix, until it has grown by about half a window.
"""

import time
from collections.abc import Callable, Iterator
from itertools import accumulate

from model_runtime.errors import InvalidRequest
from serve_app.generation.chat.messages import Message, leading_system
from serve_app.generation.prompts import truncation_target

TRUNCATION_LIMIT_S = 5.0  # of processor time, after which no further cut is tried
_FRAME_TOKENS = 4  # about what a template puts around a message


def truncate_chat(
    messages: list[Message],
    n_ctx: int,
    count: Callable[[Message], int],
    measure: Callable[[list[Message]], int | None],
) -> list[Message]:
    """Drop the oldest turns. The result is still too long if what must stay is.

    `count` estimates one message's tokens; `measure` gives a whole prompt's, or None if far too many.
    """
    deadline = time.thread_time() + TRUNCATION_LIMIT_S
    sizes = [count(message) + _FRAME_TOKENS for message in messages]
    units = list(_droppable(messages))
    dropped_sizes = list(accumulate(sum(sizes[unit.start : unit.stop]) for unit in units))

    def without(num_units: int) -> list[Message]:
        gone = {index for unit in units[:num_units] for index in unit}
        return [message for index, message in enumerate(messages) if index not in gone]

    # Tools and the system prompt take their share of the window whatever is dropped.
    fixed = measure([*messages[: leading_system(messages)], {"role": "user", "content": ""}]) or n_ctx
    step = max(n_ctx // 16, (truncation_target(n_ctx) - fixed) // 2, 1)
    total, grid_line = sum(sizes), 0
    for num_units, dropped in enumerate(dropped_sizes, 1):
        if dropped // step == grid_line:
            continue
        grid_line = dropped // step
        if total - dropped > 2 * n_ctx:  # hopeless by the estimate alone, which keeps the cost linear
            continue
        if time.thread_time() > deadline:
            message = (
                f"Shortening this conversation takes over {TRUNCATION_LIMIT_S:g} s. Send fewer messages."
            )
            raise InvalidRequest(message, "messages")
        kept = without(num_units)
        if (measure(kept) or n_ctx + 1) <= truncation_target(n_ctx):
            return kept
    return without(len(units))


def _droppable(messages: list[Message]) -> Iterator[range]:
    """Oldest first: the turns before the last user message, then the rounds of tool use but the last."""
    first = leading_system(messages)
    turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if turns:
        starts = sorted({first, *turns})
        yield from map(range, starts, starts[1:])
        first = turns[-1]
    rounds = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
    yield from map(range, rounds, rounds[1:])
