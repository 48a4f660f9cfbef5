"""The GPU backend: Triton kernels and cuBLAS, a step ahead of the engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.backend import DecoderOptions, Progress, no_progress
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk
from slotwise_kernels.gpu.device import explain_exhaustion, find_device, gibibytes
from slotwise_kernels.gpu.language import INTERPRETED, ceil_div
from slotwise_kernels.gpu.limits import check_fits, check_supported
from slotwise_kernels.gpu.lora import DeviceAdapter, upload_adapter
from slotwise_kernels.gpu.matmul import activation_type
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.runner import Runner
from slotwise_kernels.gpu.sampler import GpuSampler, variants
from slotwise_kernels.gpu.step import GpuStep, StepPacker, bucket_sizes
from slotwise_kernels.sampling import Draw, Drawn
from slotwise_kernels.spec import Adapter, DecoderSpec, Weights
from slotwise_kernels.torch_model import TorchModel

_MOST_GRAPH_TOKENS = 512  # a larger step takes the device longer than its launches take the host
_MARGIN_BYTES = 2**30  # for what PyTorch does not count: the CUDA context, kernel code and graphs
_SPLIT_POSITION = 1024  # a context long enough that attention splits it


@dataclass(slots=True)
class _RunningStep:
    rows: Tensor
    sampler: GpuSampler
    drawn: Tensor  # where the next step looks up its placeholder tokens
    wait: Callable[[], list[Drawn] | None]

    def sample(self, draws: Sequence[Draw]) -> None:
        """Launch the sampler for a step that was launched without draws. Call it before the next launch."""
        self.wait = self.sampler.launch(self.rows, draws, self.drawn).result

    def result(self) -> list[Drawn]:
        return self.wait() or []

    def logits(self, output: int) -> NDArray[np.float32]:
        return self.rows[output].to("cpu", copy=True).numpy()


class GpuDecoder:
    """Implements `backend.Decoder`. A CUDA error surfaces from `launch` or `result`, and is final."""

    overlaps = True

    def __init__(
        self, spec: DecoderSpec, weights: Weights, options: DecoderOptions, progress: Progress = no_progress
    ) -> None:
        self._spec, self._options, self._progress = spec, options, progress
        self._device = find_device(options.gpu_fraction)
        check_supported(spec, options.weights)
        free_bytes = self._device.free_bytes()
        check_fits(spec, weights, options.weights, free_bytes)
        self._dtype = activation_type(options.weights)
        self._adapters: dict[str, DeviceAdapter] = {}
        self._adapter_addresses: dict[str, int] = {}
        self._runner: Runner | None = None
        with explain_exhaustion(
            f"the model and a step of {options.max_step_tokens} tokens do not fit in {gibibytes(free_bytes)} "
            "of GPU memory; use --weights int8, a smaller --step-tokens or a larger GPU"
        ):
            ops, where = GpuOps(options.deterministic), self._device.torch_device
            self._model = TorchModel[GpuStep](spec, weights, ops, options.weights, where, progress)
            self._sampler = GpuSampler(spec.vocab_size, options.max_step_outputs, where)
            self._step_bytes = 0 if INTERPRETED else self._device.peak_bytes(self._rehearse)
        self.weight_bytes = self._model.weight_bytes
        self.block_bytes = math.prod(self._model.pool_shape(1)) * self._dtype.itemsize

    def free_bytes(self) -> int:
        # Twice a step: the graphs keep activations of their own, and the step before keeps its logits.
        return max(0, self._device.free_bytes() - 2 * self._step_bytes - _MARGIN_BYTES)

    def allocate(self, num_blocks: int) -> None:
        options = self._options
        buckets = (
            bucket_sizes(min(options.max_step_tokens, _MOST_GRAPH_TOKENS)) if options.cuda_graphs else ()
        )
        with explain_exhaustion(
            f"a KV pool of {gibibytes(num_blocks * self.block_bytes)} does not fit in the GPU memory that "
            f"the model leaves, {gibibytes(self.free_bytes())}; use a smaller --kv-tokens or --ctx-size"
        ):
            self._runner = self._new_runner(num_blocks, buckets)
            # Largest first, so that the smaller graphs fit in its memory.
            for done, tokens in enumerate(() if INTERPRETED else reversed(buckets), 1):
                self._runner.logits([Chunk([0], 0, [0])] * tokens, {})
                self._progress("capturing graphs", done, len(buckets))
            self._device.mark()()

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> _RunningStep:
        assert self._runner is not None
        logits = self._runner.logits(chunks, self._adapter_addresses)
        step = _RunningStep(logits, self._sampler, self._runner.drawn, self._device.mark())
        if draws:
            step.sample(draws)
        return step

    def add_adapter(self, name: str, adapter: Adapter) -> int:
        with explain_exhaustion("the adapter does not fit in the GPU's free memory"):
            held = upload_adapter(adapter, self._spec.num_layers, self._dtype, self._device.torch_device)
        self._adapters[name], self._adapter_addresses[name] = held, held.directory.data_ptr()
        return held.nbytes

    def remove_adapter(self, name: str) -> None:
        # A step in flight may still read it, but whatever reuses its memory runs later on the same stream.
        del self._adapters[name], self._adapter_addresses[name]

    def close(self) -> None:
        """It has no threads; this gives back the pool and the graphs."""
        self._runner = None

    def _new_runner(self, num_blocks: int, buckets: Sequence[int]) -> Runner:
        shape = self._model.pool_shape(num_blocks)
        pool = torch.empty(shape, dtype=self._dtype, device=self._device.torch_device)
        packer = StepPacker(self._spec, self._dtype, buckets, self._options.deterministic)
        return Runner(self._model, pool, packer, self._device, self._options.max_step_outputs)

    def _rehearse(self) -> None:
        """Run the smallest step and the largest, which between them launch every variant of every kernel.

        So no request waits for the compiler, and the peak of memory is that of any later step.
        """
        runner = self._new_runner(1, ())
        adapter = upload_adapter(Adapter({}), self._spec.num_layers, self._dtype, self._device.torch_device)
        for done, tokens in enumerate((1, self._options.max_step_tokens)):
            self._progress("compiling", done, 2)
            outputs = min(tokens, self._options.max_step_outputs)
            blocks = [0] * ceil_div(_SPLIT_POSITION + tokens, BLOCK_TOKENS)
            chunk = Chunk([0] * tokens, _SPLIT_POSITION, blocks, outputs, adapter="empty")
            logits = runner.logits([chunk], {"empty": adapter.directory.data_ptr()})
        logits.zero_()  # they came from a block that was never written
        for draws in variants():
            self._sampler.launch(logits, (draws * outputs)[:outputs])
        self._device.mark()()
        self._progress("compiling", 2, 2)
