"""The buffers that hold a step's activations."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.formats import GROUP, PANEL, round_up


def aligned_zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Starts on a cache line. Memory is only taken as it is touched."""
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -r.address_of(raw) % 64
    return raw[start : start + size].view(dtype)


class Rows:
    """A buffer, and its ROWS record."""

    def __init__(self, count: int, width: int, group_bytes: int = 0) -> None:
        """With `group_bytes`, it has a quantized copy, in the groups of that size from `formats`."""
        self.width, self.groups = width, round_up(width, GROUP) // GROUP
        # One vector more than the groups, which lets kernels run past a row's end.
        self.values = aligned_zeros(count * (self.groups * GROUP + PANEL), np.float32).reshape(count, -1)
        self._quantized = aligned_zeros(count * self.groups * group_bytes, np.uint8)
        self._record = r.make(
            r.ROWS,
            values=r.address_of(self.values),
            stride_bytes=self.values.strides[0],
            width=width,
            groups=self.groups,
            quantized=r.address_of(self._quantized) if group_bytes else 0,
            group_bytes=group_bytes,
        )
        self._views: dict[tuple[int, int], NDArray[np.void]] = {}
        self.address = r.address_of(self._record)
        self.size_bytes = self.values.nbytes + self._quantized.nbytes

    def columns(self, first: int, width: int) -> int:
        """The address of a ROWS record for reading some columns. What lies beyond them is not zero."""
        values, stride = r.address_of(self.values) + 4 * first, self.values.strides[0]
        view = r.make(r.ROWS, values=values, stride_bytes=stride, width=width)
        return r.address_of(self._views.setdefault((first, width), view))
