"""The per-head norms, the rotation of queries and keys, and the cache write, in one launch."""

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels import batch
from slotwise_kernels.gpu.language import absent, ceil_div, kernel, padded_head_dim
from slotwise_kernels.gpu.step import GpuStep
from slotwise_kernels.torch_ops import Norm, Rotary

BLOCK_TOKENS = tl.constexpr(batch.BLOCK_TOKENS)
MAX_REGIONS = tl.constexpr(batch.MAX_REGIONS)
REGION_FIELDS = tl.constexpr(4)
REGION_START = tl.constexpr(batch.REGION_START)
REGION_END = tl.constexpr(batch.REGION_END)
_REGION_QUERY_POSITION = tl.constexpr(batch.REGION_QUERY_POSITION)
_KEY_PASS = tl.constexpr(2)  # keys are turned along with this region's queries, which few tokens lack
_TILE_VALUES = 1024


@kernel()
def pairing(dims: tl.tensor, frequencies: tl.tensor, pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each dimension's partner, and its float64 turns per position: negative in a pair's first half."""
    first, turned = dims < pairs, dims < 2 * pairs
    partners = tl.where(turned, tl.where(first, dims + pairs, dims - pairs), dims)
    radians = tl.load(frequencies + tl.minimum(dims, partners), turned, 0.0)
    return partners, tl.where(first, -radians, radians) * tl.full([], 0.15915494309189535, tl.float64)


@kernel()
def turn(x: tl.tensor, partner: tl.tensor, positions: tl.tensor, rates: tl.tensor) -> tl.tensor:
    """Rotate float32 x to `positions`, given `pairing`'s rates and each value's partner.

    Whole turns are taken off in float64. What is left suits a short series, whereas tl.sin would
    inline a range reduction of its own for every value of the tile.
    """
    turns = positions.to(tl.float64) * rates
    half = (turns - tl.floor(turns + 0.5)).to(tl.float32) * 3.141592653589793  # half the angle
    s = half * half
    sin = 1 / 120 + s * (-1 / 5040 + s * (1 / 362880 - s * (1 / 39916800)))
    sin = half * (1 + s * (-1 / 6 + s * sin))
    cos = -1 / 720 + s * (1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600)))
    cos = 1 + s * (-1 / 2 + s * (1 / 24 + s * cos))
    return x * (1 - 2 * sin * sin) + partner * (2 * sin * cos)


@kernel()
def _normalized(
    x: tl.tensor,
    partner: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    partners: tl.tensor,
    head_dim: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    centered: tl.tensor,
    biased: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Apply a per-head norm to the chosen `rows` of x, and of its partners."""
    in_head = dims < head_dim
    mean = tl.where(centered != 0, tl.sum(x, 1)[:, None] / head_dim, 0.0)
    deviation = tl.where(in_head, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(deviation * deviation, 1)[:, None] / head_dim + eps)
    with_bias = dims < biased * head_dim
    own = deviation * scale * tl.load(weight + dims, in_head, 0.0) + tl.load(bias + dims, with_bias, 0.0)
    other = (partner - mean) * scale * tl.load(weight + partners, in_head, 0.0)
    other += tl.load(bias + partners, with_bias, 0.0)
    return tl.where(rows, own, x), tl.where(rows, other, partner)


@kernel("num_rows", "heads", "kv_heads", "pairs", "q_normed", "q_biased", "k_normed", "k_biased", "centered")
def _rotary_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    slots: tl.tensor,
    key_positions: tl.tensor,
    regions: tl.tensor,
    frequencies: tl.tensor,
    q_weight: tl.tensor,
    q_bias: tl.tensor,
    q_normed: tl.tensor,
    q_biased: tl.tensor,
    k_weight: tl.tensor,
    k_bias: tl.tensor,
    k_normed: tl.tensor,
    k_biased: tl.tensor,
    eps: tl.tensor,
    centered: tl.tensor,
    num_rows: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    pairs: tl.tensor,
    amplitude: tl.tensor,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    # A row is one head of one token: a query, a key or a value.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    real, in_head = rows < num_rows, dims < head_dim
    token, head = (rows // (heads + 2 * kv_heads)).to(tl.int64), rows % (heads + 2 * kv_heads)
    slot = tl.load(slots + token, real, -1)
    is_query = real & (head < heads)
    is_key = (slot >= 0) & (head >= heads) & (head < heads + kv_heads)
    is_value = (slot >= 0) & (head >= heads + kv_heads)
    kv_head = tl.where(is_value, head - heads - kv_heads, head - heads)
    cached = ((slot // BLOCK_TOKENS * kv_heads + kv_head) * BLOCK_TOKENS + slot % BLOCK_TOKENS) * head_dim

    partners, rates = pairing(dims, frequencies, pairs)
    source = qkv + rows.to(tl.int64) * head_dim
    x = tl.load(source + dims, real & in_head, 0.0)
    tl.store(values + cached + dims, x, is_value & in_head)
    x = x.to(tl.float32)
    partner = tl.load(source + partners, real & in_head, 0.0).to(tl.float32)
    if q_normed != 0:
        x, partner = _normalized(
            x, partner, is_query, dims, partners, head_dim, q_weight, q_bias, eps, centered, q_biased
        )
    if k_normed != 0:
        x, partner = _normalized(
            x, partner, is_key, dims, partners, head_dim, k_weight, k_bias, eps, centered, k_biased
        )

    gain = tl.where(dims < 2 * pairs, amplitude, 1.0)
    key_position = tl.load(key_positions + token, is_key, 0)
    for index in range(MAX_REGIONS):
        region = regions + (token * MAX_REGIONS + index) * REGION_FIELDS
        asks = tl.load(region + REGION_END, is_query, 0) > tl.load(region + REGION_START, is_query, 0)
        stores = is_key & (index == _KEY_PASS)
        if tl.max((asks | stores).to(tl.int32)) != 0:
            position = tl.where(asks, tl.load(region + _REGION_QUERY_POSITION, asks, 0), key_position)
            turned = turn(x, partner, position, rates) * gain
            query = ((token * MAX_REGIONS + index) * heads + head) * head_dim
            tl.store(queries + query + dims, turned, asks & in_head)
            tl.store(keys + cached + dims, turned, stores & in_head)


def rotate_and_store(
    qkv: Tensor, cache: Tensor, step: GpuStep, rotary: Rotary, q_norm: Norm | None, k_norm: Norm | None
) -> Tensor:
    assert qkv.is_contiguous() and cache.is_contiguous()
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = cache.shape[2]
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, batch.MAX_REGIONS, heads, head_dim)
    dims = padded_head_dim(head_dim)
    rows = _TILE_VALUES // dims
    norm = q_norm or k_norm  # a model's norms differ only in their tensors
    _rotary_kernel[(ceil_div(tokens * all_heads, rows),)](
        queries,
        *cache,
        qkv,
        step.slots,
        step.key_positions[rotary.kind],
        step.regions[rotary.kind],
        rotary.frequencies,
        *_norm_arguments(q_norm, qkv.device),
        *_norm_arguments(k_norm, qkv.device),
        eps=norm.eps if norm else 0.0,
        centered=int(norm.centered) if norm else 0,
        num_rows=tokens * all_heads,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        pairs=len(rotary.frequencies),
        amplitude=float(rotary.amplitude),
        ROWS=rows,
        DIMS=dims,
    )
    return queries


def _norm_arguments(norm: Norm | None, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    nothing = absent(torch.float32, device)
    if norm is None:
        return nothing, nothing, 0, 0
    return norm.weight, nothing if norm.bias is None else norm.bias, 1, int(norm.bias is not None)
