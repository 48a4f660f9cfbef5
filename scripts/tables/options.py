"""The tables of docs/configuration.md."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from serve_app.config import vllm
from serve_app.config.options import OPTIONS, VLLM_OPTIONS, Option, Scope


def server_options() -> Iterator[tuple[str, ...]]:
    return _options("server")


def model_options() -> Iterator[tuple[str, ...]]:
    return _options("model")


def ignored_flags() -> Iterator[tuple[str, ...]]:
    yield "Ignored", "Why"
    yield from _by_help(
        option for option in OPTIONS if option.scope == "ignored" and option not in VLLM_OPTIONS
    )


def vllm_flags() -> Iterator[tuple[str, ...]]:
    yield "vLLM's flag", "Here", "Meaning or reason"
    for flags in vllm.FLAGS:
        (row,) = _by_help(o for o in VLLM_OPTIONS if o.flags[0] in re.split(r"[, ]+", flags.spellings))
        yield row[0], "refused" if flags.refuses else "works" if flags.translate else "notice", row[1]


def _by_help(options: Iterable[Option]) -> Iterator[tuple[str, str]]:
    for reason, group in groupby(options, lambda option: option.help):
        flags = ", ".join(f"`{flag}`" for option in group for flag in option.flags)
        yield flags, re.sub(r"--[\w-]+", r"`\g<0>`", f"{reason[0].upper()}{reason[1:]}.")


def _options(scope: Scope) -> Iterator[tuple[str, ...]]:
    yield "Flag", "Default", "Meaning"
    for option in OPTIONS:
        if option.scope == scope:
            flags = (*option.flags, option.negative_flag) if option.default is True else option.flags
            yield ", ".join(f"`{flag}`" for flag in flags), option.default_text, option.description
