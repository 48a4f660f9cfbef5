"""Where a chat's messages lie in its prompt, and which of them the model no longer sees.

A template tells nothing of that, so a message is found by its text.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby

from serve_app.generation.chat.messages import Message, leading_system
from serve_app.generation.chat.pictures import longest_text

Runs = list[tuple[int, int]]  # the first and the last index of each

_SOUGHT_CHARACTERS = 24
_MOST_MISSES = 16  # in a row, of messages that the template has rewritten


def left_out(messages: list[Message], kept: list[Message]) -> Runs:
    """`kept` holds the very objects of `messages`."""
    ids = set(map(id, kept))
    gone = [index for index, message in enumerate(messages) if id(message) not in ids]
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(gone), lambda pair: pair[1] - pair[0])
    ]
    return [(run[0], run[-1]) for run in runs]


def shifted_out(messages: list[Message], before: str, after: str) -> Runs:
    """The messages of which nothing is in the texts before and after the dropped tokens."""
    system = leading_system(messages)
    first = system + _count_found((_text(each) for each in messages[system:-1]), before)
    earlier = (_text(each)[::-1] for each in reversed(messages[first:]))
    last = len(messages) - 1 - max(_count_found(earlier, after[::-1]), 1)
    return [(first, last)] if first <= last else []


def _count_found(texts: Iterable[str], prompt: str) -> int:
    """How many of `texts` it takes to reach the last one that begins within `prompt`."""
    found = position = 0
    for count, text in enumerate(texts, 1):
        if position >= len(prompt) or count - found > _MOST_MISSES:
            break
        if text and (at := prompt.find(text[:_SOUGHT_CHARACTERS], position)) >= 0:
            found, position = count, at + len(text)
    return found


def _text(message: Message) -> str:
    """What a template writes as it is. It may leave out a thought, which ends with a tag."""
    text: str = longest_text(message["content"]).rpartition("</think>")[2].strip()
    return text or "".join(call["function"]["name"] for call in message.get("tool_calls", ())[:1])


def likely_rewrite(messages: list[Message], rendered: str) -> int | None:
    """The offset from which a later prompt may differ, other than at this one's end.

    People edit their last message, and many templates keep only the thoughts that follow it.
    """
    last = next((message for message in reversed(messages) if message["role"] == "user"), None)
    text = longest_text(last["content"]).strip() if last else ""
    if not text or (start := rendered.rfind(text)) < 0:
        return None
    return start if last is messages[-1] else start + len(text)


def as_sent(runs: Iterable[tuple[int, int]], origins: Sequence[int] | None) -> Runs:
    """See `Chat.origins`."""
    sent = ((origins[first], origins[last + 1] - 1) if origins else (first, last) for first, last in runs)
    return [(first, last) for first, last in sent if first <= last]
