"""The GGUF container: its metadata, and where its tensors lie.

The `gguf` library decodes the quantizations. Its reader is not used: it makes arrays for every string
of the vocabulary, which costs seconds at each start, and it keeps the whole file mapped.
"""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from model_runtime.errors import StartError
from model_runtime.models.files import as_start_error, gguf_paths

_SCALAR_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_SLAB_VALUES = 1 << 21  # decoded at a time, since decoding makes several copies
_LARGE_VALUES = 1 << 25


@dataclass(frozen=True, slots=True)
class GgufTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]  # rows first, as in PyTorch
    type: gguf.GGMLQuantizationType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.size // block_values * block_bytes

    def split(self) -> list["GgufTensor"]:
        """Along the first axis."""
        step = self.nbytes // self.shape[0]
        return [
            replace(self, offset=self.offset + i * step, shape=self.shape[1:]) for i in range(self.shape[0])
        ]

    def read_bytes(self) -> NDArray[np.uint8]:
        return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)

    def read_blocks(self) -> list[NDArray[np.uint8]]:
        """A matrix in runs of rows, each [rows, blocks, a block's bytes]."""
        blocks = self.read_bytes().reshape(self.shape[0], -1, gguf.GGML_QUANT_SIZES[self.type][1])
        step = max(1, _SLAB_VALUES // self.shape[-1])
        return [blocks[first : first + step] for first in range(0, len(blocks), step)]

    def read(self) -> NDArray[np.floating]:
        """Decoded to float32; or, to halve the peak for a large embedding, to float16, whose rounding
        is far below that of any quantization."""
        if self.type.name in ("F32", "F16"):
            return self.read_bytes().view("<f4" if self.type.name == "F32" else "<f2").reshape(self.shape)
        values = np.empty(self.shape, np.float16 if self.size > _LARGE_VALUES else np.float32)
        rows = values.reshape(-1, self.shape[-1])
        step = max(1, _SLAB_VALUES // self.shape[-1])
        for first in range(0, len(rows), step):
            slab = rows[first : first + step]
            part = replace(self, offset=self.offset + first * (self.nbytes // len(rows)), shape=slab.shape)
            slab[:] = gguf.dequantize(part.read_bytes().reshape(len(slab), -1), self.type)
        return values


@dataclass(frozen=True, slots=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_gguf(path: Path) -> GgufFile:
    """Read the header, and that of each other file of a split model."""
    whole = GgufFile({}, {})
    for part in reversed(gguf_paths(path)):
        with as_start_error(f"{part} is truncated or damaged"), part.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StartError(f"{part} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                _read_header(part, _Cursor(data), whole)
    return whole


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.size, self.position = data, len(data), 4

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > self.size:
            raise ValueError("it ends within its header")
        return self._data[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def values(self, value_type: int, count: int) -> list[Any]:
        if code := _SCALAR_CODES.get(value_type):
            data = self.take(count * struct.calcsize(code))
            return list(struct.unpack(f"<{count}{code}", data))
        if value_type == gguf.GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if value_type == gguf.GGUFValueType.ARRAY:
            return [self.values(self.integer(4), self.integer(8)) for _ in range(count)]
        raise ValueError(f"its header has a value of the unknown type {value_type}")


def _read_header(path: Path, cursor: _Cursor, into: GgufFile) -> None:
    if (version := cursor.integer(4)) not in (2, 3):
        raise StartError(f"{path} has GGUF version {version}; little-endian versions 2 and 3 are supported")
    num_tensors, num_keys = cursor.integer(8), cursor.integer(8)
    metadata = {cursor.string(): cursor.values(cursor.integer(4), 1)[0] for _ in range(num_keys)}
    into.metadata.update(metadata)
    entries = [
        (
            cursor.string(),
            cursor.values(gguf.GGUFValueType.UINT64, cursor.integer(4)),
            cursor.integer(4),
            cursor.integer(8),
        )
        for _ in range(num_tensors)
    ]
    data_start = cursor.position + -cursor.position % metadata.get(
        "general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT
    )
    for name, dimensions, type_number, offset in entries:
        tensor = GgufTensor(
            path, data_start + offset, tuple(reversed(dimensions)), _decodable(name, type_number)
        )
        if not tensor.size or tensor.shape[-1] % gguf.GGML_QUANT_SIZES[tensor.type][0]:
            raise ValueError(f"the rows of {name} are not whole {tensor.type.name} blocks")
        if (end := tensor.offset + tensor.nbytes) > cursor.size:
            raise ValueError(f"it has {cursor.size:,} bytes, and {name} ends at {end:,}")
        into.tensors[name] = tensor


@cache
def _can_decode(type_number: int) -> bool:
    try:
        tensor_type = gguf.GGMLQuantizationType(type_number)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[tensor_type][1]), np.uint8), tensor_type)
    except (ValueError, NotImplementedError):
        return False
    return True


def _decodable(name: str, type_number: int) -> gguf.GGMLQuantizationType:
    if not _can_decode(type_number):
        known = {each.value: each.name for each in gguf.GGMLQuantizationType}
        raise StartError(
            f"the tensor {name} has the type {known.get(type_number, type_number)}, which gguf cannot decode"
        )
    return gguf.GGMLQuantizationType(type_number)
