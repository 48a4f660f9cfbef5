"""The subcommands and their flags.

It uses argparse because llama-server's flags need what Typer lacks: `-fa` with or without a value,
and a table of options that is built at run time.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from serve_app.config.options import KEYS, OPTIONS, Option, as_key
from serve_app.config.sources import ConfigError, Given

_GROUPS = {"server": "server", "model": "model", "setting": "defaults for requests"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


class _Collect(argparse.Action):
    """Keeps each option as typed, for `load_config` to check. Lists grow; otherwise the last one wins."""

    def __init__(self, option_strings: Sequence[str], dest: str, option: Option, **details: Any) -> None:
        super().__init__(option_strings, dest, default=argparse.SUPPRESS, **details)
        self.option = option

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        option = self.option
        if option.shape in ("switch", "optional value"):
            values = option_string != option.negative_flag
        elif option.shape in ("list", "mapping"):
            earlier = namespace.flags.get(option.name)
            values = [*(earlier.raw if earlier else ()), *(values if self.nargs == "+" else [values])]
        namespace.flags[option.name] = Given(option.name, values, str(option_string))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    words = [_with_hyphens(word) for word in (sys.argv[1:] if argv is None else argv)]
    arguments, unknown = _build().parse_known_args(words)
    flags = [word.split("=")[0] for word in unknown if re.match(r"--?[a-zA-Z]", word)]
    if flags and arguments.command == "serve":
        # `load_config` refuses them, together with whatever is wrong with the others.
        arguments.flags |= {flag: Given(f"unknown {flag}", True, flag) for flag in flags}
        return arguments
    if flags:
        raise ConfigError("; ".join(f"{flag}: no such flag" for flag in flags))
    if unknown:
        raise ConfigError(f"unexpected argument {unknown[0]!r}")
    if arguments.command == "serve" and arguments.positional_model is not None:
        if "model" in arguments.flags:
            raise ConfigError(f"unexpected argument {arguments.positional_model!r}: a flag names the model")
        arguments.flags["model"] = Given("model", arguments.positional_model, "MODEL")
    return arguments


def _with_hyphens(word: str) -> str:
    """vLLM also takes `--max_model_len`."""
    name, equals, value = word.partition("=")
    is_known = name.startswith("--") and as_key(name) in KEYS
    return name.replace("_", "-") + equals + value if is_known else word


def _build() -> argparse.ArgumentParser:
    parser = _Parser(prog="slotwise", description="A multi-tenant LLM server on Ray Serve.")
    parser.add_argument("--version", action="version", version=f"slotwise {version('slotwise')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    serve = commands.add_parser(
        "serve",
        help="serve models",
        usage="slotwise serve [MODEL] [--config FILE] [OPTION ...]",
        description="Each flag is also a key of the config file and a SLOTWISE_* variable.",
    )
    serve.set_defaults(flags={})
    serve.add_argument("positional_model", nargs="?", metavar="MODEL", help="The same as --model.")
    serve.add_argument("--config", type=Path, metavar="FILE", help="A YAML file; it may list several models.")
    groups = {scope: serve.add_argument_group(title) for scope, title in _GROUPS.items()}
    for option in OPTIONS:
        flags = (*option.flags, *filter(None, [option.negative_flag]))
        group = groups.get(option.scope, serve)
        group.add_argument(*flags, action=_Collect, option=option, **_argparse_details(option))

    chat = commands.add_parser("chat", help="chat with a running server")
    _add_server_flags(chat)
    chat.add_argument("--model", "-m", help="Default: the server's first.")
    chat.add_argument("--system", help="A system prompt.")

    usage = commands.add_parser("usage", help="print a running server's usage and cost")
    _add_server_flags(usage)
    usage.add_argument("--from", metavar="WHEN", help="A month, day or time, in UTC. Default: this month.")
    usage.add_argument("--to", metavar="WHEN", help="A month or a day, which is included; or a time.")
    usage.add_argument(
        "--group-by", default="tenant,model", metavar="NAMES", help="Any of tenant,model,key,user,day."
    )
    usage.add_argument("--tenant", help="Only this tenant.")
    usage.add_argument("--model", "-m", help="Only this model.")
    usage.add_argument("--format", choices=("table", "csv", "json"), default="table")

    keys = commands.add_parser("keys", help="make, list and revoke API keys").add_subparsers(
        dest="action", required=True
    )
    keys.add_parser("new", help="print a new key, and its lines for the tenants file").add_argument("tenant")
    listing = keys.add_parser("list", help="list a running server's keys")
    _add_server_flags(listing)
    listing.add_argument("tenant", nargs="?", help="Only this tenant's.")
    listing.add_argument("--format", choices=("table", "json"), default="table")
    revoke = keys.add_parser("revoke", help="revoke a key of a running server, and end its open requests")
    _add_server_flags(revoke)
    revoke.add_argument("key", help="The key's id, its hash, or the key itself.")

    check = commands.add_parser("check", help="validate a config or tenants file, or describe a model")
    check.add_argument("file", type=Path, metavar="FILE|MODEL")
    check.add_argument("--revision", help="The branch, tag or commit of a model on the Hub.")
    check.add_argument("--config", type=Path, metavar="FILE", help="The config that a tenants file must fit.")
    check.add_argument("--print", action="store_true", help="Print a config as it was understood, in JSON.")

    replay = commands.add_parser("replay", help="run a saved sampler fault again")
    replay.add_argument("file", type=Path)
    return parser


def _add_server_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--url", help="Default: SLOTWISE_URL, or http://127.0.0.1:8000.")
    command.add_argument("--api-key", help="Default: SLOTWISE_API_KEY.")


def _argparse_details(option: Option) -> dict[str, Any]:
    """How many values a flag takes, and how `--help` shows it."""
    text = option.description + (f" Default: {option.default_text}." if option.default_text else "")
    plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text).replace("`", "")  # without Markdown's links and quotes
    takes_several = option.translate and option.shape == "list"  # as vLLM's flags do
    return {
        "nargs": "+" if takes_several else {"switch": 0, "optional value": "?"}.get(option.shape),
        "help": argparse.SUPPRESS if option.scope == "ignored" else plain.replace("%", "%%"),
        "metavar": "PATH"
        if option.is_path
        else {int: "N", int | None: "N", float: "X"}.get(option.kind, "VALUE"),
    }
