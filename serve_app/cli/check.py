"""`slotwise check`: validate a config, a tenants file or a model without starting anything."""

import argparse
import json
import sys
from pathlib import Path

from pydantic import TypeAdapter

from serve_app.config.database_url import NO_DATABASE
from serve_app.config.server import ServerConfig
from serve_app.config.sources import ConfigError, load_config
from serve_app.config.yaml_files import FileError, read_document
from serve_app.tenants.checks import check_for_server
from serve_app.tenants.file import Tenant


def run_check(arguments: argparse.Namespace) -> int:
    path: Path = arguments.file
    if _is_model(path):
        if arguments.config or arguments.print:
            raise ConfigError("--config and --print go with a file, not with a model")
        from serve_app.cli.check_model import check_model  # imports PyTorch

        return check_model(str(path), arguments.revision)
    data = read_document(path).data
    # In a config file `tenants` is a path, and in a tenants file it holds the tenants.
    if isinstance(data.get("tenants"), dict | list) or data == {"tenants": None}:
        return _check_tenants_file(path, arguments.config)
    if arguments.config:
        raise ConfigError(f"--config goes with a tenants file, and {path} is not one")
    loaded = load_config(file=path, environ={})
    config = loaded.config
    absent = [f"{file} is not on this machine, so it was not checked." for file in _check_files(config, path)]
    for notice in (*loaded.notices, *absent):
        print(f"slotwise: {notice}", file=sys.stderr)
    if arguments.print:
        values = TypeAdapter(ServerConfig).dump_python(config, mode="json", exclude={"api_keys"})
        print(json.dumps(values, indent=2, sort_keys=True))
    else:
        print(f"{path}: a valid config, with {_count(len(config.models), 'model')}")
    return 0


def _is_model(path: Path) -> bool:
    """A folder, a GGUF file, or a name that can only be a Hub id."""
    if path.is_dir() or path.suffix.lower() == ".gguf":
        return True
    is_owner_and_name = len(path.parts) == 2 and not path.is_absolute()
    return is_owner_and_name and not path.exists() and path.suffix.lower() not in (".yaml", ".yml", ".json")


def _check_tenants_file(path: Path, config_file: Path | None) -> int:
    tenants = _check_tenants(path, load_config(file=config_file, environ={}).config if config_file else None)
    if not config_file and any(each.models for one in tenants.values() for each in (one, *one.keys)):
        print("slotwise: the names in `models` were not checked; add --config FILE.", file=sys.stderr)
    print(f"{path}: a valid tenants file, with {_count(len(tenants), 'tenant')}")
    return 0


def _check_tenants(path: Path, config: ServerConfig | None) -> dict[str, Tenant]:
    """A config that names no database may be given one by a variable, so only `none` rules budgets out."""
    names, has_database = (config.model_names, config.database != NO_DATABASE) if config else (None, True)
    tenants, unknown_models = check_for_server(read_document(path), names, has_database=has_database)
    if unknown_models:
        raise FileError("\n".join(unknown_models))
    return tenants


def _check_files(config: ServerConfig, path: Path) -> list[str]:
    """Check the files that a config names. Return those that are absent: it may be for another machine."""
    named = (config.tenants, *(model.chat_template for model in config.models))
    absent = [str(file) for file in named if file and not file.exists()]
    if config.tenants and config.tenants.exists():
        _check_tenants(config.tenants, config)
    from serve_app.cli.adapters import absent_adapters, check_adapters  # imports the Hub's client

    for model in config.models:
        absent += (skipped := absent_adapters(model, path))
        check_adapters(model, skipped)
    return absent


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
