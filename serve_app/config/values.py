"""Turn one option's value, given as text or as YAML's data, into a checked value of its declared type."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from model_runtime.errors import InvalidRequest
from serve_app.config.database_url import with_absolute_path
from serve_app.config.fields import parse_settings
from serve_app.config.options import Option
from serve_app.config.server import VALIDATION, AdapterConfig
from serve_app.config.validation import show


def parse_value(option: Option, raw: object, folder: Path) -> Any:
    """Raises ValueError. Paths are made absolute, from `folder`, since replicas run in other folders."""
    if option.scope == "ignored":
        return raw
    if isinstance(raw, bool) and option.shape != "switch":
        raise ValueError("it takes a value, not true or false")
    if option.auto and raw in (0, -1, "0", "-1", "auto"):
        return None
    if option.shape == "list":
        raw = _as_list(raw, commas=option.scope != "setting" or option.kind == tuple[int, ...])
    elif option.shape == "mapping":
        raw = _as_mapping(raw)
    try:
        if option.scope == "setting":
            return _parse_setting(option, raw)
        # Pydantic refuses a config for a bare model such as `Replicas`, but takes one for a union.
        kind: Any = Annotated[option.kind | None, Field(**option.limits)]
        return _with_absolute_paths(option, TypeAdapter(kind, config=VALIDATION).validate_python(raw), folder)
    except ValidationError as error:
        raise ValueError(describe(error, quote_input=not option.secret)) from None


def describe(error: ValidationError, *, quote_input: bool) -> str:
    """Pydantic's first error, worded to follow the option's name in a one-line message."""
    first = error.errors()[0]
    where = ".".join(part for part in first["loc"] if isinstance(part, str))
    message = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = message.split(", unable to")[0]
    if first["type"] == "extra_forbidden":
        message = "no such key"
    elif quote_input and not isinstance(first["input"], dict):
        message += f", not {show(first['input'])}"
    return f"{where}: {message}" if where else message


def _parse_setting(option: Option, raw: object) -> Any:
    """A default for requests is checked just as a request's own field is."""
    if option.name == "logit_bias" and isinstance(raw, list):
        raw = [_bias_pair(item) for item in raw]
    elif (isinstance(raw, str) and option.kind in (bool, int, float)) or option.kind == tuple[int, ...]:
        raw = TypeAdapter(option.kind).validate_python(raw)
    try:
        return parse_settings({option.name: raw})[option.name]
    except InvalidRequest as error:
        raise ValueError(re.sub(rf"^`{option.name}`", "it", error.message).rstrip(".")) from None


def _as_list(raw: object, *, commas: bool) -> object:
    """A list may be written as one item, as JSON, or with commas where no item can hold one."""
    if isinstance(raw, dict):
        return raw
    if isinstance(decoded := _json_or_none(raw), list):
        return decoded
    items: list[object] = []
    for item in raw if isinstance(raw, list) else [raw]:
        items += [part.strip() for part in item.split(",")] if commas and isinstance(item, str) else [item]
    return items


def _as_mapping(raw: object) -> object:
    """A mapping may be written as JSON, or as NAME=VALUE items. A bare path is named by its last part."""
    if isinstance(decoded := _json_or_none(raw), dict):
        return decoded
    items = _as_list(raw, commas=True)
    if not isinstance(items, list):
        return items
    if not all(isinstance(item, str) for item in items):
        raise ValueError("it should be a mapping from names")
    return dict(item.split("=", 1) if "=" in item else (Path(item).name, item) for item in items)


def _json_or_none(raw: object) -> object:
    try:
        return json.loads(raw) if isinstance(raw, str) else None
    except ValueError:
        return None


def _bias_pair(item: object) -> object:
    """llama-server writes a bias as TOKEN+BIAS or TOKEN-BIAS, and a ban as TOKEN-inf."""
    if isinstance(item, str) and (match := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", item)):
        return [int(match[1]), False if match[2] == "-inf" else float(match[2])]
    return item


def _with_absolute_paths(option: Option, value: Any, folder: Path) -> Any:
    if option.is_path:
        return folder / value.expanduser()
    if option.name in ("model", "draft_model"):
        return _absolute_source(value, folder)
    if option.name == "database":
        return with_absolute_path(value, folder)
    if option.name == "adapters":
        return {
            name: AdapterConfig(source=_absolute_source(adapter.source, folder), tenants=adapter.tenants)
            for name, adapter in value.items()
        }
    return value


def _absolute_source(source: str, folder: Path) -> str:
    """A source is a path if it exists or starts with `.` or `~`. Otherwise it is a Hub id."""
    path = folder / os.path.expanduser(source)
    return os.path.abspath(path) if source.startswith((".", "~")) or os.path.exists(path) else source
