"""The fused GPU sampler: one launch for any mix of chains.

The kernel writes its results straight into pinned host memory, and reads a small table from there too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.gpu.language import ceil_div
from slotwise_kernels.gpu.sampler.buffers import BufferPool, HostBuffer
from slotwise_kernels.gpu.sampler.candidates import BLOCK, WARPS
from slotwise_kernels.gpu.sampler.kernel import sample_rows
from slotwise_kernels.sampling import Draw, Drawn
from slotwise_kernels.sampling_table import pack_draws, unpack_results

MAX_PROGRAMS = 128  # about one for each multiprocessor; each needs 16 bytes of scratch for a token
# A table with more bytes for each row, as masks and long lists of edits give, is first copied to the device.
MAX_UNCOPIED_ROW_BYTES = 1024


@dataclass(slots=True)
class Sampled:
    """A launched batch of draws. It keeps its buffer while it lives, so later launches leave it valid."""

    tokens: Tensor  # int64 [rows], on the device; 0 for a draw that failed
    _draws: Sequence[Draw]
    _results: NDArray[np.float64]  # in `_buffer`
    _buffer: HostBuffer
    _pool: BufferPool

    def result(self) -> list[Drawn]:
        self._buffer.wait()
        return unpack_results(self._results, self._draws)

    def __del__(self) -> None:
        self._pool.release(self._buffer)


class GpuSampler:
    """Launches must share one stream, since they share the scratch memory."""

    def __init__(self, vocab_size: int, max_rows: int, device: torch.device | str) -> None:
        assert vocab_size > 1
        self.vocab_size, self._device = vocab_size, torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        self._programs = min(max_rows, MAX_PROGRAMS)
        self._room = room = ceil_div(vocab_size, BLOCK.value) * BLOCK.value
        self._scratch = torch.empty(self._programs, 4 * room + room // 32, dtype=torch.float32, device=device)
        self._pool = BufferPool(pinned=self._on_gpu)
        self._compiled: dict[tuple[int, int], Any] = {}  # by the logits' alignment and stride

    def launch(self, logits: Tensor, draws: Sequence[Draw], tokens: Tensor | None = None) -> Sampled:
        """Sample the first rows of `logits` [rows, vocab], which stay as they are. Never waits.

        The drawn tokens go to the start of `tokens`, int64 on the device, or else to a new tensor.
        """
        rows = len(draws)
        assert logits.dtype == torch.float32 and logits.stride(1) == 1
        assert logits.shape[0] >= rows and logits.shape[1] == self.vocab_size
        if tokens is None:
            tokens = torch.empty(rows, dtype=torch.int64, device=self._device)
        assert tokens.dtype == torch.int64 and tokens.numel() >= rows
        table, columns = pack_draws(draws)
        buffer = self._pool.acquire(len(table) + 8 * rows * columns)
        buffer.bytes[: len(table)] = table
        if rows:
            self._launch(buffer, len(table), logits, tokens, rows, columns)
        results = np.ndarray((rows, columns), np.float64, buffer.bytes, len(table))
        return Sampled(tokens, draws, results, buffer, self._pool)

    def _launch(
        self, buffer: HostBuffer, table_bytes: int, logits: Tensor, tokens: Tensor, rows: int, columns: int
    ) -> None:
        """Triton's own launch binds and specializes every argument anew, so only the first uses it."""
        grid, address, stride = (min(rows, self._programs), 1, 1), logits.data_ptr(), logits.stride(0)
        sizes = rows, self.vocab_size, stride, columns, self._room
        stream = torch.cuda.current_stream(self._device) if self._on_gpu else None
        table = buffer.words
        if table_bytes > rows * MAX_UNCOPIED_ROW_BYTES:
            table = table[: table_bytes // 4].to(self._device, non_blocking=True)
        compiled = self._compiled.get((address % 16, stride))
        if compiled is not None and stream is not None:
            pointers = table.data_ptr(), address, buffer.address + table_bytes, tokens.data_ptr()
            compiled[grid](*pointers, self._scratch.data_ptr(), *sizes, stream=stream.cuda_stream)
        else:
            results = buffer.words[table_bytes // 4 :].view(torch.float64)
            with np.errstate(all="ignore"):  # for the interpreter: the kernel counts on infinities
                self._compiled[address % 16, stride] = sample_rows[grid](
                    table, logits, results, tokens, self._scratch, *sizes, num_warps=WARPS
                )
        buffer.record(stream)


def variants() -> list[list[Draw]]:
    """Batches that, once launched, leave nothing to compile. The chain is data, so one is enough."""
    return [[Draw(seed=0, choice=0, position=0)]]
