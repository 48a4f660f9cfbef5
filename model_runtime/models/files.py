"""Reading a model's files, so that a bad one is a `StartError` that names it."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from model_runtime.errors import StartError

_SPLIT_GGUF = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


@contextmanager
def as_start_error(what: str) -> Iterator[None]:
    """Turn any error into a one-line StartError that begins with `what`. File readers raise many types."""
    try:
        yield
    except StartError:
        raise
    except Exception as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise StartError(f"{what}: {reason[:300] or type(error).__name__}") from error


def read_json_value(path: Path) -> Any:
    with as_start_error(f"cannot read {path}"):
        return json.loads(path.read_bytes())


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise StartError(f"cannot read {path}: it is not a JSON object")
    return content


def safetensors_paths(folder: Path) -> list[Path]:
    """The files that should hold a folder's weights; they need not exist."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    with as_start_error(f"cannot read {index}"):
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]


def gguf_paths(path: Path) -> list[Path]:
    """All the files of a model, which may be split as NAME-00001-of-00003.gguf."""
    if not (split := _SPLIT_GGUF.fullmatch(path.name)):
        return [path]
    name, count = split.groups()
    numbers = range(1, int(count) + 1)
    return [path.with_name(f"{name}-{number:05}-of-{count}.gguf") for number in numbers] or [path]


def fingerprint(paths: Iterable[Path]) -> str:
    """Changes when any of the files is replaced or written to, without reading them."""
    stamps = [(str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()
