"""The fused GPU sampler: one copy to the device, one launch and one copy back, for any mix of chains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slotwise_kernels.gpu.sampler_kernel import sample_rows
from slotwise_kernels.sampling import Draw, Drawn
from slotwise_kernels.sampling_table import pack_draws, unpack_results

MAX_PROGRAMS = 128  # about one for each multiprocessor; each needs 12 bytes of scratch for a token
MAX_BLOCK, MIN_BLOCK = 4096, 256
ENTRIES_PER_WARP = 256


@dataclass(frozen=True, slots=True)
class Sampled:
    """A launched batch of draws. It owns its memory, so later launches leave it valid."""

    tokens: Tensor  # int64 [rows], on the device; 0 for a draw that failed
    _draws: Sequence[Draw]
    _results: Tensor  # on the host, once `_copied` has passed
    _copied: torch.cuda.Event | None

    def result(self) -> list[Drawn]:
        if self._copied is not None:
            self._copied.synchronize()
        return unpack_results(self._results.numpy(), self._draws)


class GpuSampler:
    """Launches must share one stream, since they share the scratch memory."""

    def __init__(self, vocab_size: int, max_rows: int, device: torch.device | str) -> None:
        assert vocab_size > 1
        self.vocab_size, self._device = vocab_size, torch.device(device)
        self._block = min(max(1 << (vocab_size - 1).bit_length(), MIN_BLOCK), MAX_BLOCK)
        room = (-(-vocab_size // self._block) + 1) * self._block
        programs = min(max_rows, MAX_PROGRAMS)
        self._scratch = torch.empty((programs, 3, room), dtype=torch.float32, device=device)
        self.scratch_bytes = self._scratch.nbytes

    def launch(self, logits: Tensor, draws: Sequence[Draw], tokens: Tensor | None = None) -> Sampled:
        """Sample the first rows of `logits` [rows, vocab], which stay as they are. Never waits.

        The drawn tokens go to the start of `tokens`, int64 on the device, or else to a new tensor.
        """
        rows, on_gpu = len(draws), self._device.type == "cuda"
        assert logits.dtype == torch.float32 and logits.stride(1) == 1
        assert len(logits) >= rows and logits.shape[1] == self.vocab_size
        packed, columns = pack_draws(draws)
        if tokens is None:
            tokens = torch.empty(rows, dtype=torch.int64, device=self._device)
        assert len(tokens) >= rows
        on_host = torch.empty((rows, columns), dtype=torch.float64, pin_memory=on_gpu)
        if not rows:
            return Sampled(tokens, draws, on_host, None)

        staged = torch.empty(len(packed) // 4, dtype=torch.int32, pin_memory=on_gpu)
        staged.numpy()[:] = np.frombuffer(packed, np.int32)
        results = torch.empty((rows, columns), dtype=torch.float64, device=self._device)
        programs, _, room = self._scratch.shape
        with np.errstate(all="ignore"):  # for the interpreter: the kernel counts on infinities
            sample_rows[(min(rows, programs),)](
                staged.to(self._device, non_blocking=True),
                logits,
                results,
                tokens,
                self._scratch,
                rows,
                self.vocab_size,
                logits.stride(0),
                columns,
                room,
                BLOCK=self._block,
                num_warps=self._block // ENTRIES_PER_WARP,
            )
        on_host.copy_(results, non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event() if on_gpu else None
        return Sampled(tokens, draws, on_host, copied)


def variants() -> list[list[Draw]]:
    """Batches that, once launched, leave nothing to compile. The chain is data, so one is enough."""
    return [[Draw(seed=0, choice=0, position=0)]]
