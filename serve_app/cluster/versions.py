"""Which changes of the config replace a deployment's replicas, and how the others reach running ones."""

import base64
import pickle
from dataclasses import fields, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import model_runtime
import serve_app
import slotwise_kernels
from serve_app.config.server import ModelConfig, ServerConfig

# The ledger's process watches the config, so it cannot be replaced for a change there.
LEDGER_KEYS = ("database", "verbose", "log_format", "log_file", "tenants", "api_keys", "no_auth")
INGRESS_KEYS = tuple(
    each.name for each in fields(ServerConfig) if each.name not in ("models", "ingress_replicas")
)
_REPLICA_KEYS = ("database", "usage_log", "verbose", "log_format", "log_file")


def server_key(config: ServerConfig, names: tuple[str, ...]) -> str:
    """A deployment's replicas are replaced when its key changes."""
    return _hashed(_code(), [getattr(config, name) for name in names])


def model_key(config: ServerConfig, model: ModelConfig) -> str:
    runtime = replace(model.runtime_options(), adapters={})
    return _hashed(server_key(config, _REPLICA_KEYS), runtime, model.stream_interval_ms, _files(model.model))


def edition(model: ModelConfig) -> str:
    """What an ingress's tokens and window are good for. During a change, two editions run side by side."""
    return _hashed(model.model, model.revision, model.ctx_size, model.images)


def as_user_config(key: str, config: ServerConfig | ModelConfig) -> dict[str, str]:
    """Ray hands this to a running replica's `reconfigure`. It must be JSON."""
    return {"key": key, "config": base64.b64encode(pickle.dumps(config)).decode()}


def from_user_config(user_config: dict[str, str]) -> Any:
    return pickle.loads(base64.b64decode(user_config["config"]))


def _hashed(*values: object) -> str:
    return sha256(ascii(values).encode()).hexdigest()[:16]


@cache
def _code() -> str:
    folders = (Path(package.__path__[0]) for package in (serve_app, model_runtime, slotwise_kernels))
    return _hashed(
        [sha256(path.read_bytes()).digest() for each in folders for path in sorted(each.rglob("*.py"))]
    )


def _files(model: str) -> object:
    """A local model may have been written anew under its old name."""
    path = Path(model).expanduser()
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
