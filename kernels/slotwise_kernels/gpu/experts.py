"""A mixture of experts, routed on the device so that a CUDA graph can capture it."""

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels.gpu.language import await_inputs, ceil_div, early_launch, kernel, next_power_of_2
from slotwise_kernels.gpu.matmul import Assignment, product
from slotwise_kernels.gpu.pointwise import activate
from slotwise_kernels.gpu.tiles import Tiles
from slotwise_kernels.layers.ops import Mixture
from slotwise_kernels.layers.spec import Activation

MAX_EXPERTS = 256


@kernel("tokens", "total", "active", "renormalize")
def _route_kernel(
    chosen: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    total: tl.tensor,
    active: tl.tensor,
    renormalize: tl.tensor,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    await_inputs()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    experts = tl.arange(0, EXPERTS)[None, :]
    real, exists = rows < tokens, experts < total
    scores = tl.load(logits + rows[:, None] * total + experts, real[:, None] & exists, 0.0)
    scores = tl.where(exists, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    # A token whose scores are NaN must still choose distinct experts, or it would overrun their lists.
    left = tl.where(exists, tl.where(weights > 0, weights, 0.0), -1.0)
    ranks = tl.full([ROWS, EXPERTS], -1, tl.int32)
    for rank in range(active):
        best = tl.min(tl.where(left == tl.max(left, 1)[:, None], experts, EXPERTS), 1)
        taken = experts == best[:, None]
        ranks, left = tl.where(taken, rank, ranks), tl.where(taken, -1.0, left)
    mass = tl.sum(tl.where((ranks >= 0) | (renormalize == 0), weights, 0.0), 1)
    pairs, stored = rows[:, None] * active + ranks, real[:, None] & (ranks >= 0)
    tl.store(chosen + pairs, experts, stored)
    tl.store(shares + pairs, weights / mass[:, None], stored)


@kernel("tokens", "total_pairs")
def _assign_kernel(
    pairs: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    tokens: tl.tensor,
    total_pairs: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:
    await_inputs()
    expert = tl.program_id(0)
    count = 0
    for first in range(0, total_pairs, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        mine = (tl.load(chosen + pair, pair < total_pairs, -1) == expert).to(tl.int32)
        tl.store(pairs + expert * tokens + count + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        count += tl.sum(mine, 0)
    tl.store(counts + expert, count)


@kernel("tokens")
def _combine_kernel(
    result: tl.tensor,
    branches: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ACTIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < width)
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for rank in tl.static_range(ACTIVE):
        pairs = rows * ACTIVE + rank
        branch = tl.load(branches + pairs * width + columns, inside, 0.0).to(tl.float32)
        total += branch * tl.load(shares + pairs, rows < tokens, 0.0)
    tl.store(result + rows * width + columns, total, inside)


def mix(x: Tensor, logits: Tensor, mixture: Mixture, activation: Activation, tiles: Tiles) -> Tensor:
    """`logits` are the router's, float32 [tokens, experts]."""
    (tokens, width), experts = x.shape, mixture.experts
    total_pairs, early = tokens * experts.active, early_launch()
    chosen, shares = x.new_empty(total_pairs, dtype=torch.int32), logits.new_empty(total_pairs)
    # One warp for a token, so that ranking its experts needs no shared memory.
    _route_kernel[(tokens,)](
        chosen,
        shares,
        logits,
        tokens,
        experts.total,
        experts.active,
        int(experts.renormalize),
        ROWS=1,
        EXPERTS=next_power_of_2(experts.total),
        num_warps=1,
        launch_pdl=early,
    )
    pairs, counts = chosen.new_empty(experts.total, tokens), chosen.new_empty(experts.total)
    _assign_kernel[(experts.total,)](
        pairs, counts, chosen, tokens, total_pairs, PAIRS=2048, num_warps=8, launch_pdl=early
    )

    assignment = Assignment(pairs, counts, total_pairs)
    hidden = activate(product(x, mixture.gate_up, x.dtype, tiles, assignment), activation, gated=True)
    branches = product(hidden, mixture.down, x.dtype, tiles, assignment)
    result = x.new_empty(tokens, width)
    rows, columns = 4, 256
    _combine_kernel[ceil_div(tokens, rows), ceil_div(width, columns)](
        result, branches, shares, tokens, width, experts.active, rows, columns, launch_pdl=early
    )
    return result
