"""Takes chunks to logits without waiting for the device: one copy, one graph replay, and the head."""

from array import array
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from slotwise_kernels.batch import PICTURE_FIELDS, Chunk
from slotwise_kernels.gpu import step as packing
from slotwise_kernels.gpu.device import Device, Forward
from slotwise_kernels.gpu.layout import GpuStep, StepLayout
from slotwise_kernels.gpu.step import PackedStep, StepPacker, StepShape, bucket_sizes
from slotwise_kernels.layers.model import TorchModel
from slotwise_kernels.progress import Progress

# Each takes some of the driver's memory. Adapters and Self-Extend together allow for over 500 shapes.
MAX_GRAPHS = 256
# Capturing holds up every stream, and one tenant's adapters can bring a new shape in each step.
STEPS_BETWEEN_CAPTURES = 64


class Runner:
    """One KV pool, its block tables, and the graphs that have their addresses built in."""

    def __init__(
        self,
        model: TorchModel[GpuStep],
        pool: Sequence[Tensor],
        layout: StepLayout,
        device: Device,
        max_tokens: int,
    ) -> None:
        self.model, self._pool, self._layout, self._device = model, pool, layout, device
        layout.reserve_embeddings(max_tokens)
        self._packer = StepPacker(bucket_sizes(max_tokens), layout.contents)
        self._tables = layout.new_tables(packing.TABLE_ENTRIES)
        token_words = (
            3 + PICTURE_FIELDS + packing.CHUNK_WORDS + packing.ADAPTER_TILE_WORDS
        )  # its id, and two state words
        words = packing.HEADER_WORDS + (max_tokens + 1) * token_words + self._tables.numel()
        self._input = self._tables.new_empty(words)
        # Shared, since each graph would otherwise keep a result of its own.
        self._outputs = self._tables.new_empty(layout.max_outputs, model.spec.hidden_size, dtype=layout.dtype)
        self._graphs: dict[StepShape, Forward] = {}
        self._steps_until_capture = 0

    def capture(self, progress: Progress) -> None:
        """Capture the graph of every shape that needs no adapters, Self-Extend or pictures."""
        shapes = self._packer.plain_shapes()  # largest first, so that the others fit in its memory
        for done, shape in enumerate(shapes, 1):
            self._graph(shape)
            progress("capturing graphs", done, len(shapes))

    def close(self) -> None:
        """The graphs refer back to this runner, so without this the pool would wait for the collector."""
        self._graphs.clear()

    def logits(self, chunks: Sequence[Chunk], adapter_addresses: Mapping[str, int], graph: bool) -> Tensor:
        return self.run(self.pack(chunks, adapter_addresses), graph)

    def pack(self, chunks: Sequence[Chunk], adapter_addresses: Mapping[str, int]) -> PackedStep:
        """The result must be run, and before the next."""
        return self._packer.pack(chunks, adapter_addresses)

    def run(self, step: PackedStep, graph: bool) -> Tensor:
        """float32 [outputs, vocab], which no later step overwrites.

        A shape's graph is captured when it is first needed. Without `graph` the same kernels are launched
        one by one, on the same padding, so the result is the same.
        """
        shape, outputs, table_entries, data, embeddings = step
        if embeddings is not None:
            self._layout.embeddings[: len(embeddings)].copy_(
                self._device.stage_floats(embeddings), non_blocking=True
            )
        if table_entries > packing.TABLE_ENTRIES:
            packed = self._device.stage(data).to(self._input.device, non_blocking=True)
            hidden = self._forward(shape, packed, self._layout.new_tables(table_entries))
        else:
            replay = self._graph(shape) if graph and self._may_replay(shape) else None
            self._send(data)
            hidden = replay() if replay else self._forward(shape, self._input, self._tables)
        if not outputs:
            return hidden.new_empty(0, self.model.spec.vocab_size, dtype=torch.float32)
        # The head stays outside the graphs: it is spared the padding, and no graph holds logits.
        return self.model.logits(hidden[:outputs])

    def copy_states(self, outputs: int) -> Tensor:
        """The last step's final states."""
        return self._outputs[:outputs].clone()

    def _may_replay(self, shape: StepShape) -> bool:
        """Whether this step's graph exists, or may be captured now."""
        self._steps_until_capture -= 1
        if shape in self._graphs:
            return True
        if len(self._graphs) >= MAX_GRAPHS:
            return False
        if shape.adapter_tiles or shape.self_extend or shape.pictures:
            if self._steps_until_capture > 0:
                return False
            self._steps_until_capture = STEPS_BETWEEN_CAPTURES
        return True

    def _send(self, data: "array[int]") -> None:
        self._input[: len(data)].copy_(self._device.stage(data), non_blocking=True)

    def _graph(self, shape: StepShape) -> Forward:
        """Capturing overwrites the input."""
        if shape not in self._graphs:
            # The warm-up before a capture runs the step. A real one would advance recurrent states twice.
            self._send(self._packer.pack_padding(shape))
            forward = partial(self._forward, shape, self._input, self._tables)
            self._graphs[shape] = self._device.capture(forward)
        return self._graphs[shape]

    def _forward(self, shape: StepShape, packed: Tensor, tables: Tensor) -> Tensor:
        """The final states of the step's outputs."""
        step = self._layout.expand(shape, packed, tables)
        if self.model.collectives:  # only rank 0 has the tokens that the step before drew
            self.model.collectives.broadcast(step.token_ids)
        outputs = self._outputs[: len(step.output_rows)]
        return torch.index_select(self.model.forward(step, self._pool), 0, step.output_rows, out=outputs)
