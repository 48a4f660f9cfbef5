"""Finds an adapter's files and checks its config. It does not import PyTorch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from model_runtime.errors import AdapterError, StartError
from model_runtime.models import hub
from model_runtime.models.files import as_start_error, read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Options that we apply, that the saved tensors already reflect, or that matter only in training.
# Any other must be off.
_UNDERSTOOD = frozenset(
    """r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform
    layers_pattern base_model_name_or_path revision task_type peft_version auto_mapping inference_mode
    lora_dropout fan_in_fan_out megatron_core qalora_group_size eva_config ensure_weight_tying""".split()  # noqa: SIM905
)
# Other initializations (PiSSA, OLoRA, LoftQ) change the base's weights too.
_ALLOWED_VALUES: Mapping[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def is_local(source: str) -> bool:
    return not hub.is_repository_id(source) or Path(source).is_dir()


def check_local_adapters(sources: Mapping[str, str], base: str) -> None:
    """Check the local adapters at start-up. Those on the Hub may be many, and are checked on first use."""
    for name, source in sources.items():
        try:
            if is_local(source):
                open_adapter(source, base)
        except AdapterError as error:
            raise StartError(f"cannot use the adapter {name}={source}: {error}") from error


def open_adapter(source: str, base: str | None) -> tuple[Path, dict[str, Any]]:
    """The file of its weights, and its config. Raises AdapterError."""
    with as_adapter_error("its files cannot be reached"):
        folder = _locate(source)
        if not (folder / CONFIG).exists():
            raise AdapterError(f"it has no {CONFIG}")
        if not (folder / WEIGHTS).exists():
            raise AdapterError(f"it has no {WEIGHTS}; pickled weights (.bin) are never loaded")
    with as_adapter_error(f"its {CONFIG} is unreadable or malformed"):
        config = read_json(folder / CONFIG)
        _check_options(config)
        _check_base_name(config.get("base_model_name_or_path"), base)
    return folder / WEIGHTS, config


@contextmanager
def as_adapter_error(reason: str) -> Iterator[None]:
    """Turn any error into an AdapterError. Clients see only `reason`, since the cause may hold a path."""
    try:
        with as_start_error(reason):
            yield
    except AdapterError:
        raise
    except StartError as error:
        raise AdapterError(reason, str(error)) from error


def _locate(source: str) -> Path:
    if is_local(source):
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise AdapterError("it is not a folder" if folder.exists() else "its folder does not exist")
        return folder
    cached = hub.cached_snapshot(source, None, WEIGHTS)
    if cached and (cached / CONFIG).exists():
        return cached
    with as_adapter_error("it cannot be fetched from the Hub"):
        return hub.download(source, None, [CONFIG, WEIGHTS])


def _check_options(config: Mapping[str, Any]) -> None:
    for option, value in config.items():
        if value and option not in _UNDERSTOOD and value not in _ALLOWED_VALUES.get(option, ()):
            raise AdapterError(
                f"the option {option} is not supported",  # its value may hold a path
                f"the option {option} = {value!r:.60} is not supported",
            )
    for option in ("r", "lora_alpha"):
        if not isinstance(config.get(option), int | float):
            raise AdapterError(f"its {CONFIG} gives no number for {option}")


def _check_base_name(trained_on: str | None, base: str | None) -> None:
    """Compare Hub names, since different models can have the same shapes (Llama 3 8B and Mistral 7B).

    One name must contain the other, as variants add suffixes (-Instruct, -bnb-4bit). Folders are exempt.
    """
    names = []
    for model in (trained_on, base):
        if not model or "/" not in model or not hub.is_repository_id(model) or Path(model).exists():
            return
        names.append(model.partition("/")[2].lower())
    if min(names, key=len) not in max(reversed(names), key=len):
        reason = "it is for another base"  # an alias may hide which model is served
        raise AdapterError(reason, f"{reason}: its base_model_name_or_path is {trained_on}, not {base}")
