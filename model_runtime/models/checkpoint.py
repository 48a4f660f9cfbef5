"""Finding a model's files. Cheap to import: it needs neither PyTorch nor transformers."""

import glob
from contextlib import suppress
from pathlib import Path

from model_runtime.errors import StartError
from model_runtime.models import hub
from model_runtime.models.families import family_of
from model_runtime.models.files import gguf_paths, read_json, safetensors_paths
from model_runtime.models.hub_gguf import cached_gguf, fetch_gguf, names_gguf
from model_runtime.models.kind import ModelKind, checkpoint_kind
from slotwise_kernels.progress import Progress, no_progress

_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*_Dense/model.safetensors")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model")


def resolve(model: str, revision: str | None = None, progress: Progress = no_progress) -> Path:
    """The folder or .gguf file of a path, a Hub id, owner/repository/file.gguf or owner/repository:Q4_K_M.

    A model that is complete in the cache is used as it is, without asking the Hub for a newer one.
    """
    path = Path(model).expanduser()
    if not model or not path.exists():
        path = (fetch_gguf if names_gguf(model) else _fetch)(model, revision, progress)
    if path.is_file() and not is_gguf(path):
        raise StartError(f"{model} is not a .gguf file; for safetensors, name the folder")
    if path.is_dir():
        _check_config(path, model)
    if missing := _missing_files(path):
        raise StartError(f"{model} {missing}")
    return path.absolute()


def resolve_description(model: str, revision: str | None = None) -> Path:
    """As `resolve`, but a folder need not have its weights, and none are downloaded."""
    path = Path(model).expanduser()
    if not path.exists() and names_gguf(model):
        if not (cached := cached_gguf(model, revision)):
            raise StartError(
                f"{model} is not on this machine, and a GGUF file has no config apart from itself"
            )
        return cached
    if not path.exists():
        path = hub.cached_snapshot(model, revision, "config.json") or path
        if not any((path / name).exists() for name in _TOKENIZER_FILES):
            path = hub.download(model, revision, _SMALL_FILES)
    if path.is_dir():
        _check_config(path, model)
    return path


def resolve_text(model: str, revision: str | None = None) -> Path:
    """As `resolve`, but a Hub model's weights are not downloaded. A GGUF file has the tokenizer too."""
    if Path(model).expanduser().exists() or names_gguf(model) or not hub.is_repository_id(model):
        return resolve(model, revision)
    folder = hub.cached_snapshot(model, revision, "config.json")
    if folder and not _missing_files(folder):
        return resolve(model, revision)
    folder = hub.download(model, revision, _SMALL_FILES)
    _check_config(folder, model)
    return folder


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def _fetch(model: str, revision: str | None, progress: Progress) -> Path:
    if not hub.is_repository_id(model):
        raise StartError(f"the model {model!r} is not a folder, a .gguf file or a Hub id")
    folder = hub.cached_snapshot(model, revision, "config.json")
    if folder and not _missing_files(folder):
        # Another program may have filled the cache, and left out modules.json.
        with suppress(StartError):
            _check_config(folder, model)
            return folder
    # Download the weights last. An unsupported model is then refused early, and if the weights are in the
    # cache, so is everything else.
    folder = hub.download(model, revision, _SMALL_FILES)
    _check_config(folder, model)
    names = [glob.escape(str(path.relative_to(folder))) for path in safetensors_paths(folder)]
    return hub.download(model, revision, names, progress)


def _check_config(folder: Path, model: str) -> None:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise StartError(f"{model} is an adapter: serve its base, and declare it under `adapters`")
        raise StartError(
            f"{model} has no config.json; for GGUF, name the file: {model.rstrip('/')}/FILE.gguf"
            + " or the quantization: OWNER/REPOSITORY:Q4_K_M" * (not Path(model).exists())
        )
    if checkpoint_kind(folder) is ModelKind.GENERATING:
        family_of(read_json(folder / "config.json"))


def _missing_files(path: Path) -> str | None:
    """What is missing from a model's files, as the end of a sentence."""
    for needed in gguf_paths(path) if is_gguf(path) else safetensors_paths(path):
        if needed.name == "model.safetensors" and not needed.exists():
            return "has no model.safetensors; pickled weights (.bin, .pt) are never loaded"
        if not needed.exists():
            return f"lacks the file {needed.name}"
    if path.is_dir() and not any((path / name).exists() for name in _TOKENIZER_FILES):
        return "has no tokenizer.json"
    return None
