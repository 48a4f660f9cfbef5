"""The CPU backend: checks a step, describes it in records, and runs it in one native call."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np
import psutil
from numpy.typing import NDArray

from slotwise_kernels.backend import BackendError, DecoderOptions
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk, cache_slots, output_rows
from slotwise_kernels.cpu import attention, products
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.adapters import PackedAdapter
from slotwise_kernels.cpu.attention_plan import AttentionPlanner
from slotwise_kernels.cpu.formats import FP16, FP32, round_up
from slotwise_kernels.cpu.limits import check_supported
from slotwise_kernels.cpu.packing import float_format, pack_model, packed_bytes
from slotwise_kernels.cpu.program import Program, aligned_zeros
from slotwise_kernels.cpu.sampler.fused import CpuSampler
from slotwise_kernels.cpu.simd import LANES
from slotwise_kernels.cpu.step import StepThreads, compiled_step
from slotwise_kernels.cpu.weight_cache import load_packed, prefer_huge_pages
from slotwise_kernels.layers.spec import Adapter, DecoderSpec, Weights
from slotwise_kernels.progress import Progress, no_progress
from slotwise_kernels.sampling import Draw, Drawn

_SMALLEST_CACHED_BYTES = 16 << 20  # smaller models pack so quickly that they are not cached


@dataclass(frozen=True, slots=True)
class _FinishedStep:
    drawn: list[Drawn]
    all_logits: NDArray[np.float32]

    def result(self) -> list[Drawn]:
        return self.drawn

    def logits(self, output: int) -> NDArray[np.float32]:
        return np.array(self.all_logits[output])


class CpuDecoder:
    overlaps = False

    def __init__(
        self, spec: DecoderSpec, weights: Weights, options: DecoderOptions, progress: Progress = no_progress
    ) -> None:
        self._spec, self._options = spec, options
        check_supported(spec)
        needed, available = packed_bytes(spec, options.weights), psutil.virtual_memory().available
        if options.host_bytes is not None:
            available = min(available, options.host_bytes)
        if needed > available:
            raise BackendError(
                f"too little memory: the {options.weights} weights take about {needed >> 20} MB, and "
                f"{available >> 20} MB are free; choose a smaller model or --weights"
            )
        # The spec decides which tensors are packed, so the same files under another spec are packed anew.
        cached = needed >= _SMALLEST_CACHED_BYTES
        key = f"{weights.fingerprint} {options.weights} {spec.shapes()}" if cached else None
        self._packed = load_packed(key, lambda: pack_model(spec, weights, options.weights, progress))
        self.weight_bytes = self._packed.size_bytes
        self._program = Program(spec, self._packed, options)
        self._logits = self._program.logits.values[:, : spec.vocab_size]

        progress("compiling", 0, 2)
        compiled_step()
        progress("compiling", 1, 2)
        self._sampler = CpuSampler(spec.vocab_size, options.threads)
        progress("compiling", 2, 2)

        self._padded_head_dim = round_up(spec.head_dim, LANES)
        self._head_bytes = 2 * BLOCK_TOKENS * self._padded_head_dim * (4 if options.weights == "fp32" else 2)
        self.block_bytes = spec.num_layers * spec.num_kv_heads * self._head_bytes
        self.sliding_block_bytes = self.state_bytes = 0  # all layers share one pool
        self._num_blocks = 0
        self._planners = [
            AttentionPlanner(kind, options.max_step_tokens, spec.num_kv_heads, options.threads)
            for kind in spec.kinds
        ]
        self._kinds = np.zeros(len(spec.kinds), r.KIND)
        self._adapters: dict[str, PackedAdapter] = {}
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self._record = self._describe()
        self._state = self._record[0]
        self._reserve_fixed_buffers()
        self._threads = StepThreads(r.address_of(self._record), options.threads)

    def _describe(self) -> NDArray[np.void]:
        spec, experts = self._spec, self._spec.experts
        return r.make(
            r.STATE,
            ops=r.address_of(self._program.ops),
            num_ops=len(self._program.ops),
            kinds=r.address_of(self._kinds),
            num_kinds=len(self._kinds),
            threads=self._options.threads,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            padded_head_dim=self._padded_head_dim,
            centered=spec.norm == "layer",
            cache_format=FP32 if self._options.weights == "fp32" else FP16,
            block_bytes=self.block_bytes,
            head_bytes=self._head_bytes,
            num_experts=experts.total if experts else 0,
            active_experts=experts.active if experts else 0,
            renormalize=experts.renormalize if experts else False,
            sampler=self._sampler.address,
            norm_eps=spec.norm_eps,
            embedding_scale=spec.embedding_scale,
            attention_scale=spec.attention_scale,
        )

    def _reserve_fixed_buffers(self) -> None:
        spec, experts = self._spec, self._spec.experts
        for_attention = attention.scratch_bytes(self._padded_head_dim, spec.num_heads // spec.num_kv_heads)
        scratch = round_up(
            max(for_attention, products.SCRATCH_BYTES, 8 * experts.total if experts else 0), 4096
        )
        self._state["scratch_bytes"] = scratch
        self._reserve("scratch", scratch * self._options.threads)
        if experts:
            assignments = self._options.max_step_tokens * experts.active
            self._reserve("expert_runs", r.RUN_BYTES * assignments)
            for field in ("assigned_rows", "assignments", "shares"):
                self._reserve(field, 8 * assignments)

    def _reserve(self, field: str, size_bytes: int) -> None:
        """Make the state's `field` point at a buffer of at least this size. Growing it loses its contents."""
        if field not in self._buffers or len(self._buffers[field]) < size_bytes:
            self._buffers[field] = aligned_zeros(1 << size_bytes.bit_length(), np.uint8)
            self._state[field] = r.address_of(self._buffers[field])

    def free_bytes(self) -> int:
        # The system counts mapped weights as available memory, but every step needs them to stay resident.
        untouched = sum(rows.size_bytes for rows in self._program.buffers)
        return max(0, psutil.virtual_memory().available - self.weight_bytes - untouched)

    def allocate(self, num_blocks: int, num_sliding_blocks: int | None = None, num_states: int = 0) -> None:
        try:
            memory = mmap.mmap(-1, num_blocks * self.block_bytes, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            size = num_blocks * self.block_bytes >> 20
            raise BackendError(f"too little memory for a KV pool of {size} MB; lower --kv-tokens") from error
        prefer_huge_pages(memory)
        self._buffers["cache"] = np.frombuffer(memory, np.uint8)
        self._state["cache"] = r.address_of(self._buffers["cache"])
        self._num_blocks = num_blocks

    def add_adapter(self, name: str, adapter: Adapter) -> int:
        packed = PackedAdapter(adapter, self._program.lora_targets, float_format(self._options.weights))
        stride = max(int(self._state["lora_stride_bytes"]), 4 * packed.widest_rank)
        self._state["lora_stride_bytes"] = stride
        self._reserve("lora_rows", stride * self._options.max_step_tokens)
        self._adapters[name] = packed
        return packed.size_bytes

    def remove_adapter(self, name: str) -> None:
        del self._adapters[name]

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> _FinishedStep:
        tokens, outputs = [token for chunk in chunks for token in chunk.token_ids], output_rows(chunks)
        self._check(tokens, chunks, len(outputs), len(draws))
        state, arrays, runs = self._state, r.StepArrays(), self._adapter_runs(chunks)
        part_bytes = self._spec.num_heads * 4 * (self._padded_head_dim + attention.PARTIAL_EXTRA)
        for index, planner in enumerate(self._planners):
            self._kinds[index], num_parts = planner.plan(chunks, arrays)
            self._reserve("partials", num_parts * part_bytes)

        logits = self._logits[: len(outputs)]
        state["num_tokens"], state["token_ids"] = len(tokens), arrays.add(tokens)
        state["slots"] = arrays.add(cache_slots(chunks))
        state["num_outputs"], state["output_rows"] = len(outputs), arrays.add(outputs)
        state["num_adapter_runs"], state["adapter_runs"] = 8 * len(runs) // r.RUN_BYTES, arrays.add(runs)
        state["num_draws"] = len(draws)
        state["sampler_argument"] = self._sampler.prepare(logits, draws) if draws else 0
        self._threads.run()
        return _FinishedStep(self._sampler.collect() if draws else [], logits)

    def _check(self, tokens: list[int], chunks: Sequence[Chunk], num_outputs: int, num_draws: int) -> None:
        """Compiled code does not check bounds, so a bad index has to be caught here."""
        options = self._options
        if not 0 < len(tokens) <= options.max_step_tokens or num_outputs > options.max_step_outputs:
            raise ValueError(
                f"a step of {len(tokens)} tokens and {num_outputs} outputs does not fit the buffers"
            )
        if num_draws not in (0, num_outputs):
            raise ValueError(f"{num_draws} draws for {num_outputs} outputs")
        if min(tokens) < 0 or max(tokens) >= self._spec.vocab_size:
            raise ValueError("a token id lies outside the vocabulary")
        if any(min(chunk.blocks) < 0 or max(chunk.blocks) >= self._num_blocks for chunk in chunks):
            raise ValueError("a block lies outside the pool")

    def _adapter_runs(self, chunks: Sequence[Chunk]) -> list[int]:
        """RUN records, flattened, for each stretch of rows that uses one adapter."""
        runs: list[int] = []
        end = 0
        for adapter, neighbours in groupby(chunks, attrgetter("adapter")):
            first, end = end, end + sum(len(chunk.token_ids) for chunk in neighbours)
            if adapter is not None:
                owner = self._adapters[adapter].address
                for row in range(first, end, r.FLOAT_TILE_ROWS):
                    runs += (row, min(r.FLOAT_TILE_ROWS, end - row), owner)
        return runs

    def close(self) -> None:
        self._threads.close()
