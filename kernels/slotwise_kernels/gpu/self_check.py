"""What a replica runs before it serves: steps that compile every kernel variant, and check each one."""

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from slotwise_kernels.backend import BackendError, DecoderOptions
from slotwise_kernels.batch import (
    AHEAD,
    BLOCK_TOKENS,
    EMBEDDING,
    NO_STATE,
    PICTURE_FIELDS,
    Chunk,
    ChunkPictures,
)
from slotwise_kernels.gpu.checked_ops import CheckedOps, Report, relative_error
from slotwise_kernels.gpu.device import Device
from slotwise_kernels.gpu.language import ceil_div
from slotwise_kernels.gpu.layout import GpuStep, StepLayout
from slotwise_kernels.gpu.lora import upload_adapter
from slotwise_kernels.gpu.matmul import activation_type
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.runner import Runner
from slotwise_kernels.gpu.step import DECODE_CHUNK_TOKENS
from slotwise_kernels.layers.model import TorchModel
from slotwise_kernels.layers.ops import FP8
from slotwise_kernels.layers.pool import PoolSize, cache_layout
from slotwise_kernels.layers.spec import ADAPTABLE, Adapter, DecoderSpec, PictureSpec

# Of `relative_error`: several times what rounding causes, and far below what a wrong kernel does.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 4e-2}

_ADAPTER = "self-check"
PAST_BLOCKS = 24  # of random keys and values, from which every chunk's past is drawn
_LONGEST_CHUNK = 200  # the reference holds a chunk's scores in full
_GRAPH_PROMPT_TOKENS = 40


def cache_type(options: DecoderOptions) -> torch.dtype:
    return FP8 if options.small_cache else activation_type(options.weights)


def refuse_mismatch(dtype: torch.dtype) -> Report:
    def report(name: str, error: float) -> None:
        if error > TOLERANCE[dtype]:
            raise BackendError(
                f"the self-check failed: on this GPU the {name} kernel differs from its reference by "
                f"{error:.2g}, where {TOLERANCE[dtype]:g} is allowed; try other releases of PyTorch and "
                "Triton, or use --kernels cpu"
            )

    return report


class Rehearsal:
    """Runs made-up steps on a small pool of its own, which all layers with one shape of cache share."""

    def __init__(
        self, model: TorchModel[GpuStep], ops: GpuOps, options: DecoderOptions, device: Device
    ) -> None:
        self._model, self._ops, self._options, self._device = model, ops, options, device
        self._random = random.Random(0)
        spec, where = model.spec, device.torch_device
        self._dtype = activation_type(options.weights)
        self._layout = StepLayout(spec, self._dtype, ops.tiles, options.max_step_outputs, where)
        self._adapter = _random_adapter(spec, self._dtype)
        self._held = upload_adapter(self._adapter, spec.num_layers, self._dtype, where)

    def steps(self, context: int = 1100) -> Iterator[list[Chunk]]:
        """Steps of every size class that has a tile, decoding and mixed, with and without Self-Extend.

        `context` is the longest; by default it is long enough for both of attention's tiles to split it.
        """
        most = self._options.max_step_tokens
        sizes = [1, 3, *(2**power - 1 for power in range(4, most.bit_length())), most]
        for index, tokens in enumerate(size for size in sizes if size <= most):
            yield self._step(tokens, context, self_extend=index % 2 == 0)
        if pictures := self._model.spec.pictures:
            yield self._with_pictures(self._step(most, context, self_extend=False), pictures)
        yield self._step(most, context, self_extend=False)
        yield self._step(most, context, self_extend=True)

    def run(self, chunks: Sequence[Chunk], report: Report | None = None) -> Tensor:
        """The step's logits. With `report`, each kernel is compared with its reference."""
        model, where = self._model, self._device.torch_device
        blocks = 1 + max(max(chunk.blocks) for chunk in chunks)
        states = 1 + max((entry for chunk in chunks for _, entry in chunk.state_targets), default=0)
        size, generator = PoolSize(blocks, blocks, states), torch.Generator(where).manual_seed(0)
        layouts = [
            cache_layout(model.spec, layer, size, cache_type(self._options)) for layer in model.spec.layers
        ]
        caches = {
            (shape, dtype): torch.randn(shape, generator=generator, device=where).to(dtype)
            for shape, dtype in dict.fromkeys(layouts)
        }
        pool = [caches[layout] for layout in layouts]
        if report is not None:
            adapters = {_ADAPTER: self._adapter}
            model = model.with_ops(CheckedOps(self._ops, model.spec, chunks, adapters, where, report))
        runner = Runner(model, pool, self._layout, self._device, self._options.max_step_tokens)
        return runner.logits(chunks, {_ADAPTER: self._held.directory.data_ptr()}, graph=False)

    def _with_pictures(self, chunks: list[Chunk], spec: PictureSpec) -> list[Chunk]:
        """Each chunk becomes one picture."""
        generator = np.random.default_rng(0)
        for chunk in chunks:
            rows = np.arange(len(chunk.token_ids))
            table = generator.integers(-40, 40, (len(rows), PICTURE_FIELDS), np.int32)
            table[:, AHEAD], table[:, EMBEDDING] = rows[::-1], rows
            embeddings = generator.standard_normal(
                (len(rows), spec.levels, self._model.spec.hidden_size), np.float32
            )
            chunk.pictures = ChunkPictures(table, embeddings, spec.both_ways)
        return chunks

    def _step(self, tokens: int, context: int, self_extend: bool) -> list[Chunk]:
        """A few decoding chunks, then prompts. The chunks take turns at a shift, an adapter and no past."""
        # Where the step can hold a chunk that takes the prefill tile, it does.
        decoding = min(tokens if tokens <= DECODE_CHUNK_TOKENS else tokens - DECODE_CHUNK_TOKENS - 1, 4)
        full, rest = divmod(tokens - decoding, _LONGEST_CHUNK)
        lengths = [1] * decoding + [_LONGEST_CHUNK] * full + [rest] * (rest > 0)
        unused_blocks, outputs_left = itertools.count(PAST_BLOCKS), self._options.max_step_outputs
        chunks = []
        for index, length in enumerate(lengths):
            n_keep, dropped = (21, 96) if index % 3 == 0 else (0, 0)
            start = (context + 21 + dropped, context // 3, 0)[index % 3]
            gap = max((n_keep + dropped) // BLOCK_TOKENS - ceil_div(n_keep, BLOCK_TOKENS), 0)
            blocks = self._random.choices(range(PAST_BLOCKS), k=start // BLOCK_TOKENS - gap)
            blocks += itertools.islice(unused_blocks, ceil_div(start % BLOCK_TOKENS + length, BLOCK_TOKENS))
            token_ids = self._random.choices(range(self._model.spec.vocab_size), k=length)
            outputs = min(length, outputs_left)
            outputs_left -= outputs
            group, neighbours = (4, 40) if self_extend and index % 4 == 0 else (1, 0)
            adapter = _ADAPTER if index % 2 or len(lengths) == 1 else None
            chunk = Chunk(token_ids, start, blocks, outputs, n_keep, dropped, gap, group, neighbours, adapter)
            chunk.sliding_blocks = [PAST_BLOCKS - 1 - b if b < PAST_BLOCKS else b for b in blocks]
            # A chunk updates its state in place, and a prompt also saves the state after its first token.
            chunk.state_source = 2 * index if start else NO_STATE
            chunk.state_targets = [*[(0, 2 * index + 1)] * (length > 1), (length - 1, 2 * index)]
            chunks.append(chunk)
        return chunks


def check_graphs(runner: Runner, size: PoolSize, dtype: torch.dtype, max_tokens: int) -> None:
    """Run a short prompt and one more token by graph replay, and again by direct launches."""
    num_blocks = min(count for count in (size.blocks, size.sliding_blocks) if count)
    tokens = min(_GRAPH_PROMPT_TOKENS, max_tokens, num_blocks * BLOCK_TOKENS - 1)
    token_ids = random.Random(0).choices(range(runner.model.spec.vocab_size), k=tokens + 1)
    blocks = range(ceil_div(tokens + 1, BLOCK_TOKENS))
    steps = [
        Chunk(token_ids[:-1], 0, blocks, 1, state_targets=[(tokens - 1, 0)]),
        Chunk(token_ids[-1:], tokens, blocks, 1, state_source=0, state_targets=[(0, 0)]),
    ]
    replayed, direct = (
        torch.cat([runner.logits([chunk], {}, graph) for chunk in steps]) for graph in (True, False)
    )
    if (error := relative_error(replayed, direct)) > TOLERANCE[dtype]:
        raise BackendError(
            f"the self-check failed: on this GPU the logits of a CUDA graph differ by {error:.2g} from those "
            "of direct launches; try other releases of PyTorch and Triton, or use --no-cuda-graphs"
        )


def _random_adapter(spec: DecoderSpec, dtype: torch.dtype) -> Adapter:
    """For each sort of matrix, in the first layer that has it.

    Its rank takes two tiles, and its term is as large as its input.
    """
    generator, rank = torch.Generator().manual_seed(0), 24

    def factors(*shape: int) -> tuple[Tensor, Tensor]:
        *heads, outputs, inputs = shape
        a = torch.randn(*heads, rank, inputs, generator=generator) / inputs**0.5
        return a.to(dtype), (torch.randn(*heads, outputs, rank, generator=generator) / rank**0.5).to(dtype)

    shapes = spec.shapes()
    names = ([f"layers.{layer}.{name}" for layer in range(spec.num_layers)] for name in ADAPTABLE)
    first = (next(filter(shapes.__contains__, each), None) for each in names)
    return Adapter({name: factors(*shapes[name]) for name in first if name})
