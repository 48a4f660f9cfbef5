"""Ranks as threads of this process, which start far sooner than processes."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from model_runtime.models.loading import open_checkpoint
from model_runtime.parallel.weights import RankWeights, cut_adapter
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.layers.collectives import Collectives
from slotwise_kernels.layers.splitting import cuts, split
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.decoders import NUM_BLOCKS, NUM_STATES


class ThreadCollectives(Collectives):
    def __init__(self, rank, board, barrier):
        super().__init__(rank, len(board))
        self._board, self._barrier = board, barrier

    def gather(self, x):
        self._board[self.rank] = x
        self._barrier.wait()
        parts = torch.stack(self._board)
        self._barrier.wait()
        return parts

    def sum(self, x):
        return self.gather(x).sum(0)


class ThreadGroup:
    """Enough of a `Decoder` for `tests.decoders.run_together`."""

    def __init__(self, path, size, weights="fp32"):
        whole = open_checkpoint(path).spec
        part, board, self._barrier = split(whole, size), [None] * size, threading.Barrier(size)
        self._cuts, self.ranks = [cuts(whole, part, rank) for rank in range(size)], []
        for rank in range(size):
            own = RankWeights(open_checkpoint(path).weights, whole, part, rank)
            options = DecoderOptions(weights, collectives=ThreadCollectives(rank, board, self._barrier))
            self.ranks.append(ReferenceDecoder(part, own, options))
            self.ranks[-1].allocate(NUM_BLOCKS, num_states=NUM_STATES)

    def add_adapter(self, name, adapter):
        for decoder, own in zip(self.ranks, self._cuts, strict=True):
            decoder.add_adapter(name, pickle.loads(pickle.dumps(cut_adapter(adapter, own))))

    def launch(self, chunks, draws):
        def run(decoder):
            try:
                return decoder.launch(chunks, draws)
            except Exception:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(len(self.ranks)) as pool:
            return next(iter(list(pool.map(run, self.ranks))))
