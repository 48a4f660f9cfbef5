"""Every kernel in plain PyTorch: the definition that the fast ones are tested against.

`layers/pool.py` gives the shapes of a layer's cache.
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.batch import BLOCK_TOKENS, KEPT_TURN, NO_STATE, REGION_QUERY_POSITION, WINDOW_REGION
from slotwise_kernels.layers.ops import (
    FP8,
    INPUT_GROUP,
    Heads,
    Matrix,
    Mixture,
    Norm,
    Recurrence,
    Rotary,
    Scoring,
)
from slotwise_kernels.layers.quantized import LARGEST_FP8, Stored, as_floats, round_to_8_bits
from slotwise_kernels.layers.spec import Activation, ClampedSwiglu, WeightFormat
from slotwise_kernels.layers.step_tensors import StepTensors
from slotwise_kernels.reference.rounding import round_to_format


def pack(weight: Stored, bias: Tensor | None, weight_format: WeightFormat, device: torch.device) -> Matrix:
    """Copy a checkpoint's matrix. Here it is rounded to the format, but stays float32."""
    return Matrix(
        round_to_format(as_floats(weight), weight_format).to(device),
        None if bias is None else bias.to(device, torch.float32, copy=True),
    )


def embed(token_ids: Tensor, matrix: Matrix) -> Tensor:
    """[tokens] -> [tokens, hidden]. The result's type is that of all activations."""
    return matrix.weight[token_ids]


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    """[rows, inputs] -> [rows, outputs]"""
    return functional.linear(_rounded(x, matrix.input_type), matrix.weight, matrix.bias)


def _rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        return x
    levels, scales = round_to_8_bits(x.flatten(0, -2), dtype, INPUT_GROUP)
    return (levels.float() * scales.repeat_interleave(INPUT_GROUP, 1)[:, : x.shape[-1]]).view(x.shape)


def linear_by_head(x: Tensor, stack: Matrix) -> Tensor:
    """[rows, heads, inputs] -> [rows, heads, outputs], each head with its own matrix."""
    return torch.einsum("thi,hoi->tho", _rounded(x, stack.input_type), stack.weight)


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


def add_normalize(
    residual: Tensor, branch: Tensor, norm: Norm, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The sum, times the one value of `scale`; and that normalized."""
    total = residual + branch if scale is None else (residual + branch) * scale
    return total, normalize(total, norm)


def activate(x: Tensor, activation: Activation | ClampedSwiglu, gated: bool) -> Tensor:
    """[rows, width] -> the same; or if `gated`, [rows, gate and then up] -> act(gate) * up"""
    if isinstance(activation, ClampedSwiglu):
        gates, up = x.chunk(2, dim=-1)
        gates, up = gates.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gates * torch.sigmoid(activation.alpha * gates) * (up + 1)
    if gated:
        gates, up = x.chunk(2, dim=-1)
        return gate(gates, up, activation)
    if activation == "sigmoid":
        return x.sigmoid()
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """act(gates) * values. Both are [rows, width], but `gates` may have a single column."""
    return activate(gates, activation, gated=False) * values


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
    """Rotate x [rows, heads, head_dim] to positions [rows], or [rows, pairs]; float32.

    The angles are float64, since float32 is off by 0.03 radians at a position of a million.
    """
    pairs = len(frequencies)
    angles = positions.reshape(len(x), 1, -1) * frequencies
    cos, sin = (angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()
    first, second, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def rotate_and_store(
    heads: Heads, cache: Tensor, step: StepTensors, rotary: Rotary, q_norm: Norm | None, k_norm: Norm | None
) -> Tensor:
    """Normalize and rotate the queries and keys, and cache the keys and values, if there are any.

    Returns the queries as each region needs them, [tokens, MAX_REGIONS, heads, head_dim]. Those of an
    empty region are undefined.
    """
    q = heads.queries.unflatten(1, (-1, cache.shape[-1]))
    turn: Tensor | int = 0
    kept_turn: Tensor | int = 0
    if step.pictures and rotary.axes is not None:
        turn = step.pictures.table[:, rotary.axes]
        kept_turn = turn + step.pictures.table[:, KEPT_TURN, None]
    if heads.keys is not None and heads.values is not None:
        k, v = (part.unflatten(1, (cache.shape[2], -1)) for part in (heads.keys, heads.values))
        k = k if k_norm is None else normalize(k, k_norm)
        k = rotate(k, step.key_positions[rotary.kind, :, None] + turn, rotary.frequencies, rotary.amplitude)
        slots = step.slots[int(rotary.sliding)]
        real = slots >= 0
        for half, rows in zip(cache, (k, v) if len(cache) == 2 else [torch.cat([k, v], -1)], strict=True):
            rows = rows.clamp(-LARGEST_FP8, LARGEST_FP8) if cache.dtype == FP8 else rows
            half[slots[real] // BLOCK_TOKENS, :, slots[real] % BLOCK_TOKENS] = rows[real].to(cache.dtype)
    q = q if q_norm is None else normalize(q, q_norm)
    positions = step.regions[rotary.kind, :, :, REGION_QUERY_POSITION]
    if rotary.query_growth:
        places = positions[:, 1, None, None]  # the query's position for the kept prefix, ungrouped
        q = q * (1 + rotary.query_growth * torch.log1p((places // rotary.query_period).float()))
    turned = (own[:, None] + (kept_turn if n < WINDOW_REGION else turn) for n, own in enumerate(positions.T))
    queries = [rotate(q, region, rotary.frequencies, rotary.amplitude) for region in turned]
    return torch.stack(queries, dim=1).to(heads.queries.dtype)


def attend(queries: Tensor, cache: Tensor, step: StepTensors, rotary: Rotary, scoring: Scoring) -> Tensor:
    """Attend `rotate_and_store`'s queries to their regions (`batch.Layout`). [tokens, heads, value size]

    Only slots inside some region of a chunk are read, so what else a block holds never matters.
    """
    first_value = 2 * len(rotary.frequencies) if len(cache) == 1 else 0  # a latent follows the rotated part
    result = torch.zeros_like(queries[:, 0, :, first_value:])
    for chunk, (first, last) in enumerate(pairwise(step.first_rows.tolist())):
        scores, values = [], []
        for index, region in enumerate(step.regions[rotary.kind, first:last].unbind(1)):
            start, end, _, near = region.T
            used = end > start
            if not used.any():
                continue
            positions = torch.arange(int(start[used].min()), int(end[used].max()), device=cache.device)
            keys, region_values = _read(cache, step, rotary, chunk, positions)
            if near.any():
                keys = rotate(keys, positions - positions // step.groups[chunk], rotary.frequencies)
            q = queries[first:last, index].float()
            # t: query, j: key, h: kv head, g: one of the query heads that share it
            score = torch.einsum("thgd,jhd->hgtj", q.unflatten(1, (keys.shape[1], -1)), keys) * scoring.scale
            if scoring.softcap:
                score = torch.tanh(score / scoring.softcap) * scoring.softcap
            outside = (positions < start[:, None]) | (positions >= end[:, None])
            scores.append(score.masked_fill(outside, -torch.inf))
            values.append(region_values[..., first_value:])
        if scores:
            if scoring.sinks is not None:
                scores.append(scoring.sinks.view(*scores[0].shape[:2], 1, 1).expand(-1, -1, last - first, 1))
                values.append(torch.zeros_like(values[0][:1]))
            weights = torch.cat(scores, dim=-1).softmax(-1)
            result[first:last] = torch.einsum("hgtj,jhd->thgd", weights, torch.cat(values)).flatten(1, 2)
    return result


def recur(
    qkv: Tensor, beta: Tensor, decay: Tensor, states: Tensor, step: StepTensors, recurrence: Recurrence
) -> Tensor:
    """`forward.Recur` for each chunk, from its source state, storing the states that the step asks for.

    qkv: [tokens, channels]; beta, decay: [tokens, value heads]; result: [tokens, value heads * value_dim]
    """
    net, shape = recurrence.net, recurrence.net.state
    keys, sharing = net.num_key_heads * net.key_dim, net.num_value_heads // net.num_key_heads
    strengths = beta.float().sigmoid()
    fades = torch.exp(-recurrence.decay_rate * functional.softplus(decay.float() + recurrence.decay_bias))
    result = qkv.new_zeros(len(qkv), net.num_value_heads, net.value_dim)
    slots, bounds = step.state_slots.tolist(), pairwise(step.first_rows.tolist())
    for source, (first, last) in zip(step.state_sources.tolist(), bounds, strict=True):
        state = states.new_zeros(shape.num_values) if source == NO_STATE else states[source]
        history, memory = state.tensor_split([math.prod(shape.history)])
        inputs, memory = (
            torch.cat([history.view(shape.history), qkv[first:last].float()]),
            memory.view(shape.memory),
        )
        mixed = functional.silu((inputs.unfold(0, net.conv_width, 1) * recurrence.conv).sum(-1))
        q, k, v = mixed.tensor_split([keys, 2 * keys], dim=1)
        q, k = (_unit(x.unflatten(1, (-1, net.key_dim))).repeat_interleave(sharing, dim=1) for x in (q, k))
        q, v = q * net.key_dim**-0.5, v.unflatten(1, (-1, net.value_dim))
        for at, token in enumerate(range(first, last)):
            memory = memory * fades[token, :, None, None]
            change = (v[at] - (k[at, :, :, None] * memory).sum(1)) * strengths[token, :, None]
            memory = memory + k[at, :, :, None] * change[:, None, :]
            result[token] = (q[at, :, :, None] * memory).sum(1)
            if slots[token] != NO_STATE:
                states[slots[token]] = torch.cat(
                    [inputs[at + 1 : at + net.conv_width].flatten(), memory.flatten()]
                )
    return result.flatten(1)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def choose_experts(router_logits: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Each row's experts and their shares, both [rows, active]."""
    experts = mixture.experts
    scores = router_logits.sigmoid() if experts.scores == "sigmoid" else router_logits.softmax(-1)
    merits = scores if mixture.choice_bias is None else scores + mixture.choice_bias
    if groups := experts.groups:
        grouped = merits.unflatten(1, (groups.total, -1))
        totals = grouped.topk(groups.ranked_by).values.sum(-1)
        losers = totals.sort(dim=-1, descending=True, stable=True).indices[:, groups.active :]
        merits = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = merits.sort(dim=-1, descending=True, stable=True).indices[:, : experts.active]
    shares = scores.gather(1, chosen)
    if experts.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return chosen, shares if mixture.scales is None else shares * mixture.scales[chosen]


def mix(
    x: Tensor,
    router_x: Tensor,
    mixture: Mixture,
    activation: Activation,
    unstack: Callable[[Matrix, int], Matrix] = Matrix.expert,
) -> Tensor:
    """Send each row of x [rows, hidden] through the experts that its row of `router_x` chooses; same shape.

    `unstack` gives one expert's float32 matrix, which lets another backend's weights be used.
    """
    chosen, shares = choose_experts(logits(router_x, mixture.router), mixture)
    result = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        hidden = linear(x[rows], unstack(mixture.gate_up, expert))
        hidden = activate(hidden, mixture.experts.swiglu or activation, gated=True)
        result[rows] += linear(hidden, unstack(mixture.down, expert)) * shares[rows, ranks, None]
    return result


def add_adapters(y: Tensor, x: Tensor, columns: Mapping[str, slice], step: StepTensors) -> None:
    """Add each token's LoRA term to y, the product of x with the matrices that `columns` names."""
    for adapter, rows in step.adapter_rows:
        for name, share in columns.items():
            if factors := adapter.matrices.get(name):
                a, b = (factor.to(x) for factor in factors)
                y[rows, share] += x[rows] @ a.T @ b.T


def add_adapters_by_head(y: Tensor, x: Tensor, name: str, step: StepTensors) -> None:
    """The same for y, the result of `linear_by_head` with the matrix `name`."""
    for adapter, rows in step.adapter_rows:
        if factors := adapter.matrices.get(name):
            a, b = (Matrix(factor.to(x)) for factor in factors)
            y[rows] += linear_by_head(linear_by_head(x[rows], a), b)


def _read(
    cache: Tensor, step: StepTensors, rotary: Rotary, chunk: int, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """One sequence's keys and values, each float32 [positions, kv_heads, head_dim]."""
    numbers = positions // BLOCK_TOKENS
    indices = torch.where(numbers < step.kept_blocks[chunk], numbers, numbers - step.gap_blocks[chunk])
    blocks, slots = step.tables[int(rotary.sliding), chunk, indices], positions % BLOCK_TOKENS
    return cache[0][blocks, :, slots].float(), cache[-1][blocks, :, slots].float()
