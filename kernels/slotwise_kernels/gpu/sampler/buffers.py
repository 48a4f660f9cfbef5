"""Pinned host memory that the sampler's kernel uses directly, and that is reused once it has finished."""

from collections import deque

import torch

MIN_BUFFER_BYTES = 2**16


class HostBuffer:
    """For one launch at a time. Without a GPU it is plain memory, and there is nothing to wait for."""

    def __init__(self, size_bytes: int, pinned: bool) -> None:
        self._pending: torch.cuda.Event | None = None
        self._event = torch.cuda.Event() if pinned else None
        self.words = torch.empty(size_bytes // 4, dtype=torch.int32, pin_memory=pinned)
        self.bytes = self.words.numpy().data.cast("B")
        self.address = self.words.data_ptr()

    def record(self, stream: torch.cuda.Stream | None) -> None:
        """The work launched on the stream so far uses this buffer."""
        if self._event is not None:
            self._event.record(stream)
        self._pending = self._event

    def is_free(self) -> bool:
        return self._pending is None or self._pending.query()

    def wait(self) -> None:
        if self._pending is not None:
            self._pending.synchronize()
        self._pending = None

    def __del__(self) -> None:
        self.wait()  # PyTorch does not know of the kernel's use, and would give the memory out again


class BufferPool:
    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._released: deque[HostBuffer] = deque()  # oldest first

    def acquire(self, size_bytes: int) -> HostBuffer:
        """A buffer that neither the host nor the device uses. Never waits; drops those that are too small."""
        while self._released and self._released[0].is_free():
            buffer = self._released.popleft()
            if len(buffer.bytes) >= size_bytes:
                return buffer
        return HostBuffer(max(1 << (size_bytes - 1).bit_length(), MIN_BUFFER_BYTES), self._pinned)

    def release(self, buffer: HostBuffer) -> None:
        """The host is done with it, though the device may not be."""
        self._released.append(buffer)
