"""A group of ranks as one `Decoder`. This process is rank 0, which plans and samples."""

import contextlib
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from model_runtime.models.loading import Checkpoint
from model_runtime.parallel.channel import Channel
from model_runtime.parallel.processes import Followers
from model_runtime.parallel.rank import GroupPlan, Rank
from model_runtime.parallel.weights import cut_adapter
from slotwise_kernels.backend import BackendError, Step
from slotwise_kernels.batch import Chunk, PoolPart
from slotwise_kernels.layers.spec import Adapter
from slotwise_kernels.layers.splitting import cuts, split
from slotwise_kernels.progress import Progress, no_progress
from slotwise_kernels.sampling import Draw

T = TypeVar("T")


class GroupDecoder:
    """Implements `backend.Decoder`. Sizes are sums over the ranks, and a block has one id on all."""

    def __init__(
        self,
        plan: GroupPlan,
        checkpoint: Checkpoint,
        environments: Sequence[Mapping[str, str]],
        progress: Progress = no_progress,
    ) -> None:
        """`environments` has the variables of ranks 1 and up, such as which GPU is theirs."""
        self.ranks, self._own = plan.size, Rank()
        part = split(checkpoint.spec, plan.size)
        self._cuts = [cuts(checkpoint.spec, part, rank) for rank in range(plan.size)]
        self._followers = Followers(on_failure=self._abort)
        self._copying = threading.Lock()
        try:
            self._followers.start(environments)
            with self._talking():
                for rank, follower in enumerate(self._followers, 1):
                    follower.steps.send(("load_again", (plan, rank, checkpoint.reopen)))
                self._own.load(plan, 0, checkpoint, progress)
                for follower in self._followers:
                    follower.steps.receive()
            with tempfile.TemporaryDirectory() as folder:
                self._on_all(Rank.join, Path(folder, "rendezvous"))
        except BaseException:
            self.close()
            raise
        own = self._own.decoder
        own.announce = self._announce
        self.overlaps, self.weight_bytes = own.overlaps, plan.size * own.weight_bytes
        self.block_bytes, self.state_bytes = plan.size * own.block_bytes, plan.size * own.state_bytes
        self.sliding_block_bytes = plan.size * own.sliding_block_bytes

    @property
    def failure(self) -> str | None:
        """Set once a rank has ended. Any thread may read it."""
        return self._followers.failure

    def free_bytes(self) -> int:
        return self.ranks * min(self._on_all(Rank.free_bytes))

    def allocate(self, num_blocks: int, num_sliding_blocks: int | None = None, num_states: int = 0) -> None:
        self._on_all(Rank.allocate, num_blocks, num_sliding_blocks, num_states)

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> Step:
        return self._own.decoder.launch(chunks, draws)

    def read_entry(self, parts: Sequence[PoolPart], entry: int) -> NDArray[np.uint8]:
        """Rank 0 goes first, here and in `write_entry`: once its steps are done, so are all writes."""
        own = self._own.read_entry(parts, entry)
        return np.concatenate([own, *self._copy("read_entry", [(parts, entry)] * (self.ranks - 1))])

    def write_entry(self, parts: Sequence[PoolPart], entry: int, content: NDArray[np.uint8]) -> None:
        own, *others = np.split(content, self.ranks)
        self._own.write_entry(parts, entry, own)
        self._copy("write_entry", [(parts, entry, other) for other in others])

    def prepare_adapter(self, adapter: Adapter) -> Adapter:
        """Hands each rank its part, for the next `add_adapter`."""
        own, *others = (cut_adapter(adapter, each) for each in self._cuts)
        self._own.stage_adapter(own)
        self._copy("stage_adapter", [(other,) for other in others])
        return own

    def add_adapter(self, name: str, adapter: Adapter) -> int:
        """Returns the bytes that one rank holds."""
        try:
            return max(self._on_all(Rank.add_adapter, name))
        except BackendError:
            self.remove_adapter(name)  # from the ranks that had room
            raise

    def remove_adapter(self, name: str) -> None:
        self._on_all(Rank.remove_adapter, name)

    def close(self) -> None:
        self._followers.close()
        if hasattr(self._own, "decoder"):
            self._own.decoder.close()
            self._own.collectives.leave()

    def _announce(self, step: object) -> None:
        message = pickle.dumps(("follow", (step,)))
        for follower in self._followers:
            follower.steps.send_pickled(message)

    def _on_all(self, method: Callable[..., T], *arguments: object) -> list[T]:
        """Call it on all ranks at once, since it may use collectives. Raises any rank's BackendError."""
        channels = [follower.steps for follower in self._followers]
        with self._talking():
            for channel in channels:
                channel.send((method.__name__, arguments))
            return _results([lambda: method(self._own, *arguments), *(each.receive for each in channels)])

    def _copy(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        """Call it on the other ranks, beside their steps."""
        channels: list[Channel] = [follower.copies for follower in self._followers]
        with self._copying, self._talking():
            for channel, own in zip(channels, arguments, strict=True):
                channel.send((method, own))
            return _results([channel.receive for channel in channels])

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            raise BackendError(f"{self.failure or 'a rank has ended'}; the log may tell why") from error

    def _abort(self) -> None:
        if hasattr(self._own, "collectives"):
            self._own.collectives.abort()


def _results(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Makes every call even after a refusal, so that no reply is left unread."""
    results, refusal = [], None
    for call in calls:
        try:
            results.append(call())
        except BackendError as error:
            refusal = refusal or error
    if refusal:
        raise refusal
    return results
