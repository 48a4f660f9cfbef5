"""A mixture of experts, routed on the device so that a CUDA graph can capture it."""

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels.gpu.language import (
    await_inputs,
    ceil_div,
    early_launch,
    kernel,
    next_power_of_2,
    sigmoid,
)
from slotwise_kernels.gpu.matmul import Assignment, product
from slotwise_kernels.gpu.pointwise import activate
from slotwise_kernels.gpu.tiles import Tiles
from slotwise_kernels.layers.ops import Mixture
from slotwise_kernels.layers.spec import Activation, ExpertGroups

MAX_EXPERTS = 512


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


@kernel()
def _rank(merits: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Each of the `count` best merits' rank, ties to the lower index; -1 for the others."""
    lanes = tl.arange(0, merits.shape[0])
    ranks = tl.full(merits.shape, -1, tl.int32)
    for rank in range(count):
        taken = lanes == tl.min(tl.where(merits == tl.max(merits, 0), lanes, merits.shape[0]), 0)
        ranks, merits = tl.where(taken, rank, ranks), tl.where(taken, float("-inf"), merits)
    return ranks


@kernel()
def _route_by_merit_kernel(
    chosen: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    TOTAL: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    RANKED_BY: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    GROUP_LANES: tl.constexpr,
) -> None:
    """`_route_kernel` with all the options of `spec.Experts`. A program takes one token."""
    await_inputs()
    token, experts = tl.program_id(0), tl.arange(0, EXPERT_LANES)
    exists = experts < TOTAL
    scores = tl.load(logits + token * TOTAL + experts, exists, float("-inf"))
    if SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 0))
        scores /= tl.sum(scores, 0)
    # A token whose scores are NaN must still choose distinct experts, or it would overrun their lists.
    merits = scores
    if choice_bias is not None:
        merits += tl.load(choice_bias + experts, exists, 0.0)
    merits = tl.where(exists, tl.where(tl.abs(merits) < 1e30, merits, 0.0), float("-inf"))
    if ACTIVE_GROUPS < GROUPS:
        members = tl.arange(0, GROUP_LANES)[:, None] == (experts // (TOTAL // GROUPS))[None, :]
        grouped = tl.where(members, merits[None, :], float("-inf"))
        totals = tl.max(grouped, 1)
        if RANKED_BY == 2:
            best = tl.min(tl.where(grouped == totals[:, None], experts[None, :], EXPERT_LANES), 1)
            totals += tl.max(tl.where(experts[None, :] == best[:, None], float("-inf"), grouped), 1)
        allowed = members & (_rank(totals, ACTIVE_GROUPS) >= 0)[:, None]
        merits = tl.max(tl.where(allowed, merits[None, :], float("-inf")), 0)
    ranks = _rank(merits, ACTIVE)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0), 0) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + experts, exists, 0.0)
    tl.store(chosen + token * ACTIVE + ranks, experts, ranks >= 0)
    tl.store(shares + token * ACTIVE + ranks, scores, ranks >= 0)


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


def _route(logits: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """For each pair of a token and a rank, the chosen expert and its share."""
    tokens, experts, early = len(logits), mixture.experts, early_launch()
    shares, lanes = logits.new_empty(tokens * experts.active), next_power_of_2(experts.total)
    chosen = shares.new_empty(len(shares), dtype=torch.int32)
    if experts.scores == "softmax" and not (experts.choice_bias or experts.groups or experts.scaled):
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
            EXPERTS=lanes,
            num_warps=1,
            launch_pdl=early,
        )
        return chosen, shares
    groups = experts.groups or ExpertGroups(1, 1, 1)
    _route_by_merit_kernel[(tokens,)](
        chosen,
        shares,
        logits,
        mixture.choice_bias,
        mixture.scales,
        TOTAL=experts.total,
        ACTIVE=experts.active,
        RENORMALIZE=experts.renormalize,
        SIGMOID=experts.scores == "sigmoid",
        GROUPS=groups.total,
        ACTIVE_GROUPS=groups.active,
        RANKED_BY=groups.ranked_by,
        EXPERT_LANES=lanes,
        GROUP_LANES=next_power_of_2(groups.total),
        num_warps=1,
        launch_pdl=early,
    )
    return chosen, shares


def mix(x: Tensor, logits: Tensor, mixture: Mixture, activation: Activation, tiles: Tiles) -> Tensor:
    """`logits` are the router's, float32 [tokens, experts]."""
    (tokens, width), experts = x.shape, mixture.experts
    total_pairs, early = tokens * experts.active, early_launch()
    chosen, shares = _route(logits, mixture)
    pairs, counts = chosen.new_empty(experts.total, tokens), chosen.new_empty(experts.total)
    _assign_kernel[(experts.total,)](
        pairs, counts, chosen, tokens, total_pairs, PAIRS=2048, num_warps=8, launch_pdl=early
    )

    assignment = Assignment(pairs, counts, total_pairs)
    hidden = product(x, mixture.gate_up, x.dtype, tiles, assignment)
    hidden = activate(hidden, experts.swiglu or activation, gated=True)
    branches = product(hidden, mixture.down, x.dtype, tiles, assignment)
    result = x.new_empty(tokens, width)
    rows, columns = 4, 256
    _combine_kernel[ceil_div(tokens, rows), ceil_div(width, columns)](
        result, branches, shares, tokens, width, experts.active, rows, columns, launch_pdl=early
    )
    return result
