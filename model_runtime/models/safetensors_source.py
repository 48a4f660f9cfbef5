"""Tensors from safetensors files."""

from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from model_runtime.errors import StartError
from model_runtime.models.files import as_start_error

_FLOATS = ("F64", "F32", "F16", "BF16")


class SafetensorsSource:
    """Implements `weights.TensorSource`. No file is mapped, so none of its pages stays resident."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        # Opening a file parses its whole header, which takes longer than reading a small tensor.
        self._open = lru_cache(maxsize=2)(partial(safe_open, framework="pt", backend="pread"))
        for path in paths:
            with as_start_error(f"{path} is truncated or damaged"):
                file = self._open(path)
                for name in file.keys():  # noqa: SIM118 (it is not iterable)
                    entry = file.get_slice(name)
                    if name.endswith((".weight", "_proj")) and entry.get_dtype() not in _FLOATS:
                        raise StartError(f"{name} has the type {entry.get_dtype()}, which is not supported")
                    self.shapes[name], self._paths[name] = tuple(entry.get_shape()), path

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        path = self._paths[name]
        with as_start_error(f"cannot read {name} from {path}"):
            file = self._open(path)
            tensor: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
        return tensor
