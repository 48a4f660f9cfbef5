"""The checks of a model's adapters that `serve` and `check` make before any replica starts."""

import os
from collections.abc import Collection
from pathlib import Path

from model_runtime.errors import StartError
from model_runtime.models.adapters.files import check_local_adapters, is_local
from model_runtime.models.kind import checkpoint_kind
from serve_app.config.server import ModelConfig
from serve_app.config.sources import ConfigError


def check_kind(model: ModelConfig, path: Path) -> None:
    try:
        model.check_kind(checkpoint_kind(path))
    except StartError as error:
        raise ConfigError(str(error)) from None


def check_adapters(model: ModelConfig, skip: Collection[str] = ()) -> None:
    if model.adapters and os.path.isdir(model.model):  # a Hub model is checked after its download
        check_kind(model, Path(model.model))
    sources = {name: adapter.source for name, adapter in model.adapters.items() if adapter.source not in skip}
    try:
        check_local_adapters(sources, model.model)
    except StartError as error:
        raise ConfigError(str(error)) from None


def absent_adapters(model: ModelConfig, config_file: Path) -> list[str]:
    """Missing adapter folders that may exist on another machine: those outside the config's own folder."""
    folder = os.path.dirname(os.path.abspath(config_file))
    sources = (adapter.source for adapter in model.adapters.values())
    return [
        s for s in sources if is_local(s) and not os.path.exists(s) and not Path(s).is_relative_to(folder)
    ]
