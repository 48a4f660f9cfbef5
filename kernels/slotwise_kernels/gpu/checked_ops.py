"""The GPU kernels, each followed by its plain PyTorch definition on the same inputs."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from slotwise_kernels.batch import REGION_END, REGION_START, Chunk
from slotwise_kernels.gpu.layout import GpuStep
from slotwise_kernels.gpu.matmul import widen
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.layers.ops import FP8, Heads, Matrix, Mixture, Norm, Recurrence, Rotary, Scoring
from slotwise_kernels.layers.quantized import LARGEST_FP8
from slotwise_kernels.layers.spec import Activation, Adapter, DecoderSpec
from slotwise_kernels.layers.step_tensors import step_tensors
from slotwise_kernels.reference import ops as reference

Report = Callable[[str, float], None]
"""Told a kernel's name, and its `relative_error`."""

_WIDENED_VALUES = 2**24  # of a matrix at a time, so that the float32 copy stays small
# Rounding a key to bfloat16 moves a score in proportion to its size, and some models' scores reach thousands.
_LARGEST_SCORE = 24.0
_ROUTER_TIE = 1e-3  # rounding may move a router's logit this far, and so choose another expert


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's |actual - expected| / |expected|, or infinity where that is not a number."""
    if not expected.numel():
        return 0.0
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


class CheckedOps:
    """Implements `layers.ops.Ops` for one step of `chunks`. Of calls that are alike, it checks the first."""

    pack = staticmethod(GpuOps.pack)

    def __init__(
        self,
        ops: GpuOps,
        spec: DecoderSpec,
        chunks: Sequence[Chunk],
        adapters: Mapping[str, Adapter],
        device: torch.device,
        report: Report,
    ) -> None:
        self._ops, self._report = ops, report
        self._step = step_tensors(chunks, spec.kinds, device, adapters)
        self._tokens = len(self._step.token_ids)  # the rest is padding
        self._seen: set[Hashable] = set()

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        x, wanted = self._ops.embed(token_ids, matrix), self._step.token_ids
        self._compare("embedding", x[: self._tokens], widen(matrix.rows(wanted)).weight)
        return x

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product("matrix product", self._ops.linear(x, matrix), x, matrix)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        y = self._ops.linear_by_head(x, stack)
        if self._is_new("product by head", stack.weight.shape):
            self._compare("product by head", y, reference.linear_by_head(x.float(), widen(stack)))
        return y

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._product("head", self._ops.logits(x, matrix), x, matrix)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        y = self._ops.normalize(x, norm)
        if self._is_new("norm", x.shape):
            self._compare("norm", y, reference.normalize(x.float(), norm))
        return y

    def add_normalize(
        self, residual: Tensor, branch: Tensor, norm: Norm, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        total, y = self._ops.add_normalize(residual, branch, norm, scale)
        if self._is_new("sum and norm", scale is None):
            wanted, _ = reference.add_normalize(residual.float(), branch.float(), norm, scale)
            self._compare("norm", total, wanted)
            self._compare("norm", y, reference.normalize(total.float(), norm))
        return total, y

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        y = self._ops.activate(x, activation, gated)
        if self._is_new("activation", x.shape):
            self._compare("activation", y, reference.activate(x.float(), activation, gated))
        return y

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        y = self._ops.gate(gates, values, activation)
        if self._is_new("gate", gates.shape, values.shape, activation):
            self._compare("gate", y, reference.gate(gates.float(), values.float(), activation))
        return y

    def rotate_and_store(
        self,
        heads: Heads,
        cache: Tensor,
        step: GpuStep,
        rotary: Rotary,
        q_norm: Norm | None,
        k_norm: Norm | None,
    ) -> Tensor:
        if not self._is_new("rotary", rotary.kind, heads.keys is None):
            return self._ops.rotate_and_store(heads, cache, step, rotary, q_norm, k_norm)
        self._check_layout(step)
        wanted_cache = cache.to(torch.float32, copy=True)
        real = Heads(*(self._real(part) for part in heads if part is not None))
        wanted = reference.rotate_and_store(real, wanted_cache, self._step, rotary, q_norm, k_norm)
        queries = self._ops.rotate_and_store(heads, cache, step, rotary, q_norm, k_norm)
        used = self._used_regions(rotary)
        self._compare("rotary", queries[: self._tokens][used], wanted[used])
        self._compare("rotary", cache.flatten(0, -2), _nearest(cache, wanted_cache).flatten(0, -2))
        return queries

    def attend(
        self, queries: Tensor, cache: Tensor, step: GpuStep, rotary: Rotary, scoring: Scoring
    ) -> Tensor:
        if self._is_new("attention", rotary.kind):
            real = self._real(queries).where(self._used_regions(rotary)[..., None, None], 0.0)
            bound = float(real.norm(dim=-1).max() * cache[0].float().norm(dim=-1).max())
            mild = replace(scoring, scale=min(scoring.scale, _LARGEST_SCORE / max(bound, 1e-20)))
            actual = self._ops.attend(queries, cache, step, rotary, mild)[: self._tokens]
            self._compare("attention", actual, reference.attend(real, cache, self._step, rotary, mild))
        return self._ops.attend(queries, cache, step, rotary, scoring)

    def recur(
        self, qkv: Tensor, beta: Tensor, decay: Tensor, states: Tensor, step: GpuStep, recurrence: Recurrence
    ) -> Tensor:
        if not self._is_new("recurrence"):
            return self._ops.recur(qkv, beta, decay, states, step, recurrence)
        wanted_states, real = states.clone(), self._real
        wanted = reference.recur(real(qkv), real(beta), real(decay), wanted_states, self._step, recurrence)
        y = self._ops.recur(qkv, beta, decay, states, step, recurrence)
        self._compare("recurrence", y[: self._tokens], wanted)
        # The history is a small share of a state, in which a fault would be lost.
        parts = (
            each.tensor_split([math.prod(recurrence.net.state.history)], 1)
            for each in (states, wanted_states)
        )
        for actual, expected in zip(*parts, strict=True):
            self._compare("recurrence", actual, expected)
        return y

    def mix(self, x: Tensor, router_x: Tensor, mixture: Mixture, activation: Activation) -> Tensor:
        y = self._ops.mix(x, router_x, mixture, activation)
        if self._is_new("experts", *_kind(mixture.gate_up), *_kind(mixture.down)):
            plain = replace(mixture, router=widen(mixture.router))
            clear = _chooses_clearly(reference.logits(self._real(router_x), plain.router), plain)
            wanted = reference.mix(self._real(x), self._real(router_x), plain, activation, _expert)
            self._compare("experts", y[: self._tokens][clear], wanted[clear])
        return y

    def add_adapters(self, y: Tensor, x: Tensor, columns: Mapping[str, slice], step: GpuStep) -> None:
        if not any(map(self._is_adapted, columns)):
            self._ops.add_adapters(y, x, columns, step)
            return
        wanted = y.to(torch.float32, copy=True)
        reference.add_adapters(wanted, x.float(), columns, self._step)
        self._ops.add_adapters(y, x, columns, step)
        self._compare("LoRA", y, wanted)

    def add_adapters_by_head(self, y: Tensor, x: Tensor, name: str, step: GpuStep) -> None:
        if not self._is_adapted(name):
            self._ops.add_adapters_by_head(y, x, name, step)
            return
        wanted = y.to(torch.float32, copy=True)
        reference.add_adapters_by_head(wanted, x.float(), name, self._step)
        self._ops.add_adapters_by_head(y, x, name, step)
        self._compare("LoRA", y, wanted)

    def _is_adapted(self, name: str) -> bool:
        return any(name in adapter.matrices for adapter, _ in self._step.adapter_rows)

    def _real(self, x: Tensor) -> Tensor:
        """Without the padding, as the reference takes it."""
        return x[: self._tokens].float()

    def _product(self, name: str, y: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        if self._is_new(name, matrix.weight.shape, *_kind(matrix)):
            outputs, inputs = len(matrix.weight), x.shape[1]
            stride, wanted = max(_WIDENED_VALUES // inputs, 1), torch.empty_like(y, dtype=torch.float32)
            for first in range(0, outputs, stride):
                part = slice(first, first + stride)
                wanted[:, part] = reference.linear(x.float(), widen(matrix.rows(part)))
            self._compare(name, y, wanted)
        return y

    def _check_layout(self, step: GpuStep) -> None:
        wanted, tokens = self._step, self._tokens
        pairs = [
            (step.slots[:, :tokens], wanted.slots[: len(step.slots)]),
            (step.output_rows[: len(wanted.output_rows)], wanted.output_rows),
            (step.key_positions[:, :tokens], wanted.key_positions),
            (step.regions[:, :tokens], wanted.regions),
        ]
        same = all(torch.equal(actual.long(), expected) for actual, expected in pairs)
        self._report("layout", 0.0 if same else torch.inf)

    def _used_regions(self, rotary: Rotary) -> Tensor:
        regions = self._step.regions[rotary.kind]
        return regions[..., REGION_END] > regions[..., REGION_START]

    def _is_new(self, *call: Hashable) -> bool:
        new = call not in self._seen
        self._seen.add(call)
        return new

    def _compare(self, name: str, actual: Tensor, expected: Tensor) -> None:
        self._report(name, relative_error(actual, expected))


def _chooses_clearly(logits: Tensor, mixture: Mixture) -> Tensor:
    """Which rows keep their experts when these, or the groups that they lie in, seem a little worse."""
    chosen, _ = reference.choose_experts(logits, mixture)
    taken = torch.zeros_like(logits).scatter(1, chosen, 1.0)
    favoured = [taken]
    if groups := mixture.experts.groups:
        members = torch.arange(logits.shape[1], device=logits.device) * groups.total // logits.shape[1]
        favoured += [sign * (members == group) for group in range(groups.total) for sign in (1, -1)]
    others = (reference.choose_experts(logits - _ROUTER_TIE * each, mixture)[0] for each in favoured)
    return torch.stack([taken.gather(1, other).all(1) for other in others]).all(0)


def _kind(matrix: Matrix) -> tuple[Hashable, ...]:
    return matrix.coding, matrix.input_type, *matrix.tensors()


def _expert(stack: Matrix, expert: int) -> Matrix:
    return widen(stack.expert(expert))


def _nearest(actual: Tensor, wanted: Tensor) -> Tensor:
    """`wanted` as an FP8 cache would hold it. A value close to a tie may go either way."""
    if actual.dtype != FP8:
        return wanted
    down, up = (
        (wanted * factor).clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8).float() for factor in (0.999, 1.001)
    )
    return up.where(up == actual.float(), down)
