"""The table of all options, collected from their declarations, for flags, keys, variables and docs."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from model_runtime.settings import DECLARATIONS, Settings
from serve_app.config import vllm
from serve_app.config.fields import TYPES
from serve_app.config.server import ModelConfig, ServerConfig

Scope = Literal["server", "model", "setting", "ignored"]
"""A setting is a default for requests. Other servers' flags are ignored, unless they `translate`."""

Shape = Literal["value", "optional value", "switch", "list", "mapping"]


@dataclass(frozen=True, slots=True)
class Option:
    """One row of the table. `model_runtime.options.option` explains the fields that a declaration sets."""

    name: str
    scope: Scope
    shape: Shape
    flags: tuple[str, ...]
    help: str
    kind: Any = None  # the type of its value
    default: Any = None
    aliases: tuple[str, ...] = ()  # further keys
    unset: str = ""
    auto: bool = False
    secret: bool = False
    limits: Mapping[str, Any] = field(default_factory=dict)
    translate: vllm.Translate | None = None  # for a flag of vLLM's

    @property
    def negative_flag(self) -> str | None:
        """The flag that turns a switch off."""
        negatable = self.shape == "switch" and self.scope != "ignored" and not self.name.startswith("no_")
        return "--no-" + self.flags[0][2:] if negatable else None

    @property
    def is_path(self) -> bool:
        return Path in (self.kind, *get_args(self.kind))

    @property
    def description(self) -> str:
        """The help, and the values that the option takes, in Markdown."""
        for kind in (self.kind, *get_args(self.kind)):
            if get_origin(kind) is Literal:
                return f"{self.help} One of {', '.join(f'`{choice}`' for choice in get_args(kind))}."
        return self.help + " Repeatable." * (self.shape in ("list", "mapping"))

    @property
    def default_text(self) -> str:
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return self.unset or ("" if isinstance(self.default, tuple | None) else str(self.default))


def as_key(spelling: str) -> str:
    """Normalize the name of a flag, key or variable: case is ignored, and `-` equals `_`."""
    return spelling.lstrip("-").replace("-", "_").lower()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _shape(kind: Any) -> Shape:
    shapes: dict[Any, Shape] = {bool: "switch", tuple: "list", dict: "mapping"}
    return shapes.get(get_origin(kind) or kind, "value")


def _declared(owner: type[ServerConfig | ModelConfig], scope: Scope) -> Iterator[Option]:
    for item in fields(owner):
        if limits := dict(item.metadata):  # `models` and `defaults` are not options, and have none
            flags = tuple(limits.pop("flags").split()) or (_flag(item.name),)
            details = {key: limits.pop(key) for key in ("help", "unset", "auto") if key in limits}
            details |= {"default": None if item.default is MISSING else item.default, "secret": not item.repr}
            yield Option(item.name, scope, _shape(item.type), flags, kind=item.type, limits=limits, **details)


def _request_defaults() -> Iterator[Option]:
    for item in fields(Settings):
        if (name := item.name) != "max_tokens":  # its default is the model's `n_predict`
            declared, kind = DECLARATIONS[name], TYPES[name]
            shape = "value" if name == "samplers" else _shape(kind)
            flags = (_flag(name), *declared.flags)
            yield Option(
                name, "setting", shape, flags, declared.meaning, kind, item.default, declared.aliases
            )


def _ignored(
    shape: Shape, reason: str, options: str, translate: vllm.Translate | None = None
) -> Iterator[Option]:
    for flags in (tuple(spellings.split()) for spellings in options.split(",")):
        yield Option(as_key(flags[0]), "ignored", shape, flags, reason, translate=translate)


VLLM_OPTIONS = tuple(
    option
    for flags in vllm.FLAGS
    for option in _ignored(flags.shape, flags.help, flags.spellings, flags.translate)
)

OPTIONS: tuple[Option, ...] = (
    *_declared(ServerConfig, "server"),
    *_declared(ModelConfig, "model"),
    *_request_defaults(),
    # llama-server's flags that have no meaning here, with the reason that their notice gives.
    *_ignored(
        "value",
        "a replica runs wholly on one device (see --kernels)",
        "--n-gpu-layers --gpu-layers -ngl, --split-mode -sm, --tensor-split -ts, --main-gpu -mg",
    ),
    *_ignored("optional value", "attention is always fused", "--flash-attn -fa"),
    *_ignored("value", "it is a socket's time-out (--request-timeout limits a request)", "--timeout -to"),
    *_ignored("value", "--threads covers all work", "--threads-batch -tb, --threads-http"),
    *_ignored("value", "--step-tokens bounds a step", "--ubatch-size -ub"),
    *_ignored("value", "values have the type of keys (see --kv-cache-dtype)", "--cache-type-v -ctv"),
    *_ignored("value", "the KV cache is paged", "--cache-reuse, --defrag-thold -dt"),
    *_ignored("switch", "it is always on", "--cont-batching -cb, --jinja, --metrics, --kv-unified -kvu"),
    *_ignored("switch", "the checkpoint decides that", "--embeddings --embedding"),
    *_ignored("switch", "the runtime decides how to load", "--mlock, --no-mmap, --no-warmup"),
    *VLLM_OPTIONS,
)

KEYS: dict[str, tuple[Option, bool]] = {
    as_key(spelling): (option, spelling == option.negative_flag)
    for option in OPTIONS
    for spelling in (option.name, *option.aliases, *option.flags, option.negative_flag)
    if spelling and (spelling.startswith("--") or not spelling.startswith("-"))  # short flags are not keys
}
"""Each key's option, and whether the key negates it."""
