"""Finding a GGUF model on the Hub: by its file's name, or by its quantization as llama.cpp's -hf does."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from model_runtime.errors import StartError
from model_runtime.models import hub
from model_runtime.models.files import gguf_paths
from slotwise_kernels.progress import Progress

_BY_QUANTIZATION = re.compile(r"([\w.-]+/[\w.-]+):([\w.-]+)")
_BY_FILE = re.compile(r"([^/]+/[^/]+)/(.+\.gguf)", re.IGNORECASE)
_SPLIT_SUFFIX = r"(-00001-of-\d{5})?\.gguf"
_NO_MODEL = re.compile(r"mmproj|imatrix|^mtp-")  # other files that such repositories hold


def names_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") or bool(_BY_QUANTIZATION.fullmatch(model))


def cached_gguf(model: str, revision: str | None) -> Path | None:
    repository, wanted = _parts(model)
    if folder := hub.cached_folder(repository, revision):
        names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
        for name in _matches(names, wanted):
            if all(path.exists() for path in gguf_paths(folder / name)):
                return folder / name
    return None


def fetch_gguf(model: str, revision: str | None, progress: Progress) -> Path:
    if path := cached_gguf(model, revision):
        return path
    repository, name = _parts(model)
    if _BY_QUANTIZATION.fullmatch(model):
        files = hub.list_files(repository, revision)
        if not (found := _matches(files, name)):
            others = ", ".join(_matches(files, None)[:30]) or "none"
            raise StartError(f"{repository} has no GGUF file in {name}; it has: {others}")
        name = found[0]
    names = [glob.escape(str(path)) for path in gguf_paths(Path(name))]
    return hub.download(repository, revision, names, progress) / name


def _parts(model: str) -> tuple[str, str]:
    found = _BY_QUANTIZATION.fullmatch(model) or _BY_FILE.fullmatch(model)
    if not found or not hub.is_repository_id(found[1]):
        raise StartError(f"{model} does not exist; a file on the Hub is named owner/repository/file.gguf")
    return found[1], found[2]


def _matches(names: Iterable[str], wanted: str | None) -> list[str]:
    """The files of this name or quantization, or of any. A plain Q4_K_M comes before a UD-Q4_K_M."""
    if wanted and wanted.lower().endswith(".gguf"):
        return [name for name in names if name == wanted]
    ending = rf"(^|[-._/]){re.escape(wanted)}" if wanted else r"(?<!-of-\d{5})"
    pattern = re.compile(ending + _SPLIT_SUFFIX + "$", re.IGNORECASE)
    found = (name for name in names if pattern.search(name) and not _NO_MODEL.search(Path(name).name))
    return sorted(found, key=lambda name: (len(name), name))
