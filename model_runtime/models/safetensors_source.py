"""Tensors from safetensors files."""

from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

from safetensors import safe_open

from model_runtime.errors import StartError
from model_runtime.models.files import as_start_error
from slotwise_kernels.deferred import Tensor, torch


class SafetensorsSource:
    """Implements `decoder_tensors.StoredTensors`. No file stays mapped, so no page stays resident."""

    FLOATS = ("F64", "F32", "F16", "BF16")

    def __init__(self, paths: Iterable[Path], *, quantized: bool = False) -> None:
        self.dtypes: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        # Opening a file parses its whole header, which takes longer than reading a small tensor.
        self._open = lru_cache(maxsize=2)(partial(safe_open, framework="pt", backend="pread"))
        for path in paths:
            # For NumPy, since opening a file for PyTorch imports that.
            with (
                as_start_error(f"{path} is truncated or damaged"),
                safe_open(path, "np", backend="pread") as file,
            ):
                for name in file.keys():  # noqa: SIM118 (it is not iterable)
                    entry = file.get_slice(name)
                    self.shapes[name], self.dtypes[name] = tuple(entry.get_shape()), entry.get_dtype()
                    self._paths[name] = path
        if not quantized:
            self.require_floats(self.shapes)

    def require_floats(self, names: Iterable[str]) -> None:
        for name in names:
            if name.endswith((".weight", "_proj")) and self.dtypes[name] not in self.FLOATS:
                raise StartError(f"{name} has the type {self.dtypes[name]}, which is not supported")

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        if rows is not None:
            return self.read_slice(name, 0, rows)
        path = self._paths[name]
        with as_start_error(f"cannot read {name} from {path}"):
            tensor: Tensor = self._open(path).get_tensor(name)
        return tensor

    def read_slice(self, name: str, axis: int, span: slice) -> Tensor:
        """Through a brief mapping, since without one the library reads the whole tensor for each slice."""
        path = self._paths[name]
        with as_start_error(f"cannot read {name} from {path}"), safe_open(path, "pt") as file:
            whole: Tensor = file.get_tensor(name)
            return (whole[:, span] if axis else whole[span]).clone(memory_format=torch.contiguous_format)
