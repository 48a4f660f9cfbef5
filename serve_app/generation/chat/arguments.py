"""Read a call's arguments in the model's own notation, and emit them as JSON while they arrive."""

import json
import re
from collections.abc import Set
from typing import NoReturn

from serve_app.generation.chat.formats import ArgumentTags, CallFormat, atoms, escaped, lenient_regex
from serve_app.generation.chat.reader import Reader, Reading
from serve_app.generation.chat.schemas import ArgumentTypes, type_of

# Templates that print a value without `tojson` spell these as Python does, and so do their models.
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}

_JSON_SIGN = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_SCALAR = r"[\w.+-]+(?=[^\w.+-])"


def read_arguments(reader: Reader, form: CallFormat, types: ArgumentTypes) -> Reading[None]:
    if form.tags:
        return _tagged(reader, form.tags, lenient_regex(form.parts(form.after_arguments)), types)
    return _quoted(reader, form.quote) if form.quote else _json_value(reader)


def _json_value(reader: Reader) -> Reading[None]:
    yield from reader.skip_space()
    if reader.pending[0] not in '{["':
        yield from _scalar(reader)
        return
    depth, in_string = 0, False
    while True:
        end = len(reader.pending)
        for match in _JSON_SIGN.finditer(reader.pending):
            sign = match[0]
            if sign == "\\" and not reader.ended:
                end = match.start()  # what it escapes has yet to come
            elif sign == '"':
                in_string = not in_string
            elif sign in "{}[]" and not in_string:
                depth += 1 if sign in "{[" else -1
            if not (depth or in_string):
                reader.emit("arguments", reader.take(match.end()))
                return
        reader.emit("arguments", reader.take(end))
        yield


def _scalar(reader: Reader) -> Reading[None]:
    word = (yield from reader.match(_SCALAR))[0]
    reader.emit("arguments", PYTHON_SPELLINGS.get(word, word))


def _raw_string(reader: Reader, closer: str) -> Reading[None]:
    reader.emit("arguments", '"')
    yield from reader.copy_until(closer, lambda text: reader.emit("arguments", _dumps(text)[1:-1]))
    reader.emit("arguments", '"')


def _quoted(reader: Reader, quote: str) -> Reading[None]:
    """An object that is like JSON, but has bare keys, and raw strings between two `quote`."""
    brackets: list[str] = []
    expects_key = False
    while True:
        yield from reader.skip_space()
        if (yield from reader.starts_with(quote)):
            reader.take(len(quote))
            yield from _raw_string(reader, quote)
        elif reader.pending[0] in "{}[],":
            sign = reader.take(1)
            reader.emit("arguments", ", " if sign == "," else sign)
            if sign in "{[":
                brackets.append(sign)
            elif sign != ",":
                del brackets[-1:]
            expects_key = sign in "{," and brackets[-1:] == ["{"]
        elif expects_key:
            key = (yield from reader.match(r"([^:]*):"))[1]
            reader.emit("arguments", f"{_dumps(key)}: ")
            expects_key = False
        else:
            yield from _scalar(reader)
        if not brackets:
            return


def _tagged(reader: Reader, tags: ArgumentTags, end: str, types: ArgumentTypes) -> Reading[None]:
    """`end` is a regular expression for what follows the last argument."""
    separator, before_key = (lenient_regex(atoms(text)) for text in (tags.separator, tags.before_key))
    before_value = "|".join(map(escaped, filter(None, [tags.before_value, tags.before_other_value])))
    key_or_end = rf"(?=\s*{end})|\s*(?:{separator})?\s*{before_key}(?P<key>.+?)(?P<sign>{before_value})"
    closer = tags.after_value.rstrip()
    reader.emit("arguments", "{")
    comma = ""
    while key := (head := (yield from reader.match(key_or_end)))["key"]:
        allowed = types.by_key.get(key, types.others)
        if tags.before_other_value:
            allowed = {"string"} if head["sign"] == tags.before_value else set()
        reader.emit("arguments", f"{comma}{_dumps(key)}: ")
        comma = ", "
        if not tags.raw_strings:
            yield from _json_value(reader)
            yield from reader.match(lenient_regex(atoms(closer)))
        elif allowed == {"string"}:
            yield from _raw_string(reader, closer)
        else:
            texts: list[str] = []
            yield from reader.copy_until(closer, texts.append)
            reader.emit("arguments", _typed("".join(texts), allowed))
    reader.emit("arguments", "}")


def _typed(text: str, types: Set[str]) -> str:
    """A raw value as JSON: a string, unless it spells a value of another type that the schema allows."""
    spelled = PYTHON_SPELLINGS.get(text.strip(), text.strip())
    try:
        kind = type_of(json.loads(spelled, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return _dumps(text)
    return spelled if kind != "string" and (kind in types or "string" not in types) else _dumps(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
