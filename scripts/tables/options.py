"""The tables of docs/configuration.md."""

import re
from collections.abc import Iterator
from itertools import groupby

from serve_app.config.options import OPTIONS, Scope


def server_options() -> Iterator[tuple[str, ...]]:
    return _options("server")


def model_options() -> Iterator[tuple[str, ...]]:
    return _options("model")


def ignored_flags() -> Iterator[tuple[str, ...]]:
    yield "Ignored", "Why"
    ignored = (option for option in OPTIONS if option.scope == "ignored")
    for reason, options in groupby(ignored, lambda option: option.help):
        flags = ", ".join(f"`{flag}`" for option in options for flag in option.flags)
        yield flags, re.sub(r"--[\w-]+", r"`\g<0>`", f"{reason[0].upper()}{reason[1:]}.")


def _options(scope: Scope) -> Iterator[tuple[str, ...]]:
    yield "Flag", "Default", "Meaning"
    for option in OPTIONS:
        if option.scope == scope:
            flags = (*option.flags, option.negative_flag) if option.default is True else option.flags
            yield ", ".join(f"`{flag}`" for flag in flags), option.default_text, option.description
