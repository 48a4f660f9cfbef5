"""The `slotwise` command. Each subcommand imports what it needs, so that mistakes are reported at once."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from model_runtime.options import StartError
from serve_app.cli.parser import parse_arguments
from serve_app.config.server import ServerConfig
from serve_app.config.sources import ConfigError, load_config
from serve_app.config.yaml_files import FileError, read_document
from serve_app.tenants.file import check_tenant_name, load_tenants
from serve_app.tenants.keys import hash_key, new_key

WRONG_USAGE, FAILED, INTERRUPTED = 2, 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    commands = {"serve": _serve, "chat": _chat, "keys": _new_key, "check": _check, "replay": _replay}
    try:
        arguments = parse_arguments(argv)
        return commands[arguments.command](arguments)
    except (ConfigError, FileError, StartError) as error:
        for line in str(error).splitlines():
            print(f"slotwise: {line}", file=sys.stderr)
        return FAILED if isinstance(error, StartError) else WRONG_USAGE
    except KeyboardInterrupt:
        return INTERRUPTED


def _serve(arguments: argparse.Namespace) -> int:
    loaded = load_config(arguments.flags.values(), arguments.config)
    from serve_app.cli.serve import serve

    return serve(loaded.config, loaded.notices)


def _chat(arguments: argparse.Namespace) -> int:
    from serve_app.cli.chat_client import run_chat

    url = arguments.url or os.environ.get("SLOTWISE_URL") or "http://127.0.0.1:8000"
    api_key = arguments.api_key or os.environ.get("SLOTWISE_API_KEY")
    return run_chat(url, arguments.model, api_key, arguments.system)


def _new_key(arguments: argparse.Namespace) -> int:
    try:
        tenant = check_tenant_name(arguments.tenant)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    key = new_key()
    print(f"Key, shown only this once:\n\n{key}\n\nFor the tenants file:\n")
    print(f'tenants:\n  {tenant}:\n    keys: ["{hash_key(key)}"]')
    return 0


def _check(arguments: argparse.Namespace) -> int:
    path: Path = arguments.file
    data = read_document(path).data
    # In a config file `tenants` is a path, and in a tenants file it holds them.
    if isinstance(data.get("tenants"), dict | list) or data == {"tenants": None}:
        print(f"{path}: a valid tenants file, with {_count(len(load_tenants(path).tenants), 'tenant')}")
        return 0
    loaded = load_config(file=path, environ={})
    config, notices = loaded.config, list(loaded.notices)
    # The file may be meant for another machine, so what it names is checked only if it is here.
    for named in (config.tenants, *(model.chat_template for model in config.models)):
        if named and not named.exists():
            notices.append(f"{named} is not on this machine, so it was not checked.")
    if config.tenants and config.tenants.exists():
        load_tenants(config.tenants)
    from serve_app.cli.checks import absent_adapters, check_adapters

    for model in config.models:
        absent = absent_adapters(model, path)
        notices += [f"{source} is not on this machine, so it was not checked." for source in absent]
        check_adapters(model, skip=absent)
    for notice in notices:
        print(f"slotwise: {notice}", file=sys.stderr)
    if arguments.print:
        print(
            json.dumps(
                TypeAdapter(ServerConfig).dump_python(config, mode="json", exclude={"api_keys"}),
                indent=2,
                sort_keys=True,
            )
        )
    else:
        print(f"{path}: a valid config, with {_count(len(config.models), 'model')}")
    return 0


def _replay(arguments: argparse.Namespace) -> int:
    from model_runtime.sampling.self_check.replay import replay_file

    try:
        print(replay_file(arguments.file))
    except OSError as error:
        raise FileError(f"{arguments.file}: {error.strerror}") from None
    except ValueError as error:
        raise FileError(str(error)) from None
    return 0


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
