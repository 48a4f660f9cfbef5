"""Tensors of the KServe protocol: as JSON, or in Triton's binary extension, which gRPC also uses."""

import math
import struct
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from model_runtime.errors import InvalidRequest
from serve_app.config.validation import JsonObject
from serve_app.dialects.fields import UncheckedItems, UncheckedValues
from serve_app.generation.workers import checked

HEADER_LENGTH = "inference-header-content-length"  # of the JSON that precedes the binary tensors
MAX_ELEMENTS = 2**20  # in all of a request's tensors

Datatype = Literal[
    "BYTES", "BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64",
    "FP16", "FP32", "FP64",
]  # fmt: skip
_LENGTH = struct.Struct("<I")


def _dtype(datatype: str) -> np.dtype[Any]:
    return np.dtype(datatype.lower().replace("fp", "float")).newbyteorder("<")


class InputTensor(JsonObject):
    name: str = Field(max_length=256)
    shape: list[Annotated[int, Field(ge=0, le=MAX_ELEMENTS)]] = Field(max_length=4)
    datatype: Datatype
    parameters: UncheckedValues[Any] = Field(default_factory=dict)
    data: UncheckedItems[Any] = Field(default_factory=list)

    @property
    def binary_bytes(self) -> int | None:
        size = self.parameters.get("binary_data_size")
        return size if type(size) is int and size >= 0 else None

    def elements(self, binary: bytes) -> list[Any]:
        """In row-major order. `binary` is this tensor's part of the body."""
        count = math.prod(self.shape)
        try:
            values = list(_flat(self.data)) if self.binary_bytes is None else self._decoded(binary, count)
        except (ValueError, struct.error):
            values = None
        if values is None or len(values) != count:
            raise InvalidRequest(
                f"`{self.name}` does not hold {count} values of the type {self.datatype}.", "inputs"
            )
        if self.datatype in ("FP16", "FP32") and count == 1 and type(values[0]) is float:
            # The shortest decimal, so that a tensor's 0.7 is the 0.7 of every other route.
            with np.errstate(over="ignore"):
                return [float(str(_dtype(self.datatype).type(values[0])))]
        return values

    def _decoded(self, binary: bytes, count: int) -> list[Any] | None:
        if len(binary) != self.binary_bytes:
            return None
        if self.datatype != "BYTES":
            values = np.frombuffer(binary, _dtype(self.datatype))
            return list(values.tolist()) if len(values) == count else None
        texts, end = [], 0
        for _ in checked(range(count)):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(binary, end)[0]
            texts.append(binary[start:end].decode())
        return texts if end == len(binary) else None


def _flat(data: list[Any]) -> Iterator[Any]:
    for item in checked(data):
        if isinstance(item, list):
            yield from _flat(item)
        else:
            yield item


def to_binary(datatype: str, values: list[Any]) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _dtype(datatype)).tobytes()
    encoded = (value if isinstance(value, bytes) else value.encode() for value in values)
    return b"".join(_LENGTH.pack(len(each)) + each for each in encoded)
