"""How the ranks of one model combine their results, through `torch.distributed`."""

import os
import socket
from datetime import timedelta
from pathlib import Path

from slotwise_kernels.deferred import Tensor, torch

# For one rank to wait for another. The replica's --stall-timeout ends a hang sooner.
_TIMEOUT = timedelta(minutes=10)


class Collectives:
    """One rank's end. Every rank must make the same calls, in the same order.

    Until `join`, a rank works alone, as if all had its values. So it can load and check its kernels, and
    fail at that, without leaving another waiting.
    """

    def __init__(self, rank: int, size: int, *, fixed_order: bool = False) -> None:
        self.rank, self.size, self._fixed_order = rank, size, fixed_order
        self._backend: str | None = None

    def join(self, rendezvous: Path, backend: str) -> None:
        """`backend` is "nccl" or "gloo". The ranks meet through a file, and listen on loopback only."""
        loopback = socket.if_indextoname(1)
        os.environ.update(
            GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_NET="Socket", NCCL_RAS_ENABLE="0"
        )
        torch.distributed.init_process_group(
            backend,
            store=torch.distributed.FileStore(str(rendezvous), self.size),  # type: ignore[attr-defined]
            rank=self.rank,
            world_size=self.size,
            timeout=_TIMEOUT,
            # With a device, NCCL connects and takes its memory now, before the pool is sized.
            device_id=torch.device("cuda", 0) if backend == "nccl" else None,
        )
        self._backend = backend

    def abort(self) -> None:
        """Release a call that waits for a dead rank. Any thread may call it; gloo notices by itself."""
        if self._backend == "nccl" and torch.distributed.group.WORLD is not None:
            torch.distributed.group.WORLD.abort()

    def leave(self) -> None:
        """Every CUDA graph with a collective must be gone by now."""
        if self._backend is not None:
            self.abort()  # an orderly end would wait for the other ranks
            torch.distributed.destroy_process_group()
        self._backend = None

    def sum(self, x: Tensor) -> Tensor:
        """The sum over all ranks, with the same bits on each. It may overwrite `x`."""
        if self._fixed_order and self.size > 2:  # a library's order depends on the size of the batch
            first, *others = self.gather(x)
            total: Tensor = first.float()
            for other in others:
                total += other
            return total.to(x.dtype)
        if self._backend is None:
            return x
        torch.distributed.all_reduce(carried := self._carried(x))
        return carried.to(x.device)

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first axis."""
        if self._backend is None:
            return x.repeat(self.size, *[1] * x.ndim)
        carried = self._carried(x)
        parts = carried.new_empty(self.size, *x.shape)
        torch.distributed.all_gather(list(parts), carried)
        return parts.to(x.device)

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with that of rank 0."""
        if self._backend is not None:
            torch.distributed.broadcast(carried := self._carried(x), 0)
            x.copy_(carried)

    def _carried(self, x: Tensor) -> Tensor:
        return (x.cpu() if self._backend == "gloo" else x).contiguous()
