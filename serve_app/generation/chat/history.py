"""Reshape a conversation so that a chat template neither refuses it nor loses a part of it.

Each step applies only to a template that needs it. The messages' control tokens are escaped already.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from itertools import groupby

from serve_app.generation.chat.capabilities import Capabilities, ToolSupport
from serve_app.generation.chat.formats import CHANNEL, END, MESSAGE, NEXT_MESSAGE
from serve_app.generation.chat.messages import (
    SYSTEM_ROLES,
    Message,
    leading_system,
    with_thought_block,
    with_thought_fields,
)

# Random marks that no sender can guess. They pass through the template, and `History.finish` removes them.
_FILLER = f"filler{secrets.token_hex(16)}"
_CALL_MARK = f"call{secrets.token_hex(16)}"


class History:
    """`messages` go to the template, and what it makes of them goes to `finish`."""

    def __init__(self, messages: list[Message], capabilities: Capabilities, support: ToolSupport) -> None:
        self._capabilities, self._support = capabilities, support
        self._texts_before_calls: dict[str, str] = {}
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = self._fit_tool_use(messages)
        messages = self._fit_system(messages)
        if not capabilities.takes_repeated_roles:
            messages = _merge_repeated_roles(messages)
        if support.writes_calls and not support.writes_text_before_calls:
            messages = list(map(self._set_text_aside, messages))
        with_thought = with_thought_block if capabilities.thought_in_block else with_thought_fields
        self.messages = [with_thought(m) if "reasoning_content" in m else m for m in messages]

    def finish(self, rendered: str) -> str:
        before, after = self._capabilities.answer_frame
        rendered = rendered.replace(f"{before}{_FILLER}{after}", "").replace(_FILLER, "")
        if not self._texts_before_calls:
            return rendered
        form = self._support.format
        opening = form.after_opener if form.bare else form.opener
        pieces = re.split(rf"{_CALL_MARK}(\d+)_", rendered)
        for index in range(1, len(pieces), 2):
            # A name may be repeated beside its result, but the text belongs before the call itself.
            if text := self._texts_before_calls.pop(pieces[index], ""):
                if form.channels:
                    text = f"{CHANNEL}commentary{MESSAGE}{text}{END}{NEXT_MESSAGE}"
                head, found, tail = pieces[index - 1].rpartition(opening)
                pieces[index - 1] = f"{head}{text}{found}{tail}" if found else f"{tail}{text}"
        return "".join(pieces[::2])

    def _set_text_aside(self, message: Message) -> Message:
        """The template would drop or misplace the text before calls, so `finish` puts it there."""
        if not (message["content"] and "tool_calls" in message):
            return message
        number = str(len(self._texts_before_calls))
        self._texts_before_calls[number] = message["content"] + "\n\n" * self._support.format.bare
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": f"{_CALL_MARK}{number}_{first['function']['name']}"}
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}

    def _fit_tool_use(self, messages: list[Message]) -> list[Message]:
        support = self._support
        if support.writes_calls:
            messages = [part for turn in _rounds(messages) for part in self._fit_round(*turn)]
        else:
            messages = list(map(self._spell_calls, messages))
        if support.needs_short_ids:
            messages = with_short_ids(messages)
        if not support.writes_results:
            return _results_as_user_turns(messages)
        if support.takes_user_after_result:
            return messages
        filled: list[Message] = []
        for message in messages:
            if message["role"] == "user" and filled and filled[-1]["role"] == "tool":
                filled.append({"role": "assistant", "content": _FILLER})
            filled.append(message)
        return filled

    def _fit_round(self, message: Message, results: list[Message]) -> Iterator[Message]:
        """A message and the results that follow it, which are put in the order of their calls."""
        if "tool_calls" not in message:
            yield from (message, *results)
            return
        calls = list(map(self._fit_call, message["tool_calls"]))
        answers, others = _match_results(calls, results)
        if self._support.format.separator is not None:
            yield from (message | {"tool_calls": calls}, *filter(None, answers), *others)
            return
        for call, answer in zip(calls, answers, strict=True):  # a turn for each call
            yield from filter(None, (message | {"tool_calls": [call]}, answer))
            message = {"role": "assistant", "content": ""}
        yield from others

    def _fit_call(self, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if self._support.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not (isinstance(arguments, dict) or self._support.format.has_json_arguments):
            arguments = {"arguments": arguments}  # a call that was cut short has no keys to write
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _spell_calls(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = self._support.format.write([call["function"] for call in message["tool_calls"]])
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [message["content"], calls]))}

    def _fit_system(self, messages: list[Message]) -> list[Message]:
        """What cannot be a system message becomes the beginning of a user's turn."""
        capabilities, count = self._capabilities, leading_system(messages)
        system, rest = messages[:count], messages[count:]
        if not capabilities.takes_later_system:
            system = [_joined(system)] if system else []
            rest = [m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in rest]
        if not system:
            return rest
        users = [index for index, message in enumerate(rest) if message["role"] == "user"]
        if not capabilities.takes_system:
            place = 0
        elif capabilities.system_needs_last_user and users[-1:] != [len(rest) - 1]:
            place = max(users, default=0)  # where it stood while that turn was the last
        else:
            return system + rest
        end = place + (place in users)
        return [*rest[:place], _joined(system + rest[place:end]) | {"role": "user"}, *rest[end:]]


def _rounds(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    rounds: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and rounds:
            rounds[-1][1].append(message)
        else:
            rounds.append((message, []))
    return rounds


def _match_results(
    calls: list[Message], results: list[Message]
) -> tuple[list[Message | None], list[Message]]:
    """Each call's result, found by id or else by order and given the tool's name; and those left over."""
    places = {call["id"]: index for index, call in reversed(list(enumerate(calls)))}
    by_place: dict[int, Message] = {}
    unmatched = []
    for result in results:
        place = places.pop(result.get("tool_call_id"), None)
        if place is None:
            unmatched.append(result)
        else:
            by_place[place] = result
    rest = iter(unmatched)
    answers = [by_place.get(index) or next(rest, None) for index in range(len(calls))]
    pairs = zip(calls, answers, strict=True)
    return [answer and {"name": call["function"]["name"]} | answer for call, answer in pairs], list(rest)


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse a call's id unless it is nine letters or digits."""

    def shorten(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    shortened = [dict(message) for message in messages]
    for message in shortened:
        if message["role"] == "tool":
            message["tool_call_id"] = shorten(message.get("tool_call_id", ""))
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": shorten(call["id"])} for call in message["tool_calls"]]
    return shortened


def _results_as_user_turns(messages: list[Message]) -> list[Message]:
    """One turn for all the results of a round, since templates may insist that roles alternate."""
    spelled: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            spelled.append({"role": "user", "content": "\n".join(results)})
        else:
            spelled += run
    return spelled


def _merge_repeated_roles(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _joined(messages: list[Message]) -> Message:
    merged = {key: value for message in messages for key, value in message.items()}
    for key in ("content", "reasoning_content"):
        if key in merged:
            merged[key] = "\n\n".join(filter(None, (message.get(key) for message in messages)))
    return merged
