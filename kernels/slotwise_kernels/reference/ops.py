"""Every kernel in plain PyTorch: the definition that the fast ones are tested against.

A layer's cache is [2 (keys, values), blocks, kv_heads, BLOCK_TOKENS, head_dim].
"""

from collections.abc import Callable, Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.batch import BLOCK_TOKENS, REGION_QUERY_POSITION
from slotwise_kernels.layers.ops import Matrix, Mixture, Norm, Rotary
from slotwise_kernels.layers.spec import Activation, WeightFormat
from slotwise_kernels.layers.step_tensors import StepTensors
from slotwise_kernels.reference.rounding import round_to_format


def pack(weight: Tensor, bias: Tensor | None, weight_format: WeightFormat, device: torch.device) -> Matrix:
    """Copy a checkpoint's matrix. Here it is rounded to the format, but stays float32."""
    return Matrix(
        round_to_format(weight, weight_format).to(device),
        None if bias is None else bias.to(device, torch.float32, copy=True),
    )


def embed(token_ids: Tensor, matrix: Matrix) -> Tensor:
    """[tokens] -> [tokens, hidden]. The result's type is that of all activations."""
    return matrix.weight[token_ids]


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    """[rows, inputs] -> [rows, outputs]"""
    return functional.linear(x, matrix.weight, matrix.bias)


def logits(x: Tensor, matrix: Matrix) -> Tensor:
    """`linear`, with a float32 result."""
    return linear(x, matrix).float()


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Over the last axis of [rows, hidden] or [rows, heads, head_dim], computing in float32."""
    y = x.float()
    if norm.centered:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return (y if norm.bias is None else y + norm.bias).to(x.dtype)


def add_normalize(residual: Tensor, branch: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The sum, and the sum normalized."""
    total = residual + branch
    return total, normalize(total, norm)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """act(x); or, if gated, act(gate) * up, where x is [rows, gate then up]."""
    if gated:
        gate, up = x.chunk(2, dim=-1)
        return activate(gate, activation, gated=False) * up
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
    """Rotate x [rows, heads, head_dim] to positions [rows]; float32.

    The angles are float64, since float32 is off by 0.03 radians at a position of a million.
    """
    pairs = len(frequencies)
    angles = positions[:, None, None] * frequencies
    cos, sin = (angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()
    first, second, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def rotate_and_store(
    qkv: Tensor, cache: Tensor, step: StepTensors, rotary: Rotary, q_norm: Norm | None, k_norm: Norm | None
) -> Tensor:
    """Normalize and rotate qkv [tokens, heads + 2 * kv_heads, head_dim], and cache its keys and values.

    Returns the queries as each region needs them, [tokens, MAX_REGIONS, heads, head_dim]. Those of an
    empty region are undefined.
    """
    kv_heads = cache.shape[2]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    q = q if q_norm is None else normalize(q, q_norm)
    k = k if k_norm is None else normalize(k, k_norm)
    k = rotate(k, step.key_positions[rotary.kind], rotary.frequencies, rotary.amplitude)
    real = step.slots >= 0
    slots = step.slots[real]
    for half, rows in zip(cache, (k, v), strict=True):
        half[slots // BLOCK_TOKENS, :, slots % BLOCK_TOKENS] = rows[real].to(cache.dtype)
    positions = step.regions[rotary.kind, :, :, REGION_QUERY_POSITION]
    queries = [rotate(q, region, rotary.frequencies, rotary.amplitude) for region in positions.T]
    return torch.stack(queries, dim=1).to(qkv.dtype)


def attend(queries: Tensor, cache: Tensor, step: StepTensors, rotary: Rotary, scale: float) -> Tensor:
    """Attend `rotate_and_store`'s queries to their regions (`batch.Layout`). [tokens, heads, head_dim]

    Only slots inside some region of a chunk are read, so what else a block holds never matters.
    """
    result = torch.zeros_like(queries[:, 0])
    for chunk, (first, last) in enumerate(pairwise(step.first_rows.tolist())):
        scores, values = [], []
        for index, region in enumerate(step.regions[rotary.kind, first:last].unbind(1)):
            start, end, _, near = region.T
            used = end > start
            if not used.any():
                continue
            positions = torch.arange(int(start[used].min()), int(end[used].max()), device=cache.device)
            keys, region_values = _read(cache, step, chunk, positions)
            if near.any():
                keys = rotate(keys, positions - positions // step.groups[chunk], rotary.frequencies)
            q = queries[first:last, index].float()
            # t: query, j: key, h: kv head, g: one of the query heads that share it
            score = torch.einsum("thgd,jhd->hgtj", q.unflatten(1, (keys.shape[1], -1)), keys)
            outside = (positions < start[:, None]) | (positions >= end[:, None])
            scores.append((score * scale).masked_fill(outside, -torch.inf))
            values.append(region_values)
        if scores:
            weights = torch.cat(scores, dim=-1).softmax(-1)
            result[first:last] = torch.einsum("hgtj,jhd->thgd", weights, torch.cat(values)).flatten(1, 2)
    return result


def _expert(stack: Matrix, expert: int) -> Matrix:
    return Matrix(stack.weight[expert], None if stack.bias is None else stack.bias[expert])


def mix(
    x: Tensor, mixture: Mixture, activation: Activation, unstack: Callable[[Matrix, int], Matrix] = _expert
) -> Tensor:
    """Send each row of x [rows, hidden] through its experts, and add up their shares; same shape.

    `unstack` gives one expert's float32 matrix, which lets another backend's weights be used.
    """
    experts = mixture.experts
    ranked = logits(x, mixture.router).softmax(-1).sort(dim=-1, descending=True, stable=True)
    shares, chosen = ranked.values[:, : experts.active], ranked.indices[:, : experts.active]
    if experts.renormalize:
        shares = shares / shares.sum(-1, keepdim=True)
    result = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        hidden = activate(linear(x[rows], unstack(mixture.gate_up, expert)), activation, gated=True)
        result[rows] += linear(hidden, unstack(mixture.down, expert)) * shares[rows, ranks, None]
    return result


def add_adapters(y: Tensor, x: Tensor, columns: Mapping[str, slice], step: StepTensors) -> None:
    """Add each token's LoRA term to y, the product of x with the matrices that `columns` names."""
    for adapter, rows in step.adapter_rows:
        for name, share in columns.items():
            if factors := adapter.matrices.get(name):
                a, b = (factor.to(x) for factor in factors)
                y[rows, share] += x[rows] @ a.T @ b.T


def _read(cache: Tensor, step: StepTensors, chunk: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """One sequence's keys and values, each float32 [positions, kv_heads, head_dim]."""
    numbers = positions // BLOCK_TOKENS
    indices = torch.where(numbers < step.kept_blocks[chunk], numbers, numbers - step.gap_blocks[chunk])
    blocks, slots = step.tables[chunk, indices], positions % BLOCK_TOKENS
    return cache[0][blocks, :, slots].float(), cache[1][blocks, :, slots].float()
