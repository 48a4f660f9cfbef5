"""Runs an encoder's layers on the CPU kernels, in float32: many sequences in one step, without padding."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.batch import AHEAD, BLOCK_TOKENS, EMBEDDING, PICTURE_FIELDS, Chunk, ChunkPictures
from slotwise_kernels.cpu.decoder import CpuDecoder
from slotwise_kernels.layers.spec import DecoderSpec, Weights

Rows = NDArray[np.float32]  # [tokens, hidden]

_STEP_TOKENS = 1024


class CpuEncoder:
    """Each sequence goes in as a picture would: as embeddings, whose rows see each other both ways.

    A sequence's result does not depend on the others.
    """

    def __init__(self, spec: DecoderSpec, weights: Weights, threads: int) -> None:
        self._blocks = -(-max(_STEP_TOKENS, spec.trained_tokens) // BLOCK_TOKENS)
        options = DecoderOptions("fp32", self._blocks * BLOCK_TOKENS, max_step_outputs=0, threads=threads)
        self._layers = CpuDecoder(spec, weights, options)
        self._layers.allocate(self._blocks)

    def encode(self, sequences: Sequence[Rows]) -> list[Rows]:
        """The last layer's states, from the embeddings."""
        results: list[Rows] = []
        for chunks in self._steps(sequences):
            ends = np.cumsum([len(chunk.token_ids) for chunk in chunks])
            self._layers.launch(chunks, ())
            results += np.split(self._layers.last_states(int(ends[-1])), ends[:-1])
        return results

    def close(self) -> None:
        self._layers.close()

    def _steps(self, sequences: Sequence[Rows]) -> Iterator[list[Chunk]]:
        chunks, used = list[Chunk](), 0
        for rows in sequences:
            blocks = -(-len(rows) // BLOCK_TOKENS)
            if chunks and used + blocks > self._blocks:
                yield chunks
                chunks, used = [], 0
            table = np.zeros((len(rows), PICTURE_FIELDS), np.int32)
            table[:, EMBEDDING] = np.arange(len(rows))
            table[:, AHEAD] = table[::-1, EMBEDDING]
            pictures = ChunkPictures(table, rows[:, None], "all")
            chunks.append(Chunk([0] * len(rows), 0, list(range(used, used + blocks)), pictures=pictures))
            used += blocks
        if chunks:
            yield chunks
