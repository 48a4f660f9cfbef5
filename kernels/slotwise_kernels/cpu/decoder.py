"""The CPU backend: checks a step, describes it in records, and runs it in one native call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

import numpy as np
import psutil
from numpy.typing import NDArray

from slotwise_kernels.backend import BackendError, DecoderOptions, StatesReader
from slotwise_kernels.batch import NO_STATE, Chunk, PoolPart, join_pictures, output_rows, state_slots
from slotwise_kernels.cpu import attention, delta_net, experts, products
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.adapters import PackedAdapter, PreparedAdapter
from slotwise_kernels.cpu.attention_plan import AttentionPlanner
from slotwise_kernels.cpu.buffers import aligned_zeros
from slotwise_kernels.cpu.formats import FP16, INT8, round_up
from slotwise_kernels.cpu.outliers import split_adapter
from slotwise_kernels.cpu.packing import float_format
from slotwise_kernels.cpu.pools import Pools, cache_format
from slotwise_kernels.cpu.program import Program
from slotwise_kernels.cpu.row_tasks import compiled_row_tasks
from slotwise_kernels.cpu.sampler.fused import CpuSampler
from slotwise_kernels.cpu.sections import pack_model, packed_bytes
from slotwise_kernels.cpu.step import StepThreads, compiled_step
from slotwise_kernels.cpu.weight_cache import load_packed
from slotwise_kernels.layers.spec import Adapter, DecoderSpec, DeltaNet, Weights
from slotwise_kernels.progress import Progress, no_progress
from slotwise_kernels.sampling import Draw, Drawn

_SMALLEST_CACHED_BYTES = 16 << 20  # smaller models pack so quickly that they are not cached


@dataclass(frozen=True, slots=True)
class _FinishedStep:
    drawn: list[Drawn]
    all_logits: NDArray[np.float32]
    last_states: Callable[[int], NDArray[np.float32]]

    def result(self) -> list[Drawn]:
        return self.drawn

    def logits(self, output: int) -> NDArray[np.float32]:
        return np.array(self.all_logits[output])

    def states(self) -> StatesReader:
        states = self.last_states(len(self.all_logits))
        return lambda: states


def _chunk_runs(chunks: Sequence[Chunk]) -> list[int]:
    """A RUN record for each chunk, flattened, whose owner is the state that it starts from."""
    runs: list[int] = []
    first = 0
    for chunk in chunks:
        runs += (first, len(chunk.token_ids), chunk.state_source)
        first += len(chunk.token_ids)
    return runs


class CpuDecoder:
    overlaps = False

    def __init__(
        self, spec: DecoderSpec, weights: Weights, options: DecoderOptions, progress: Progress = no_progress
    ) -> None:
        self._spec, self._options = spec, options
        if options.weights == "fp8":
            raise BackendError("the cpu kernels have no fp8 weights; use --weights int8, which is as small")
        needed = (
            weights.stored_bytes if options.weights == "published" else packed_bytes(spec, options.weights)
        )
        available = psutil.virtual_memory().available
        if options.host_bytes is not None:
            available = min(available, options.host_bytes)
        if needed > available:
            raise BackendError(
                f"too little memory: the {options.weights} weights take about {needed >> 20} MB, and "
                f"{available >> 20} MB are free; choose a smaller model or --weights"
            )
        # The spec decides which tensors are packed, so the same files under another spec are packed anew.
        cached = needed >= _SMALLEST_CACHED_BYTES
        key = f"{weights.fingerprint} {options.weights} {spec.layers} {spec.folded} {spec.shapes()}"
        self._packed = load_packed(
            key if cached else None,
            lambda: pack_model(spec, weights, options.weights, progress, options.threads),
        )
        self.weight_bytes = self._packed.size_bytes
        self._cache_format = cache_format(spec, options)
        pools = self._pools = Pools(spec, self._cache_format)
        self.block_bytes = pools.full.entry_bytes + pools.sliding.entry_bytes
        self.sliding_block_bytes, self.state_bytes = pools.sliding.entry_bytes, pools.states.entry_bytes
        self._record = r.make(r.STATE)
        self._state = self._record[0]

        progress("compiling", 0, 2)
        self._kernel_addresses = {
            "attention_kernel": attention.compiled_attention().address,
            "product_kernel": products.compiled_products().address,
            "row_kernel": compiled_row_tasks().address,
        }
        compiled_step()
        self._program = Program(spec, self._packed, options, pools, r.address_of(self._record))
        progress("compiling", 1, 2)
        self._sampler = None if spec.role == "encoder" else CpuSampler(spec.vocab_size, options.threads)
        progress("compiling", 2, 2)

        self._logits = self._program.logits.values[:, : spec.vocab_size]
        self._planners = [
            AttentionPlanner(spec.kinds[index], shape, pool, options.max_step_tokens, options.threads)
            for index, (shape, pool) in pools.kinds.items()
        ]
        self._kinds = np.zeros(len(self._planners), r.KIND)
        self._adapters: dict[str, PackedAdapter] = {}
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self._record[:] = self._describe()
        self._reserve_fixed_buffers()
        self._threads = StepThreads(r.address_of(self._record), options.threads)

    def _describe(self) -> NDArray[np.void]:
        routing: dict[str, int] = {}
        if mixture := self._spec.experts:
            routing = {
                "num_experts": mixture.total,
                "active_experts": mixture.active,
                "sigmoid_scores": mixture.scores == "sigmoid",
                "renormalize": mixture.renormalize,
            }
            if groups := mixture.groups:
                routing.update(
                    num_groups=groups.total, active_groups=groups.active, group_ranked_by=groups.ranked_by
                )
        return r.make(
            r.STATE,
            ops=r.address_of(self._program.ops),
            num_ops=len(self._program.ops),
            kinds=r.address_of(self._kinds),
            num_kinds=len(self._kinds),
            threads=self._options.threads,
            max_tokens=self._options.max_step_tokens,
            centered=self._spec.norm == "layer",
            cache_format=FP16 if self._cache_format == INT8 else self._cache_format,  # as attention reads it
            int8_cache=self._options.small_cache,
            state_bytes=self.state_bytes,
            sampler=self._sampler.address if self._sampler else 0,
            **self._kernel_addresses,
            **routing,
        )

    def _reserve_fixed_buffers(self) -> None:
        tokens, needs = self._options.max_step_tokens, [products.SCRATCH_BYTES]
        for shape, _ in self._pools.kinds.values():
            needs.append(
                attention.scratch_bytes(shape.padded_head_dim, shape.num_heads // shape.num_kv_heads)
            )
        mixers = (layer.mixer for layer in self._spec.layers)
        needs += [delta_net.scratch_bytes(mixer, tokens) for mixer in mixers if isinstance(mixer, DeltaNet)]
        if mixture := self._spec.experts:
            needs.append(experts.scratch_bytes(mixture.total))
            self._reserve("expert_runs", r.RUN_BYTES * tokens * mixture.active)
            for field in ("assigned_rows", "assignments", "shares"):
                self._reserve(field, 8 * tokens * mixture.active)
        self._state["scratch_bytes"] = scratch = round_up(max(needs), 4096)
        self._reserve("scratch", scratch * self._options.threads)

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
        self._pools.full.allocate(num_blocks)
        self._pools.sliding.allocate(num_blocks if num_sliding_blocks is None else num_sliding_blocks)
        self._pools.states.allocate(num_states)
        self._state["states"] = self._pools.states.address

    def read_entry(self, parts: Sequence[PoolPart], entry: int) -> NDArray[np.uint8]:
        return np.concatenate([getattr(self._pools, part).entry(entry) for part in parts])

    def write_entry(self, parts: Sequence[PoolPart], entry: int, content: NDArray[np.uint8]) -> None:
        for part in parts:
            target = getattr(self._pools, part).entry(entry)
            target[:], content = content[: len(target)], content[len(target) :]

    def prepare_adapter(self, adapter: Adapter) -> PreparedAdapter:
        if isinstance(adapter, PreparedAdapter):
            return adapter
        adapter = split_adapter(adapter, self._program.outliers)
        packed = PackedAdapter(adapter, self._program.lora_targets, float_format(self._options.weights))
        return PreparedAdapter({}, packed)

    def add_adapter(self, name: str, adapter: Adapter) -> int:
        packed = self.prepare_adapter(adapter).packed
        stride = max(int(self._state["lora_stride_bytes"]), 4 * packed.widest_rank)
        self._state["lora_stride_bytes"] = stride
        self._reserve("lora_rows", stride * self._options.max_step_tokens * packed.most_heads)
        self._adapters[name] = packed
        return packed.size_bytes

    def remove_adapter(self, name: str) -> None:
        del self._adapters[name]

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> _FinishedStep:
        tokens, outputs = [token for chunk in chunks for token in chunk.token_ids], output_rows(chunks)
        self._check(tokens, chunks, len(outputs), len(draws))
        state, arrays, runs = self._state, r.StepArrays(), self._adapter_runs(chunks)
        for index, planner in enumerate(self._planners):
            self._kinds[index], partial_bytes = planner.plan(chunks, arrays)
            self._reserve("partials", partial_bytes)
        if self.state_bytes:
            state["num_chunks"], state["chunks"] = len(chunks), arrays.add(_chunk_runs(chunks))
            state["state_slots"] = arrays.add(state_slots(chunks))

        if self._spec.pictures:
            self._describe_pictures(chunks, arrays)

        logits = self._logits[: len(outputs)]
        state["num_tokens"], state["token_ids"] = len(tokens), arrays.add(tokens)
        state["num_outputs"], state["output_rows"] = len(outputs), arrays.add(outputs)
        state["num_adapter_runs"], state["adapter_runs"] = 8 * len(runs) // r.RUN_BYTES, arrays.add(runs)
        state["num_draws"] = len(draws)
        sampler = self._sampler if draws else None
        state["sampler_argument"] = sampler.prepare(logits, draws) if sampler else 0
        self._threads.run()
        return _FinishedStep(sampler.collect() if sampler else [], logits, self.last_states)

    def last_states(self, count: int) -> NDArray[np.float32]:
        """A copy of the last step's final states: of a decoder's outputs, or of an encoder's rows."""
        return self._program.states.values[:count, : self._spec.hidden_size].copy()

    def _describe_pictures(self, chunks: Sequence[Chunk], arrays: r.StepArrays) -> None:
        spec, state, joined = self._spec.pictures, self._state, join_pictures(chunks)
        assert spec is not None
        state["picture_table"] = arrays.hold(joined.table) if joined else 0
        state["picture_axes"] = arrays.add(spec.axes) if joined and spec.axes else 0
        state["picture_embeddings"] = 0
        if joined and (embeddings := joined.embeddings) is not None:
            if (
                embeddings.shape[1:] != (spec.levels, self._spec.hidden_size)
                or embeddings.dtype != np.float32
            ):
                raise ValueError(f"a picture's embeddings are {embeddings.dtype} {embeddings.shape}")
            state["picture_embeddings"] = arrays.hold(embeddings)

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
        pools = self._pools
        for sliding, pool in (False, pools.full), (True, pools.sliding):
            if pool.entry_bytes and not all(pool.holds(chunk.table(sliding)) for chunk in chunks):
                raise ValueError("a block lies outside the pool")
        if self.state_bytes:
            entries = [chunk.state_source for chunk in chunks if chunk.state_source != NO_STATE]
            entries += [entry for chunk in chunks for _, entry in chunk.state_targets]
            if entries and not pools.states.holds(entries):
                raise ValueError("a state lies outside the pool")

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
