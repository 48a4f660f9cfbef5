"""Build a `ServerConfig` from flags, SLOTWISE_* variables and a config file, in that order of precedence."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from serve_app.config.options import KEYS, OPTIONS, Option, as_key
from serve_app.config.server import ServerConfig
from serve_app.config.validation import show
from serve_app.config.values import describe, parse_value
from serve_app.config.yaml_files import VERSION, Location, read_document

VARIABLE_PREFIX = "SLOTWISE_"
CONFIG_VARIABLE = "SLOTWISE_CONFIG"
# Read by other parts: the kernels' cache, the state folder, and `slotwise chat`.
_OTHER_VARIABLES = (
    CONFIG_VARIABLE,
    "SLOTWISE_CACHE_DIR",
    "SLOTWISE_CACHE_MAX_GB",
    "SLOTWISE_STATE_DIR",
    "SLOTWISE_URL",
)

_MOST_FAULTS = 50

Locate = Callable[[Location], str]
"""Says where a key path is written, such as `config.yaml:7`."""


class ConfigError(ValueError):
    """One line, which names the flag, key or variable at fault."""


@dataclass(frozen=True, slots=True)
class Given:
    """One option as somebody wrote it."""

    key: str
    raw: object
    origin: str  # such as `--port`, `SLOTWISE_PORT` or `config.yaml:3: port`


@dataclass(frozen=True, slots=True)
class Loaded:
    config: ServerConfig
    notices: tuple[str, ...]
    file: Path | None = None  # the config file, if one was read


@dataclass(frozen=True, slots=True)
class _Value:
    option: Option
    value: Any
    origin: str


_Layer = dict[str, _Value]  # the options that one source gives, by name


def load_config(
    flags: Iterable[Given] = (), file: Path | None = None, environ: Mapping[str, str] = os.environ
) -> Loaded:
    if file is None and environ.get(CONFIG_VARIABLE):
        file = Path(environ[CONFIG_VARIABLE])
    if file is None:
        return _combine(flags, environ, {}, lambda _: "", Path.cwd())
    document = read_document(file)
    folder = file.absolute().parent
    loaded = _combine(flags, environ, document.data, lambda at: f"{file}:{document.lines.get(at, 1)}", folder)
    return replace(loaded, file=file)


def load_mapping(mapping: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Loaded:
    """Read a Serve application's `args`: a config file's keys, or `config: FILE` with overrides."""
    if "config" in mapping:
        flags = (Given(key, raw, key) for key, raw in mapping.items() if key != "config")
        return load_config(flags, Path(mapping["config"]), environ)
    return _combine((), environ, mapping, lambda path: ".".join(map(str, ("args", *path[:-1]))), Path.cwd())


def listening_on(config: ServerConfig, host: str, port: int) -> ServerConfig:
    """The config with the address that a cluster has chosen. It is checked again: the host may need keys."""
    return _validated(vars(config) | {"host": host, "port": port})


def _validated(values: dict[str, Any]) -> ServerConfig:
    try:
        return ServerConfig(**values)
    except ValidationError as error:
        raise ConfigError(describe(error, quote_input=False)) from None


def _combine(
    flags: Iterable[Given], environ: Mapping[str, str], data: object, locate: Locate, folder: Path
) -> Loaded:
    overrides = _read_layer(_variables(environ), Path.cwd()) | _read_layer(flags, Path.cwd())
    top, entries = _read_file(data, locate, folder)
    if entries and (named := (top | overrides).get("model")):
        raise ConfigError(f"{named.origin}: the config lists `models`, so name each model there")

    layers = [top | entry | overrides for entry in entries or [{}]]
    models = [_values(layer, "model") | {"defaults": _values(layer, "setting")} for layer in layers]
    config = _validated(_values(top | overrides, "server") | {"models": models})
    return Loaded(config, tuple(dict.fromkeys(notice for layer in layers for notice in _notices(layer))))


def _values(layer: _Layer, scope: str) -> dict[str, Any]:
    return {name: item.value for name, item in layer.items() if item.option.scope == scope}


def _notices(layer: _Layer) -> Iterator[str]:
    for item in layer.values():
        if item.option.scope == "ignored":
            yield f"{item.origin} is ignored: {item.option.help}."
    model = _values(layer, "model")
    if model.get("ctx_size") and (model.get("slots") or 1) > 1:
        yield (
            f"Each of the {model['slots']} slots may use all {model['ctx_size']} tokens of --ctx-size; "
            "llama-server would divide them among the slots."
        )


def _variables(environ: Mapping[str, str]) -> Iterator[Given]:
    for name, text in environ.items():
        # An empty variable counts as unset, because Compose's ${NAME:-} sets it to the empty string.
        if name.startswith(VARIABLE_PREFIX) and name not in _OTHER_VARIABLES and text:
            yield Given(name.removeprefix(VARIABLE_PREFIX), text, name)


def _read_file(data: object, locate: Locate, folder: Path) -> tuple[_Layer, list[_Layer]]:
    """The options at the file's top level, and those of each entry of `models`."""

    def section(mapping: object, *path: str | int) -> list[Given]:
        if not isinstance(mapping, Mapping):
            raise ConfigError(f"{locate(path)}: expected keys and values, not {show(mapping)}")
        return [Given(str(key), raw, f"{locate((*path, key))}: {key}") for key, raw in mapping.items()]

    top = section(data)
    entries: list[_Layer] = []
    for given in top:
        if as_key(given.key) == "version" and str(given.raw) != str(VERSION):
            raise ConfigError(f"{given.origin}: this release reads {VERSION}, not {show(given.raw)}")
        if as_key(given.key) == "models":
            if not isinstance(given.raw, list) or not given.raw:
                raise ConfigError(f"{given.origin}: expected a list of at least one model")
            for index, entry in enumerate(given.raw):
                keys = section({"model": entry} if isinstance(entry, str) else entry, given.key, index)
                entries.append(_read_entry(keys, locate((given.key, index)), folder))
    options = (given for given in top if as_key(given.key) not in ("version", "models"))
    return _read_layer(options, folder), entries


def _read_entry(keys: list[Given], where: str, folder: Path) -> _Layer:
    layer = _read_layer(keys, folder)
    for item in layer.values():
        if item.option.scope == "server":
            raise ConfigError(f"{item.origin}: this is the server's option, so it belongs at the top level")
    if "model" not in layer:
        raise ConfigError(f"{where}: this entry of `models` lacks the key `model`")
    return layer


def _read_layer(givens: Iterable[Given], folder: Path) -> _Layer:
    """Reports every fault at once, so that a command line from another server is mended in one go."""
    layer: _Layer = {}
    faults = []
    for given in givens:
        try:
            if item := _read_value(given, folder):
                if item.option.name in layer:
                    raise ValueError(f"the same option as {layer[item.option.name].origin}")
                layer[item.option.name] = item
        except ValueError as error:
            faults.append(f"{given.origin}: {error}")
    if faults:
        raise ConfigError("; ".join(faults[:_MOST_FAULTS]))
    return layer


def _read_value(given: Given, folder: Path) -> _Value | None:
    if as_key(given.key) not in KEYS:
        raise ValueError(f"no such {'flag' if given.origin.startswith('-') else 'option'}{_suggested(given)}")
    (option, negated), raw = KEYS[as_key(given.key)], given.raw
    if raw is None:
        return None
    if option.translate and (ours := option.translate(raw)):
        (option, negated), raw = KEYS[as_key(ours[0])], ours[1]
    value = parse_value(option, raw, folder)
    return _Value(option, not value if negated else value, given.origin)


def _suggested(given: Given) -> str:
    if given.origin.startswith("-"):
        return suggestion(given.origin, (flag for option in OPTIONS for flag in option.flags))
    return suggestion(as_key(given.key), KEYS)


def suggestion(wrong: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(wrong, list(known), n=1, cutoff=0.7)
    return f" (did you mean {close[0]}?)" if close else ""
