"""Tensors from safetensors files."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from model_runtime.errors import StartError
from model_runtime.models.files import as_start_error

_FLOATS = ("F64", "F32", "F16", "BF16")


class SafetensorsSource:
    """Implements `weights.TensorSource`. No file stays open or mapped between reads."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            with (
                as_start_error(f"{path} is truncated or damaged"),
                safe_open(path, "pt", backend="pread") as file,
            ):
                for name in file.keys():  # noqa: SIM118 (it is not iterable)
                    entry = file.get_slice(name)
                    if name.endswith((".weight", "_proj")) and entry.get_dtype() not in _FLOATS:
                        raise StartError(f"{name} has the type {entry.get_dtype()}, which is not supported")
                    self.shapes[name], self._paths[name] = tuple(entry.get_shape()), path

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        path = self._paths[name]
        with (
            as_start_error(f"cannot read {name} from {path}"),
            safe_open(path, "pt", backend="pread") as file,
        ):
            tensor: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
        return tensor
