"""The `slotwise` command. Slow imports wait until a subcommand runs, so that help and errors come at once."""

import argparse
import os
import sys
from collections.abc import Sequence

from model_runtime.errors import StartError
from serve_app.cli.check import run_check
from serve_app.cli.keys import run_keys
from serve_app.cli.parser import parse_arguments
from serve_app.config.sources import ConfigError, load_config
from serve_app.config.yaml_files import FileError

WRONG_USAGE, FAILED, INTERRUPTED = 2, 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    commands = {
        "serve": _serve,
        "chat": _chat,
        "keys": run_keys,
        "check": run_check,
        "replay": _replay,
        "usage": _usage,
    }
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

    return serve(
        loaded.config,
        loaded.notices,
        loaded.file,
        lambda: load_config(arguments.flags.values(), arguments.config).config,
    )


def _chat(arguments: argparse.Namespace) -> int:
    from serve_app.cli.chat_client import run_chat

    url = arguments.url or os.environ.get("SLOTWISE_URL") or "http://127.0.0.1:8000"
    api_key = arguments.api_key or os.environ.get("SLOTWISE_API_KEY")
    return run_chat(url, arguments.model, api_key, arguments.system)


def _usage(arguments: argparse.Namespace) -> int:
    from serve_app.cli.usage import run_usage

    return run_usage(arguments)


def _replay(arguments: argparse.Namespace) -> int:
    from model_runtime.sampling.self_check.replay import replay_file

    try:
        print(replay_file(arguments.file))
    except OSError as error:
        raise FileError(f"{arguments.file}: {error.strerror}") from None
    except ValueError as error:
        raise FileError(str(error)) from None
    return 0
