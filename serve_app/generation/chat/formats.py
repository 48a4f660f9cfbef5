"""How a model writes its thoughts and tool calls, as data that the reply's grammar and parser both read."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from serve_app.config.constraints import escaped as escaped

CALL_ID = "0CallId00"  # in a format's text, this stands for any id or number of a call
JSON_SPACE = r"(?: |\n[ \t]{0,32})"  # bounded, or a model might write whitespace until its cap
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # what looks like a control token

_ATOM = re.compile(rf"{TAG}|{CALL_ID}|\w+|.", re.DOTALL)
_TYPE_MEMBER = '"type": "function", '
# Models often leave out the ids that their templates write.
_OPTIONAL = re.compile(rf'({_TYPE_MEMBER}|, "\w+": "{CALL_ID}"|"\w+": "{CALL_ID}", |\[CALL_ID\]{CALL_ID})')


@dataclass(frozen=True, slots=True)
class Varying:
    """Text that matches a regular expression."""

    regex: str


@dataclass(frozen=True, slots=True)
class Omissible:
    parts: Sequence["Part"]


Part = str | Varying | Omissible
_GAP = Omissible([Varying(JSON_SPACE)])


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    opener: str
    closer: str
    answer_opener: str = ""  # what must come between the prompt and an answer without a thought
    turn_opener: str = ""  # what must follow `closer`, where each part of a reply is a turn of its own


@dataclass(frozen=True, slots=True)
class ArgumentTags:
    """Arguments written one by one: `before_key` KEY `before_value` VALUE `after_value`."""

    before_key: str
    before_value: str
    after_value: str
    separator: str = ""
    raw_strings: bool = True  # a string has no quotes, so only the tool's schema tells "1" from 1
    before_other_value: str = ""  # if set, `before_value` is only for strings, and this for the other types


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """Calls are `opening` CALL (`separator` CALL)* `closing`.

    Each CALL is NAME `after_name` ARGUMENTS `after_arguments`. The arguments are a JSON object, unless
    `tags` or `quote` is set.
    """

    opener: str  # where text ends and calls begin: the start of `opening`
    opening: str
    after_name: str
    after_arguments: str = ""
    separator: str | None = None  # None if a turn has room for one call only
    closing: str = ""
    tags: ArgumentTags | None = None
    quote: str = ""  # what stands around a string, in an object whose keys have no quotes
    bare: bool = False  # at the start of an answer, a call needs no `opener`
    channels: bool = False  # Harmony, whose headers take the place of the texts above

    @property
    def name(self) -> str:
        """A short description for people."""
        if self.channels:
            return "Harmony channels"
        if self.bare:
            return "bare JSON"
        arguments = "tagged" if self.tags else f"{self.quote}-quoted" if self.quote else "JSON"
        return f"{self.opener} with {arguments} arguments"

    @property
    def has_json_arguments(self) -> bool:
        return not (self.tags or self.quote)

    @property
    def after_opener(self) -> str:
        return self.opening.removeprefix(self.opener)

    @property
    def texts(self) -> list[str]:
        """All of its fixed text, in which to look for control tokens."""
        if self.channels:
            return [START, CHANNEL, CONSTRAIN, MESSAGE, END]
        tags = self.tags or ArgumentTags("", "", "")
        around_calls = [self.opening, self.after_name, self.after_arguments, self.separator, self.closing]
        in_calls = [self.quote, tags.before_key, tags.before_value, tags.after_value, tags.separator]
        in_calls.append(tags.before_other_value)
        return [text for text in around_calls + in_calls if text]

    def parts(self, text: str) -> list[Part]:
        """One of the texts around a call, with the freedom that a model has in writing it."""
        in_json = self.opening.endswith('"') and "{" in self.opening
        if in_json and _TYPE_MEMBER not in text:
            text = text.replace('{"name": ', f'{{{_TYPE_MEMBER}"name": ')
        parts: list[Part] = []
        for index, piece in enumerate(_OPTIONAL.split(text)):
            inner = list(_parts(piece, in_json))
            parts += [Omissible(inner)] if index % 2 else inner
        return parts

    def write(self, functions: Sequence[dict[str, Any]]) -> str:
        """Calls as the model writes them. Only for a format with JSON arguments."""
        calls = (
            f"{function['name']}{self.after_name}{json.dumps(function['arguments'], ensure_ascii=False)}"
            f"{self.after_arguments}"
            for function in functions
        )
        return f"{self.opening}{(self.separator or '').join(calls)}{self.closing}"


def atoms(text: str) -> list[str]:
    """Tags, words and single other characters."""
    return _ATOM.findall(text)


def _parts(text: str, in_json: bool) -> Iterator[Part]:
    for atom in atoms(re.sub(r"\s+", " ", text) if in_json else text):
        if atom == CALL_ID:
            yield Varying(r"[A-Za-z0-9_-]{1,64}")
        elif in_json and atom == " ":
            yield _GAP
        elif in_json and atom in "{}[]":
            yield from (atom, _GAP) if atom == "{" else (_GAP, atom)
        else:
            yield atom


def lenient_regex(parts: Sequence[Part]) -> str:
    """Matches `parts` with any whitespace where they have some, up to their last visible character."""
    pieces: list[str] = []
    for part in parts:
        if part is _GAP or (isinstance(part, str) and part.isspace()):
            pieces += [] if pieces[-1:] == [r"\s*"] else [r"\s*"]
        elif isinstance(part, Omissible):
            pieces.append(rf"(?:{lenient_regex(part.parts)}\s*)?")
        else:
            pieces.append(part.regex if isinstance(part, Varying) else escaped(part))
    return "".join(pieces).removesuffix(r"\s*")


THINK = ThoughtFormat("<think>", "</think>")

# What a model is told to write if its template knows no calls.
GENERIC = CallFormat(
    opener="<tool_call>",
    opening='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator='\n<tool_call>\n{"name": "',
)

# Granite 3's template asks for this in words, but cannot write it.
GRANITE = CallFormat(
    opener="<|tool_call|>",
    opening='<|tool_call|>[{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=', {"name": "',
    closing="]",
)

# Harmony, the format of gpt-oss: a reply is a series of messages, each with a header that names its channel.
START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
RECIPIENT = " to=functions."
NEXT_MESSAGE = f"{START}assistant"
HARMONY = CallFormat(opener=RECIPIENT, opening=RECIPIENT, after_name="", channels=True)
HARMONY_THOUGHT = ThoughtFormat(f"{CHANNEL}analysis{MESSAGE}", END, f"{CHANNEL}final{MESSAGE}", NEXT_MESSAGE)
