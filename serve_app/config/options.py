"""The table of options, from which flags, config keys and variables are read.

It is derived from `ServerConfig`, `ModelConfig` and `Settings`, so an option is declared only there.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError

from model_runtime.errors import InvalidRequest
from model_runtime.settings import DECLARATIONS, Settings
from serve_app.config.fields import TYPES, parse_settings, show
from serve_app.config.server import Flags, ModelConfig, ServerConfig

Scope = Literal["server", "model", "setting", "ignored"]
Shape = Literal["value", "optional value", "switch", "list", "mapping"]


@dataclass(frozen=True, slots=True)
class Option:
    name: str
    scope: Scope
    shape: Shape
    flags: tuple[str, ...]  # the documented one first
    meaning: str
    kind: Any = None  # the type of its value
    default: Any = None
    aliases: tuple[str, ...] = ()  # further keys

    @property
    def negative_flag(self) -> str | None:
        """What turns a switch off."""
        negatable = self.shape == "switch" and self.scope != "ignored" and not self.name.startswith("no_")
        return "--no-" + self.flags[0][2:] if negatable else None

    @property
    def is_path(self) -> bool:
        return Path in get_args(self.kind)

    def parse(self, raw: object) -> Any:
        """Check a value, given as YAML's data or as text. ValueError says what is wrong with it."""
        if self.scope == "ignored":
            return raw
        if isinstance(raw, bool) and self.shape != "switch":
            raise ValueError("it takes a value, not true or false")
        if self.shape == "list":
            raw = _as_list(raw, commas=self.scope != "setting")
        if self.scope == "setting":
            return self._parse_setting(raw)
        if self.shape == "mapping":
            raw = _as_mapping(raw)
        owner = ServerConfig if self.scope == "server" else ModelConfig
        declared = owner.model_fields[self.name]
        kind: Any = Annotated[(self.kind, None, *declared.metadata)]
        try:
            return TypeAdapter(kind, config=_scalar_config(self.kind)).validate_python(raw)
        except ValidationError as error:
            raise ValueError(describe(error, quote_input=declared.repr)) from None

    def _parse_setting(self, raw: object) -> Any:
        if self.name == "logit_bias" and isinstance(raw, list):
            raw = [_bias_pair(item) for item in raw]
        elif isinstance(raw, str) and self.kind in (bool, int, float):
            try:
                raw = TypeAdapter(self.kind).validate_python(raw)
            except ValidationError as error:
                raise ValueError(describe(error)) from None
        try:
            return parse_settings({self.name: raw})[self.name]
        except InvalidRequest as error:
            raise ValueError(re.sub(rf"^`{self.name}`", "it", error.message).rstrip(".")) from None


def describe(error: ValidationError, *, quote_input: bool = True) -> str:
    """Pydantic's first complaint, as part of a line."""
    first = error.errors()[0]
    where = ".".join(part for part in first["loc"] if isinstance(part, str))
    message = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = message.split(", unable to")[0]
    if first["type"] == "extra_forbidden":
        message = "no such key"
    elif quote_input and not isinstance(first["input"], dict):
        message += f", not {show(first['input'])}"
    return f"{where}: {message}" if where else message


def _scalar_config(kind: Any) -> Any:
    """The sections' own rules for numbers and names; pydantic refuses them for a type that has its own."""
    return None if isinstance(kind, type) and issubclass(kind, BaseModel) else ModelConfig.model_config


def _as_list(raw: object, *, commas: bool) -> object:
    """A list may be written as one item, as JSON, or with commas where no item can hold one."""
    if isinstance(raw, dict):
        return raw
    items: list[object] = []
    for item in raw if isinstance(raw, list) else [raw]:
        if not isinstance(item, str):
            items.append(item)
        elif isinstance(decoded := _json_or_none(item), list) and not isinstance(raw, list):
            items += decoded
        else:
            items += [part.strip() for part in item.split(",")] if commas else [item]
    return items


def _as_mapping(raw: object) -> object:
    """A mapping may be written as JSON, or as NAME=VALUE items."""
    if isinstance(raw, str) and isinstance(decoded := _json_or_none(raw), dict):
        return decoded
    items = _as_list(raw, commas=True)
    if not isinstance(items, list):
        return items
    if not all(isinstance(item, str) for item in items):
        raise ValueError("it should be a mapping from names")
    pairs = (item.split("=", 1) if "=" in item else (Path(item).name, item) for item in items)
    return dict(pairs)


def _json_or_none(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _bias_pair(item: object) -> object:
    """llama-server writes a bias as TOKEN+BIAS or TOKEN-BIAS, and a ban as TOKEN-inf."""
    if isinstance(item, str) and (match := re.fullmatch(r"(\d+)([+-](?:inf|\d+\.?\d*|\.\d+))", item)):
        return [int(match[1]), False if match[2] == "-inf" else float(match[2])]
    return item


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _shape(kind: Any) -> Shape:
    shapes: dict[Any, Shape] = {bool: "switch", tuple: "list", dict: "mapping"}
    return shapes.get(get_origin(kind) or kind, "value")


def _declared(owner: type[BaseModel], scope: Scope) -> Iterator[Option]:
    for name, field in owner.model_fields.items():
        if field.description:  # the others hold whole sections
            flags = next(
                (item.spellings for item in field.metadata if isinstance(item, Flags)), (_flag(name),)
            )
            kind = field.annotation
            yield Option(name, scope, _shape(kind), flags, field.description, kind, field.default)


def _request_defaults() -> Iterator[Option]:
    for field in fields(Settings):
        if field.name != "max_tokens":  # its default is the model's `n_predict`
            declared, kind = DECLARATIONS[field.name], TYPES[field.name]
            shape = "value" if field.name == "samplers" else _shape(kind)
            flags = (_flag(field.name), *declared.flags)
            yield Option(
                field.name, "setting", shape, flags, declared.meaning, kind, field.default, declared.aliases
            )


def _ignored(shape: Shape, reason: str, *options: str) -> Iterator[Option]:
    for spellings in options:
        flags = tuple(spellings.split())
        yield Option(flags[0][2:].replace("-", "_"), "ignored", shape, flags, reason)


# llama-server's flags that have no meaning here, each with the reason that its notice gives.
_IGNORED = (
    *_ignored(
        "value",
        "a replica runs wholly on one device (see --kernels)",
        "--n-gpu-layers --gpu-layers -ngl",
        "--split-mode -sm",
        "--tensor-split -ts",
        "--main-gpu -mg",
    ),
    *_ignored("optional value", "attention is always fused", "--flash-attn -fa"),
    *_ignored("value", "it is a socket's time-out (--request-timeout limits a request)", "--timeout -to"),
    *_ignored("value", "--threads covers all work", "--threads-batch -tb", "--threads-http"),
    *_ignored("value", "--step-tokens bounds a step", "--ubatch-size -ub"),
    *_ignored(
        "value",
        "the KV cache is paged, and its type follows the weights",
        "--cache-type-k -ctk",
        "--cache-type-v -ctv",
        "--cache-reuse",
        "--defrag-thold -dt",
    ),
    *_ignored(
        "switch", "it is always on", "--cont-batching -cb", "--jinja", "--metrics", "--kv-unified -kvu"
    ),
    *_ignored("switch", "the checkpoint decides that", "--embeddings --embedding"),
    *_ignored("switch", "the runtime decides how to load", "--mlock", "--no-mmap", "--no-warmup"),
)

OPTIONS: tuple[Option, ...] = (
    *_declared(ServerConfig, "server"),
    *_declared(ModelConfig, "model"),
    *_request_defaults(),
    *_IGNORED,
)


def as_key(spelling: str) -> str:
    """The one form of a flag, key or variable's name, whatever its case and separators."""
    return spelling.lstrip("-").replace("-", "_").lower()


def _keys() -> Iterator[tuple[str, tuple[Option, bool]]]:
    for option in OPTIONS:
        long_flags = (flag for flag in option.flags if flag.startswith("--"))
        for spelling in (option.name, *option.aliases, *long_flags):
            yield as_key(spelling), (option, False)
        if option.negative_flag:
            yield as_key(option.negative_flag), (option, True)


KEYS: dict[str, tuple[Option, bool]] = dict(_keys())
"""Each key's option, and whether the key negates it."""
