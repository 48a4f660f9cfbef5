"""The per-head norms, the rotation of queries and keys, and the cache write, in one launch."""

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels import batch
from slotwise_kernels.gpu.language import (
    await_inputs,
    ceil_div,
    early_launch,
    fp8_as_bytes,
    kernel,
    next_power_of_2,
    to_fp8,
)
from slotwise_kernels.gpu.layout import (
    BLOCK_TOKENS,
    MAX_REGIONS,
    REGION_END,
    REGION_FIELDS,
    REGION_QUERY_POSITION,
    REGION_START,
    GpuStep,
)
from slotwise_kernels.layers.ops import Heads, Norm, Rotary

_TILE_VALUES = 1024
_KEPT_TURN, _PICTURE_FIELDS, _WINDOW_REGION = map(
    tl.constexpr, (batch.KEPT_TURN, batch.PICTURE_FIELDS, batch.WINDOW_REGION)
)


@kernel()
def turns_per_position(radians: tl.tensor) -> tl.tensor:
    return radians * tl.full([], 0.15915494309189535, tl.float64)


@kernel()
def cos_sin(positions: tl.tensor, rates: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the angles at `positions`, as float32; `rates` are float64 turns per position.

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
    return 1 - 2 * sin * sin, 2 * sin * cos


@kernel()
def _load_halves(
    heads: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    in_half: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    CENTERED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The `first` and `second` dimensions of each head as float32, normalized if there is a weight."""
    x = tl.load(heads + first, real & in_half, 0.0).to(tl.float32)
    y = tl.load(heads + second, real & in_half, 0.0).to(tl.float32)
    if weight is not None:
        if CENTERED:
            mean = tl.sum(x + y, 1)[:, None] / HEAD_DIM
            x, y = tl.where(in_half, x - mean, 0.0), tl.where(in_half, y - mean, 0.0)
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1)[:, None] / HEAD_DIM + eps)
        x *= scale * tl.load(weight + first, in_half, 0.0)
        y *= scale * tl.load(weight + second, in_half, 0.0)
        if bias is not None:
            x += tl.load(bias + first, in_half, 0.0)
            y += tl.load(bias + second, in_half, 0.0)
    return x, y


@kernel()
def _store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, to_fp8(values), mask)
    else:
        tl.store(pointers, values, mask)


@kernel()
def _store_turned(
    first: tl.tensor,
    second: tl.tensor,
    mask: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    position: tl.tensor,
    rates: tl.tensor,
    gain: tl.tensor,
) -> None:
    cos, sin = cos_sin(position, rates)
    cos, sin = cos * gain, sin * gain
    _store(first, x * cos - y * sin, mask)
    _store(second, y * cos + x * sin, mask)


@kernel()
def _rotary_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    slots: tl.tensor,
    key_positions: tl.tensor,
    regions: tl.tensor,
    frequencies: tl.tensor,
    pictures: tl.tensor,
    axes: tl.tensor,
    q_weight: tl.tensor,
    q_bias: tl.tensor,
    k_weight: tl.tensor,
    k_bias: tl.tensor,
    eps: tl.tensor,
    amplitude: tl.tensor,
    CENTERED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    STRIDE: tl.constexpr,
    GROWTH: tl.constexpr,
    PERIOD: tl.constexpr,
) -> None:
    """A program takes one token, and ROWS of its query heads or of its kv heads. They share their angles.

    A latent cache has no `values`, and a layer that shares another's cache has no kv heads.
    """
    token, first_head = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS
    query_rows: tl.constexpr = (HEADS + ROWS - 1) // ROWS * ROWS
    # The dimensions that are not rotated are paired up as well, with a frequency of 0.
    pair = tl.arange(0, HALF)[None, :]
    turned, in_half = pair < PAIRS, pair < HEAD_DIM // 2
    first, second = pair, pair + PAIRS
    if 2 * PAIRS < HEAD_DIM:
        first, second = pair + tl.where(turned, 0, PAIRS), pair + tl.where(turned, PAIRS, HEAD_DIM // 2)
    rates = turns_per_position(tl.load(frequencies + pair, turned, 0.0))
    gain = tl.where(turned, amplitude, 1.0)
    qkv += token * STRIDE
    if pictures is not None:  # see `batch.ChunkPictures`
        turn = tl.load(pictures + token * _PICTURE_FIELDS + tl.load(axes + pair, turned, 0))
        kept_turn = tl.load(pictures + token * _PICTURE_FIELDS + _KEPT_TURN)

    await_inputs()
    if first_head < query_rows:
        head = first_head + tl.arange(0, ROWS)[:, None]
        real = head < HEADS
        numbers = tl.arange(0, MAX_REGIONS)
        region = regions + (token * MAX_REGIONS + numbers) * REGION_FIELDS
        used = tl.load(region + REGION_END) > tl.load(region + REGION_START)
        positions = tl.where(used, tl.load(region + REGION_QUERY_POSITION), -1)
        x, y = _load_halves(
            qkv + head * HEAD_DIM, real, first, second, in_half, q_weight, q_bias, eps, CENTERED, HEAD_DIM
        )
        if GROWTH != 0:
            place = tl.load(regions + (token * MAX_REGIONS + 1) * REGION_FIELDS + REGION_QUERY_POSITION)
            growth = 1 + GROWTH * tl.log(1 + (place // PERIOD).to(tl.float32))
            x, y = x * growth, y * growth
        for number in range(MAX_REGIONS):
            position = tl.max(tl.where(numbers == number, positions, -1), 0)
            if position >= 0:
                query = queries + ((token * MAX_REGIONS + number) * HEADS + head) * HEAD_DIM
                if pictures is not None:
                    place_of_pair = position + turn + tl.where(number < _WINDOW_REGION, kept_turn, 0)
                else:
                    place_of_pair = position
                _store_turned(query + first, query + second, real & in_half, x, y, place_of_pair, rates, gain)
    else:
        head = first_head - query_rows + tl.arange(0, ROWS)[:, None]
        real = head < KV_HEADS
        slot, key_position = tl.load(slots + token).to(tl.int64), tl.load(key_positions + token)
        if pictures is not None:
            key_position = key_position + turn
        key = qkv + (HEADS + head) * HEAD_DIM
        x, y = _load_halves(key, real, first, second, in_half, k_weight, k_bias, eps, CENTERED, HEAD_DIM)
        dims = tl.arange(0, 2 * HALF)[None, :]
        if values is not None:
            value = tl.load(key + KV_HEADS * HEAD_DIM + dims, real & (dims < HEAD_DIM), 0.0)
        if slot >= 0:
            at = ((slot // BLOCK_TOKENS * KV_HEADS + head) * BLOCK_TOKENS + slot % BLOCK_TOKENS) * HEAD_DIM
            cached = keys + at
            _store_turned(cached + first, cached + second, real & in_half, x, y, key_position, rates, gain)
            if values is not None:
                _store(values + at + dims, value, real & (dims < HEAD_DIM))


def _side_by_side(heads: Heads) -> Tensor:
    """A tensor whose rows start with a token's queries, keys and values. Mostly a product left them so."""
    first, *others = parts = [part for part in heads if part is not None]
    end = first.storage_offset() + first.shape[1]
    for part in others:
        if part.untyped_storage() is not first.untyped_storage() or part.storage_offset() != end:
            return torch.cat(parts, dim=1)
        end += part.shape[1]
    return first


def rotate_and_store(
    inputs: Heads, cache: Tensor, step: GpuStep, rotary: Rotary, q_norm: Norm | None, k_norm: Norm | None
) -> Tensor:
    assert cache.is_contiguous()
    cache = fp8_as_bytes(cache)
    qkv, head_dim = _side_by_side(inputs), cache.shape[-1]
    tokens, heads = len(qkv), inputs.queries.shape[1] // head_dim
    kv_heads = 0 if inputs.keys is None else cache.shape[2]
    queries = qkv.new_empty(tokens, batch.MAX_REGIONS, heads, head_dim)
    dims = next_power_of_2(max(head_dim, 64))
    rows = _TILE_VALUES // dims
    norm = q_norm or k_norm  # a model's norms differ only in their tensors
    _rotary_kernel[tokens, ceil_div(heads, rows) + ceil_div(kv_heads, rows)](
        queries,
        cache[0],
        cache[1] if len(cache) == 2 else None,
        qkv,
        step.slots[int(rotary.sliding)],
        step.key_positions[rotary.kind],
        step.regions[rotary.kind],
        rotary.frequencies,
        *((step.pictures.table, rotary.axes) if step.pictures and rotary.axes is not None else (None, None)),
        *((q_norm.weight, q_norm.bias) if q_norm else (None, None)),
        *((k_norm.weight, k_norm.bias) if k_norm else (None, None)),
        eps=norm.eps if norm else 0.0,
        amplitude=float(rotary.amplitude),
        CENTERED=norm.centered if norm else False,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAIRS=len(rotary.frequencies),
        ROWS=rows,
        HALF=dims // 2,
        STRIDE=qkv.stride(0),
        GROWTH=float(rotary.query_growth),
        PERIOD=rotary.query_period,
        num_warps=2,
        launch_pdl=early_launch(),
    )
    return queries
