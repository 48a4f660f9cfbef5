"""Derive a model's format of thoughts and calls from what its chat template writes for known ones."""

import json
import re
from dataclasses import replace
from typing import Any

from serve_app.generation.chat.formats import (
    CALL_ID,
    TAG,
    THINK,
    ArgumentTags,
    CallFormat,
    ThoughtFormat,
    atoms,
)
from serve_app.generation.chat.messages import Message
from serve_app.generation.chat.probes import (
    ANSWER,
    ARGUMENTS,
    KEYS,
    NAMES,
    QUESTION,
    THOUGHT,
    USER,
    VALUES,
    Prober,
    common_start,
    said,
)
from serve_app.generation.chat.reply import ReplyParser, ReplyShape
from serve_app.generation.chat.schemas import ArgumentTypes

_KNOWN_THOUGHTS = (ThoughtFormat("[THINK]", "[/THINK]"), THINK)
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call, although its template does not
_HARD_ARGUMENTS = {KEYS[0]: 'a "b"\n c', KEYS[1]: [1, {"d": "e"}], "zkeyc": 2.5}
_NUMBER = 31415
_HARD_TYPES = ArgumentTypes({KEYS[0]: {"string"}})


def derive_thought(prober: Prober, thinking_turns: list[Message], source: str) -> ThoughtFormat | None:
    """`thinking_turns` are the ways to hand the template a thought: first before an answer, then a call."""
    for turn in thinking_turns:
        before, found, after = prober.reply(turn).partition(THOUGHT)
        if not found:
            continue
        if not before.strip():  # the prompt has opened the thought
            lead = prober.render(USER, turn).rpartition(QUESTION)[2].partition(THOUGHT)[0]
            line = lead.rstrip().rpartition("\n")[2]
            before = line[max((tag.start() for tag in re.finditer(TAG, line)), default=0) :]
        tag = re.match(TAG, after.lstrip())
        closer = tag[0] if tag else after.partition(ANSWER)[0].strip() if ANSWER in after else ""
        if before.strip() and closer:
            return ThoughtFormat(before.strip(), closer)
    return next(
        (known for known in _KNOWN_THOUGHTS if known.closer in source or known.opener in source), None
    )


def written_calls(prober: Prober, thought: ThoughtFormat | None, turn: Message) -> str:
    """A turn's calls as the model would write them, without an empty thought or the end of the turn."""
    text = prober.reply(turn)
    if thought:
        text = text.rpartition(thought.closer)[2]
    turn_end = prober.reply(said("assistant", ANSWER)).partition(ANSWER)[2].strip()
    tag = re.match(TAG, turn_end)
    for end in (*prober.ends, *([tag[0]] if tag else ())):
        text = text.partition(end)[0]
    return text.strip().removesuffix(turn_end).rstrip()


def derive_calls(prober: Prober, thought: ThoughtFormat | None, source: str) -> CallFormat | None:
    """None if the template writes no calls, or if they do not parse back to what it was given."""

    def written(*arguments: dict[str, Any]) -> str:
        return written_calls(prober, thought, prober.calling(*arguments))

    def numbered(*arguments: dict[str, Any]) -> str:
        return re.sub(r"(?<![\w.])\d(?![\w.])", CALL_ID, written(*arguments))

    opening, found, rest = numbered(ARGUMENTS).partition(NAMES[0])
    if not found or not (layout := _layout(rest, numbered({}).partition(NAMES[0])[2])):
        return None
    form, tail = layout
    form = replace(form, opener=_opener(opening), opening=opening, after_arguments=tail)
    if form.tags and form.tags.raw_strings:
        before_number = written({KEYS[0]: _NUMBER}).partition(KEYS[0])[2].partition(str(_NUMBER))[0]
        if before_number != form.tags.before_value:
            form = replace(form, tags=replace(form.tags, before_other_value=before_number))
    if NAMES[0] in rest:
        return None  # a call repeats its name, which a format cannot express
    if not form.opener:
        if not (opening.endswith('"') and opening[0] in "[{"):
            return None  # nothing would tell a call from text
        tag = _PYTHON_TAG if _PYTHON_TAG in source else ""
        form = replace(form, opener=tag, opening=tag + opening, bare=True)

    first, found, _ = numbered(ARGUMENTS, ARGUMENTS).partition(NAMES[1])
    shared = opening + NAMES[0] + rest.removesuffix(tail)
    if found and first.startswith(shared):
        between = first.removeprefix(shared)
        end = common_start(between, tail)
        if between.endswith(opening):  # each call opens anew
            end = common_start(between.removesuffix(opening), tail)
        form = replace(form, after_arguments=end, separator=between[len(end) :], closing=tail[len(end) :])
        if not _parses_back(form, written({}, _HARD_ARGUMENTS), [{}, _HARD_ARGUMENTS]):
            form = replace(form, after_arguments=tail, separator=None, closing="")
    return form if _parses_back(form, written(_HARD_ARGUMENTS), [_HARD_ARGUMENTS]) else None


def _opener(opening: str) -> str:
    """The tag that calls begin with, or else their first line up to any JSON."""
    match = re.match(rf"{TAG}|[^\n{{\[]*", opening)
    return match[0].rstrip() if match else ""


def _layout(text: str, without_arguments: str) -> tuple[CallFormat, str] | None:
    """How the arguments stand in what follows a call's name, and the text after them."""
    (key, other_key), (value, other_value) = KEYS, VALUES
    match = re.fullmatch(f"(.*?){key}(.*?){value}(.*?){other_key}.*?{other_value}(.*)", text, re.DOTALL)
    if not match:
        return None
    first, before_value, between, last = match.groups()

    start = re.fullmatch(r'(.*)\{\s*("?)', first, re.DOTALL)
    quote = before_value.partition(":")[2].strip()
    if start and quote and (end := re.match(rf"{re.escape(quote)}\s*\}}", last)):
        form = CallFormat(opener="", opening="", after_name=start[1], quote="" if start[2] else quote)
        return form, last[end.end() :]

    after_name = common_start(first, without_arguments)
    before_key, tail = first[len(after_name) :], without_arguments[len(after_name) :]
    if not (last.endswith(tail) and tail.strip()):
        return None
    after_value = last.removesuffix(tail)
    if not between.startswith(after_value):  # whitespace that stands only after the last argument
        after_value = common_start(after_value, between)
    separator = between.removeprefix(after_value).removesuffix(before_key)
    tags = ArgumentTags(before_key, before_value, after_value, separator)
    if before_value.endswith('"') and atoms(after_value)[:1] == ['"']:
        tags = replace(tags, before_value=before_value[:-1], after_value=after_value[1:], raw_strings=False)
    if not tags.before_value or (tags.raw_strings and not after_value.strip()):
        return None
    return CallFormat(opener="", opening="", after_name=after_name, tags=tags), tail


def _parses_back(form: CallFormat, text: str, arguments: list[Any]) -> bool:
    parser = ReplyParser(ReplyShape(calls=form, types=dict.fromkeys(NAMES, _HARD_TYPES)))
    calls: list[list[str]] = []
    for kind, piece in parser.feed(text, ended=True):
        if kind == "call":
            calls.append([piece, ""])
        elif kind == "arguments":
            calls[-1][1] += piece
    try:
        parsed = [(name, json.loads(given)) for name, given in calls]
    except ValueError:
        return False
    return parsed == list(zip(NAMES, arguments, strict=False))
