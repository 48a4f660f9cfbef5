"""An architecture's keys in a GGUF file, with a note of which have been read."""

from collections.abc import Mapping
from typing import Any

from model_runtime.errors import StartError
from model_runtime.models.gguf.file import GgufFile

# Keys that can be ignored: notes, and sizes that follow from the tensors' shapes.
_REDUNDANT = ("vocab_size", "attention.value_length", "tensor_data_layout", "rope.scaling.finetuned")


class Keys:
    """Named without the architecture's prefix. A key that nothing reads would be a silent error."""

    def __init__(self, file: GgufFile) -> None:
        self.tensors = file.tensors
        self._prefix = prefix = file.metadata["general.architecture"] + "."
        self._values = {
            key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)
        }
        self._read = set(_REDUNDANT)
        # Layers that draft further tokens come last, and are counted with the others.
        self.num_layers: int = self["block_count"] - self.get("nextn_predict_layers", 0)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(self._prefix + key)
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        """The value that all layers have."""
        self._read.add(key)
        value = self._values.get(key, default)
        if not isinstance(value, list):
            return value
        if len(set(value[: self.num_layers])) != 1:
            raise self.unsupported(f"{key} with a value for each layer")
        return value[0]

    def by_layer(self, key: str) -> list[Any]:
        self._read.add(key)
        value = self._values.get(key)
        return value[: self.num_layers] if isinstance(value, list) else [self[key]] * self.num_layers

    def named(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Those of these keys that the file has, each under its new name."""
        return {name: self[key] for key, name in names.items() if key in self}

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def has_tensor(self, name: str) -> bool:
        """Whether any layer has it."""
        return any(f"blk.{number}.{name}" in self.tensors for number in range(self.num_layers))

    def unsupported(self, what: str) -> StartError:
        return StartError(f"the GGUF key {self._prefix}{what} is not supported")

    def refuse_unread(self) -> None:
        for key, value in self._values.items():
            if value and key not in self._read:
                raise self.unsupported(key)
