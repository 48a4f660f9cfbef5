"""The GPU backend: Triton kernels and cuBLAS, a step ahead of the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.backend import DecoderOptions, StatesReader
from slotwise_kernels.batch import Chunk, PoolPart
from slotwise_kernels.gpu.device import explain_exhaustion, find_device, gibibytes
from slotwise_kernels.gpu.language import INTERPRETED
from slotwise_kernels.gpu.layout import GpuStep, StepLayout
from slotwise_kernels.gpu.limits import check_fits, check_supported
from slotwise_kernels.gpu.lora import DeviceAdapter, upload_adapter
from slotwise_kernels.gpu.matmul import activation_type
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.runner import Runner
from slotwise_kernels.gpu.sampler.fused import GpuSampler, variants
from slotwise_kernels.gpu.self_check import Rehearsal, cache_type, check_graphs, refuse_mismatch
from slotwise_kernels.gpu.step import PackedStep, readdress_adapters
from slotwise_kernels.gpu.tiles import Tiles
from slotwise_kernels.layers.model import TorchModel
from slotwise_kernels.layers.pool import PoolSize, new_pool, pool_bytes, read_entry, write_entry
from slotwise_kernels.layers.spec import Adapter, DecoderSpec, Weights
from slotwise_kernels.progress import Progress, no_progress
from slotwise_kernels.sampling import Draw, Drawn

_MARGIN_BYTES = 2**30  # for what PyTorch does not count: the CUDA context, kernel code and graphs

# A step for the other ranks, with the name of the adapter at each of rank 0's addresses.
_Announced = tuple[PackedStep, dict[int, str]]


@dataclass(slots=True)
class _RunningStep:
    rows: Tensor
    sampler: GpuSampler
    drawn: Tensor  # where the next step looks up its placeholder tokens
    wait: Callable[[], list[Drawn] | None]
    hidden: Tensor | None

    def sample(self, draws: Sequence[Draw]) -> None:
        """Launch the sampler for a step that was launched without draws. Call it before the next launch."""
        self.wait = self.sampler.launch(self.rows, draws, self.drawn).result

    def result(self) -> list[Drawn]:
        return self.wait() or []

    def logits(self, output: int) -> NDArray[np.float32]:
        return self.rows[output].to("cpu", copy=True).numpy()

    def states(self) -> StatesReader:
        hidden = self.hidden
        assert hidden is not None
        return lambda: hidden.float().cpu().numpy()


class GpuDecoder:
    """Implements `backend.RankDecoder`. A CUDA error surfaces from `launch` or `result`, and is final."""

    overlaps = True
    announce: Callable[[_Announced], None] | None = None

    def __init__(
        self, spec: DecoderSpec, weights: Weights, options: DecoderOptions, progress: Progress = no_progress
    ) -> None:
        self._spec, self._options, self._progress = spec, options, progress
        self._device = find_device(options.gpu_fraction)
        check_supported(spec)
        free_bytes = self._device.free_bytes()
        check_fits(spec, weights, options.weights, free_bytes)
        self._dtype, self._cache_dtype = activation_type(options.weights), cache_type(options)
        self._adapters: dict[str, DeviceAdapter] = {}
        self._adapter_addresses: dict[str, int] = {}
        self._runner: Runner | None = None
        self._pool: list[Tensor] = []
        with explain_exhaustion(
            f"the model and a step of {options.max_step_tokens} tokens do not fit in {gibibytes(free_bytes)} "
            "of GPU memory; use --weights int8, a smaller --step-tokens or a larger GPU"
        ):
            tiles = Tiles(options.deterministic, self._device.tuned_tiles())
            ops, where = GpuOps(tiles), self._device.torch_device
            self._model = TorchModel[GpuStep](
                spec, weights, ops, options.weights, where, progress, options.collectives
            )
            self._layout = StepLayout(spec, self._dtype, tiles, options.max_step_outputs, where)
            self._sampler = GpuSampler(spec.vocab_size, options.max_step_outputs, where)
            self._step_bytes = 0 if INTERPRETED else self._rehearse(ops)
        self.weight_bytes = self._model.weight_bytes
        self.block_bytes = pool_bytes(spec, PoolSize(blocks=1, sliding_blocks=1), self._cache_dtype)
        self.sliding_block_bytes = pool_bytes(spec, PoolSize(sliding_blocks=1), self._cache_dtype)
        self.state_bytes = pool_bytes(spec, PoolSize(states=1), self._cache_dtype)

    def free_bytes(self) -> int:
        # Twice a step: the graphs keep activations of their own, and the step before keeps its logits.
        return max(0, self._device.free_bytes() - 2 * self._step_bytes - _MARGIN_BYTES)

    def allocate(self, num_blocks: int, num_sliding_blocks: int | None = None, num_states: int = 0) -> None:
        options, where = self._options, self._device.torch_device
        size = PoolSize.of(num_blocks, num_sliding_blocks, num_states)
        needed = pool_bytes(self._spec, size, self._cache_dtype)
        with explain_exhaustion(
            f"a KV pool of {gibibytes(needed)} does not fit in the GPU memory that "
            f"the model leaves, {gibibytes(self.free_bytes())}; use a smaller --kv-tokens or --ctx-size"
        ):
            pool = self._pool = new_pool(self._spec, size, self._cache_dtype, where)
            self._runner = Runner(self._model, pool, self._layout, self._device, options.max_step_tokens)
            if options.cuda_graphs and not INTERPRETED:
                self._runner.capture(self._progress)
                check_graphs(self._runner, size, self._dtype, options.max_step_tokens)

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> _RunningStep:
        assert self._runner is not None
        packed = self._runner.pack(chunks, addresses := self._adapter_addresses)
        if self.announce:
            used = {chunk.adapter for chunk in chunks} if packed.shape.adapter_tiles else ()
            self.announce((packed, {addresses[name]: name for name in used if name}))
        logits = self._runner.run(packed, self._options.cuda_graphs)
        hidden = self._runner.copy_states(len(logits)) if self._options.keeps_states else None
        step = _RunningStep(logits, self._sampler, self._layout.drawn, self._device.mark(), hidden)
        if draws:
            step.sample(draws)
        return step

    def follow(self, step: _Announced) -> None:
        assert self._runner is not None
        packed, names = step
        if names:
            readdress_adapters(
                packed, {theirs: self._adapter_addresses[name] for theirs, name in names.items()}
            )
        self._runner.run(packed, self._options.cuda_graphs)

    def read_entry(self, parts: Sequence[PoolPart], entry: int) -> NDArray[np.uint8]:
        with self._device.beside_steps():
            return read_entry(self._spec, self._pool, parts, entry)

    def write_entry(self, parts: Sequence[PoolPart], entry: int, content: NDArray[np.uint8]) -> None:
        with self._device.beside_steps():
            write_entry(self._spec, self._pool, parts, entry, content)

    def prepare_adapter(self, adapter: Adapter) -> Adapter:
        return adapter

    def add_adapter(self, name: str, adapter: Adapter) -> int:
        with explain_exhaustion("the adapter does not fit in the GPU's free memory"):
            held = upload_adapter(adapter, self._spec.num_layers, self._dtype, self._device.torch_device)
        self._adapters[name], self._adapter_addresses[name] = held, held.directory.data_ptr()
        return held.nbytes

    def remove_adapter(self, name: str) -> None:
        # A step in flight may still read it, but whatever reuses its memory runs later on the same stream.
        self._adapters.pop(name, None)
        self._adapter_addresses.pop(name, None)

    def close(self) -> None:
        """It has no threads; this gives back the pool and the graphs."""
        if self._runner is not None:
            self._runner.close()
        self._runner, self._pool = None, []

    def _rehearse(self, ops: GpuOps) -> int:
        """Launch and check every variant of every kernel, so that no request waits for the compiler.

        Returns the peak memory of the largest step.
        """
        rehearsal = Rehearsal(self._model, ops, self._options, self._device)
        steps = list(rehearsal.steps())
        for done, chunks in enumerate(steps, 1):
            rehearsal.run(chunks, refuse_mismatch(self._dtype))
            self._progress("compiling and checking", done, len(steps))

        def largest_step() -> None:
            logits = rehearsal.run(steps[-1])
            for draws in variants():
                self._sampler.launch(logits, (draws * len(logits))[: len(logits)])
            self._device.mark()()

        return self._device.peak_bytes(largest_step)
