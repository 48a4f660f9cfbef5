"""The decoder in PyTorch, over a set of kernels: `reference.ops` or the GPU's.

Nothing here waits for the device and no shape depends on data, so a CUDA graph can capture a step.
"""

import copy
from collections.abc import Sequence
from typing import Generic

import torch
from torch import Tensor

from slotwise_kernels.batch import EMBEDDING
from slotwise_kernels.layers import forward as f
from slotwise_kernels.layers.collectives import Collectives
from slotwise_kernels.layers.ops import Heads, Matrix, Ops, Scoring, StepT
from slotwise_kernels.layers.parameters import Parameters
from slotwise_kernels.layers.spec import DecoderSpec, WeightFormat, Weights
from slotwise_kernels.progress import Progress, no_progress


class _Arrays(dict[str, Tensor]):
    """A step's arrays by name, each [tokens, width]."""

    def read(self, columns: f.Columns) -> Tensor:
        return self[columns.array.name][:, columns.first : columns.first + columns.width]


class TorchModel(Generic[StepT]):
    """One model's weights on one device. The caller owns the KV pool, and each step brings its adapters."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: Weights,
        ops: Ops[StepT],
        weight_format: WeightFormat,
        device: torch.device,
        progress: Progress = no_progress,
        collectives: Collectives | None = None,
    ) -> None:
        self.spec, self._ops, self.collectives = spec, ops, collectives
        self._operations = f.forward_pass(spec)
        self._parameters = Parameters(spec, weights, ops, weight_format, device)
        for operation in self._operations:
            self._parameters.load(operation)
            if isinstance(operation, f.Attend | f.Recur):
                progress("loading", operation.layer + 1, spec.num_layers)
        self.weight_bytes = self._parameters.loaded_bytes

    def with_ops(self, ops: Ops[StepT]) -> "TorchModel[StepT]":
        """The same weights under other kernels, which must read the same packing."""
        model = copy.copy(self)
        model._ops = ops
        return model

    def logits(self, hidden: Tensor) -> Tensor:
        """Rows of `forward`'s result -> float32 [rows, vocab]"""
        logits, cap = self._ops.logits(hidden, self._parameters.head), self.spec.logit_softcap
        if self.collectives:
            spec, parts = self.spec, enumerate(self.collectives.gather(logits))
            logits = torch.cat([part[:, n * spec.table_rows - spec.first_token(n) :] for n, part in parts], 1)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def forward(self, step: StepT, pool: Sequence[Tensor]) -> Tensor:
        """Write the step to each layer's cache (`pool.py`); returns the final states [tokens, hidden]."""
        arrays = _Arrays()
        for operation in self._operations:
            if isinstance(operation, f.AddBranch):
                self._add_branch(operation, arrays)
            else:
                arrays[operation.target.name] = self._compute(operation, arrays, step, pool)
        return arrays[f.X]

    def _add_branch(self, operation: f.AddBranch, arrays: _Arrays) -> None:
        ops, norms = self._ops, self._parameters.norms
        residual, branch = arrays[f.RESIDUAL], arrays[f.BRANCH]
        scale = self._parameters.vectors[operation.scale] if operation.scale else None
        if operation.post_norm:
            branch = ops.normalize(branch, norms[operation.post_norm])
        if operation.norm:
            arrays[f.RESIDUAL], arrays[f.X] = ops.add_normalize(
                residual, branch, norms[operation.norm], scale
            )
        else:
            total = residual + branch
            arrays[f.RESIDUAL] = total if scale is None else total.mul_(scale)

    def _compute(
        self, operation: f.Operation, arrays: _Arrays, step: StepT, pool: Sequence[Tensor]
    ) -> Tensor:
        """The operation's target."""
        ops, parameters, read = self._ops, self._parameters, arrays.read
        match operation:
            case f.Embed(_, table, scale):
                rows = self._embed(step.token_ids, parameters.matrices[table])
                return rows if scale == 1.0 else rows * scale
            case f.Inject(target, level):
                own = arrays[target.name]
                if step.pictures is None or step.pictures.embeddings is None:
                    return own
                chosen = step.pictures.table[:, EMBEDDING]
                rows = step.pictures.embeddings[:, level][chosen.clamp(min=0)].to(own.dtype)
                return torch.where((chosen >= 0)[:, None], own + rows if level else rows, own)
            case f.SumRanks(target) if self.collectives:
                return self.collectives.sum(arrays[target.name])
            case f.Normalize(source, _, norm, size, _, True) if self.collectives:
                # The weight is this rank's, repeated, so only this rank's columns come out right.
                whole = self.collectives.gather(read(source)).transpose(0, 1).flatten(1)
                at = self.collectives.rank * size
                return ops.normalize(whole, parameters.norms[norm])[:, at : at + size].contiguous()
            case f.Normalize(source, _, norm, size, _):
                return ops.normalize(read(source).unflatten(1, (-1, size)), parameters.norms[norm]).flatten(1)
            case f.Project(source, _, matrices):
                return self._project(arrays[source.name], next(iter(matrices)), step)
            case f.ProjectHeads():
                return self._project_heads(operation, arrays, step)
            case f.Attend():
                return self._attend(operation, arrays, step, pool[operation.layer])
            case f.Recur(layer, _, qkv, beta, decay, _):
                recurrence = parameters.recurrences[layer]
                return ops.recur(read(qkv), read(beta), read(decay), pool[layer], step, recurrence)
            case f.Gate(gate, values, _, activation):
                return ops.gate(read(gate), read(values), activation)
            case f.Add(first, second, _):
                return arrays[first.name] + arrays[second.name]
            case f.FeedForward(layer, mlp, source, _):
                inputs = self._project(arrays[source.name], f"layers.{layer}.{mlp.inputs[0]}", step)
                activated = ops.activate(inputs, self.spec.activation, mlp.gated)
                return self._project(activated, f"layers.{layer}.down", step)
            case f.Mix(layer, _, router_source, source, _):
                mixture = parameters.mixtures[layer]
                return ops.mix(arrays[source.name], arrays[router_source.name], mixture, self.spec.activation)
        raise TypeError(operation)

    def _embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        if self.collectives is None:
            return self._ops.embed(token_ids, table)
        rank, rows = self.collectives.rank, self.spec.table_rows
        own = self._ops.embed((token_ids - self.spec.first_token(rank)).clamp_(0, rows - 1), table)
        return self.collectives.sum(own.masked_fill_((token_ids // rows != rank)[:, None], 0))

    def _attend(self, operation: f.Attend, arrays: _Arrays, step: StepT, cache: Tensor) -> Tensor:
        parameters, attention = self._parameters, operation.attention
        inputs = (operation.queries, operation.keys, operation.values)
        heads = Heads(*(arrays.read(columns) for columns in inputs if columns))
        rotary = parameters.rotaries[attention.kind]
        q_norm, k_norm = (
            parameters.norms[name] if name else None for name in (operation.q_norm, operation.k_norm)
        )
        queries = self._ops.rotate_and_store(heads, cache, step, rotary, q_norm, k_norm)
        sinks = parameters.vectors[operation.sinks] if operation.sinks else None
        scoring = Scoring(attention.scale, attention.softcap, sinks)
        return self._ops.attend(queries, cache, step, rotary, scoring).flatten(1)

    def _project(self, x: Tensor, first_matrix: str, step: StepT) -> Tensor:
        parts = [self._ops.linear(x, matrix) for matrix in self._parameters.products[first_matrix]]
        y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        self._ops.add_adapters(y, x, self._parameters.columns[first_matrix], step)
        return y

    def _project_heads(self, operation: f.ProjectHeads, arrays: _Arrays, step: StepT) -> Tensor:
        heads = arrays[operation.source.name].unflatten(1, (operation.heads, -1))
        passed, x = heads[..., : operation.passed], heads[..., operation.passed :]
        y = self._ops.linear_by_head(x, self._parameters.matrices[operation.matrix])
        self._ops.add_adapters_by_head(y, x, operation.matrix, step)
        return (torch.cat([passed, y], dim=-1) if operation.passed else y).flatten(1)
