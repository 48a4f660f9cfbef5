"""Reading hand-written YAML into a pydantic model, with errors that name the file, the line and the key."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)
Location = tuple[str | int, ...]  # keys and list indices, from the top of a document

VERSION = 1
_MAX_VALUES = 1_000_000  # aliases can make a small file expand without bound
_MAX_PROBLEMS = 10
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class FileError(ValueError):
    """A file cannot be used. Each line of the message is `FILE:LINE: KEY: problem`, and quotes no value."""


@dataclass(frozen=True, slots=True)
class Document:
    """A file's top-level mapping, and the line of everything in it."""

    name: str
    data: dict[str, Any]
    lines: dict[Location, int]

    def describe(self, location: Sequence[str | int], problem: str) -> str:
        """The message for a problem at `location`. If the file lacks that key, it has the parent's line."""
        found: Location = ()
        for part in location:
            if (*found, part) in self.lines:
                found = (*found, part)
        missing = location[-1:] if problem == "is required" else ()
        return _message(self.name, self.lines[found], (*found, *missing), problem)

    def validate(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            found = [self.describe(location, problem) for location, problem in _problems(error, model)]
            # Not chained: pydantic's own message quotes the values, which may be secret.
            raise FileError("\n".join(list(dict.fromkeys(found))[:_MAX_PROBLEMS])) from None


def read_document(path: str | Path) -> Document:
    return parse_document(read_bytes(path), str(path))


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None


def parse_document(content: bytes, name: str) -> Document:
    """Parse a file's bytes. A top-level `version` is checked here, and left out of the data."""
    builder = _Builder(name)
    try:
        text = content.decode(json.detect_encoding(content))
        root = yaml.compose(text, _Loader)
        data = None if root is None else builder.build(root, ())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(_message(name, line, (), "cannot be read as text; save the file as UTF-8")) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = _hint(text, line)
        raise FileError(_message(name, line, (), f"not valid YAML: {error.problem}{hint}")) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(0, text.find(chr(error.character)))) + 1
        raise FileError(_message(name, line, (), f"holds the character U+{error.character:04X}")) from None
    except RecursionError:
        raise FileError(_message(name, 1, (), "is nested too deeply, or contains itself")) from None
    if not isinstance(data, dict):
        raise FileError(_message(name, 1, (), "is empty" if data is None else "expected `key: value` lines"))
    document = Document(name, data, builder.lines)
    version = data.pop("version", VERSION)
    if str(version) != str(VERSION):
        problem = f"this release reads version {VERSION}, not version {str(version)[:20]}"
        raise FileError(document.describe(("version",), problem))
    return document


def _problems(error: ValidationError, model: type[BaseModel]) -> Iterator[tuple[Location, str]]:
    """Pydantic's errors, reworded for someone who is editing a file."""
    for item in error.errors():
        location = item["loc"]
        match item["type"]:
            case "missing":
                yield location, "is required"
            case "extra_forbidden":
                yield location, _unknown_key(location, model)
            case "model_type" | "dict_type":
                yield location, "expected `key: value` lines"
            case "tuple_type" | "list_type":
                yield location, "expected a list"
            case _:
                yield location, item["msg"].removeprefix("Value error, ").replace("Input should", "should")


def _unknown_key(location: Location, model: type[BaseModel]) -> str:
    """Suggest a key that is valid at this place, or else the place at which this key is valid."""
    word, path = str(location[-1]).lower(), location[:-1]
    sections = dict(_sections(model, ()))
    here = max((place for place in sections if _matches(place, path)), key=len)
    elsewhere = [place for place, names in sections.items() if word in names]
    if elsewhere and here not in elsewhere:
        place = ".".join(elsewhere[0]).replace(".*", ".NAME").replace(".[]", "[]")
        return f"unknown key here; it belongs {f'under {place}' if place else 'at the top level'}"
    close = difflib.get_close_matches(word, sections[here], n=1)
    return f"unknown key; did you mean {close[0]}?" if close else "unknown key"


def _sections(annotation: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], set[str]]]:
    """Each mapping with fixed keys: its place, with `*` for any name and `[]` for any index, and its keys."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield place, set(annotation.model_fields)
        for name, field in annotation.model_fields.items():
            yield from _sections(field.annotation, (*place, name))
    else:
        step = {dict: ("*",), list: ("[]",), tuple: ("[]",)}.get(get_origin(annotation), ())
        for argument in get_args(annotation):
            yield from _sections(argument, place + step)


def _matches(place: tuple[str, ...], path: Location) -> bool:
    """Whether `path` lies at `place` or within it."""
    return len(place) <= len(path) and all(
        step in ("*", "[]", part) for step, part in zip(place, path, strict=False)
    )


def _message(name: str, line: int, location: Location, problem: str) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")
    key = key if key.isprintable() else ascii(key)
    return f"{name}:{line}: {key}: {problem}" if key else f"{name}:{line}: {problem}"


def _hint(text: str, line: int) -> str:
    """Advice for a syntax error that pasted text has caused: a tab, a no-break space or a Markdown fence."""
    lines = text.split("\n")[:line]
    if "\t" in lines[-1]:
        return "; indent with spaces, not tabs"
    for number, content in enumerate(lines, start=1):
        if "\N{NO-BREAK SPACE}" in content.partition("#")[0]:
            return f"; line {number} has a no-break space (U+00A0) in place of a space"
        if content.startswith("```"):
            return f"; remove the Markdown fence on line {number}"
    return ""


def _scalar(text: str) -> Any:
    """Read an unquoted value as null, true, false or a decimal number, or else leave it as text.

    PyYAML's own rules would read `1:4` as 64, `010` as 8, `0x1F` as 31 and `no` as false.
    """
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]{0,30})", text):
        return int(text)
    if re.fullmatch(
        r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?|[0-9]+[eE][-+]?[0-9]{1,2})", text
    ):
        return float(text)
    return text


class _Builder:
    """Turns YAML's nodes into plain values, noting their lines. Keys are always text."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: dict[Location, int] = {(): 1}
        self._values = 0

    def build(self, node: yaml.Node, location: Location) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise self._error(node, (), f"expands to more than {_MAX_VALUES:,} values")
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*location, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return node.value if node.style else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: list[yaml.Node] = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, location, "a key must be plain text")
            here = (*location, key.value)
            if key.value == "<<" and not key.style:
                merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif key.value in own:
                raise self._error(key, here, f"is given twice, first on line {self.lines[here]}")
            else:
                self.lines.setdefault(here, key.start_mark.line + 1)
                own[key.value] = self.build(value, here)
        for source in merged:
            if not isinstance(source, yaml.MappingNode):
                raise self._error(source, location, "`<<` takes a mapping")
            own = self.build(source, location) | own
        return own

    def _error(self, node: yaml.Node, location: Location, problem: str) -> FileError:
        return FileError(_message(self.name, node.start_mark.line + 1, location, problem))
