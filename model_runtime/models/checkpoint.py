"""Finding a model's files. Cheap to import: it needs neither PyTorch nor transformers."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from model_runtime.errors import StartError
from model_runtime.models import hub
from model_runtime.models.families import family_of
from model_runtime.models.files import read_json, safetensors_paths
from model_runtime.models.kind import ModelKind, checkpoint_kind
from slotwise_kernels.progress import Progress, no_progress

_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*_Dense/model.safetensors")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model")
_SPLIT_GGUF = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


def resolve(model: str, revision: str | None = None, progress: Progress = no_progress) -> Path:
    """The folder or .gguf file of a path, a Hub id or owner/repository/file.gguf.

    A model that is complete in the cache is used as it is, without asking the Hub for a newer one.
    """
    path = Path(model).expanduser()
    if not model or not path.exists():
        path = _fetch_gguf(model, revision, progress) if is_gguf(path) else _fetch(model, revision, progress)
    if path.is_file() and not is_gguf(path):
        raise StartError(f"{model} is not a .gguf file; for safetensors, name the folder")
    if path.is_dir():
        _check_config(path, model)
    if missing := _missing_files(path):
        raise StartError(f"{model} {missing}")
    return path.absolute()


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def gguf_paths(path: Path) -> list[Path]:
    """All the files of a model, which may be split as NAME-00001-of-00003.gguf."""
    if not (split := _SPLIT_GGUF.fullmatch(path.name)):
        return [path]
    name, count = split.groups()
    return [path.with_name(f"{name}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)] or [
        path
    ]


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


def _fetch_gguf(model: str, revision: str | None, progress: Progress) -> Path:
    parts = model.split("/")
    repository, name = "/".join(parts[:2]), "/".join(parts[2:])
    if not name or not hub.is_repository_id(repository):
        raise StartError(f"{model} does not exist; a file on the Hub is named owner/repository/file.gguf")
    folder = hub.cached_snapshot(repository, revision, name)
    if not folder or _missing_files(folder / name):
        names = [glob.escape(str(path)) for path in gguf_paths(Path(name))]
        folder = hub.download(repository, revision, names, progress)
    return folder / name


def _check_config(folder: Path, model: str) -> None:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise StartError(f"{model} is an adapter: serve its base, and declare it under `adapters`")
        raise StartError(
            f"{model} has no config.json; for GGUF, name the file: {model.rstrip('/')}/FILE.gguf"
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
