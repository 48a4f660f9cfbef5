"""Gated DeltaNet (`forward.Recur`) in two launches: the convolution, and the delta rule.

A chunk's target state may be its source. So each program owns a part of the state, which no other reads:
some channels of the history, or some columns of one head's memory. Prompts and single tokens take the same
recurrence, so a token's result does not depend on its chunk.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from slotwise_kernels.gpu import step as packing
from slotwise_kernels.gpu.language import (
    await_inputs,
    ceil_div,
    early_launch,
    kernel,
    next_power_of_2,
    sigmoid,
)
from slotwise_kernels.gpu.layout import GpuStep
from slotwise_kernels.layers.ops import Recurrence

_FIRST_TOKEN, _LENGTH, _TABLE, _CHUNK_WORDS = map(
    tl.constexpr, (packing.FIRST_TOKEN, packing.LENGTH, packing.TABLE, packing.CHUNK_WORDS)
)
_CONV_TOKENS, _CONV_CHANNELS = 8, 128
_MEMORY_VALUES = 4096  # that a program keeps in registers
_GRID_CHUNKS = 256  # with more, programs take several
MAX_CONV_WIDTH = _CONV_TOKENS  # only a chunk's first tile of tokens may read the stored history
MAX_KEY_DIM = 256


@kernel("chunks_at")
def _conv_kernel(
    mixed: tl.tensor,
    qkv: tl.tensor,
    states: tl.tensor,
    weights: tl.tensor,
    packed: tl.tensor,
    slots: tl.tensor,
    sources: tl.tensor,
    chunks_at: tl.tensor,
    STRIDE: tl.constexpr,
    STATE_VALUES: tl.constexpr,
    NUM_CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """mixed = silu(the convolution). Tiles are [taps, tokens, channels], with the newest input last."""
    await_inputs()
    taps = tl.arange(0, TAPS)[:, None, None]
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    used = (taps < WIDTH) & (channels < NUM_CHANNELS)
    weight = tl.load(weights + channels * WIDTH + taps, used, 0.0)
    for index in range(tl.program_id(0), tl.load(packed), tl.num_programs(0)):
        chunk, source = packed + chunks_at + index * _CHUNK_WORDS, tl.load(sources + index).to(tl.int64)
        first_token, length = tl.load(chunk + _FIRST_TOKEN).to(tl.int64), tl.load(chunk + _LENGTH)
        for first in range(0, length, TOKENS):
            at = first + tl.arange(0, TOKENS)[None, :, None]
            inside, read = used & (at < length), at + taps - (WIDTH - 1)  # before the chunk if negative
            x = tl.load(qkv + (first_token + read) * STRIDE + channels, inside & (read >= 0), 0.0)
            history = states + source * STATE_VALUES + (at + taps) * NUM_CHANNELS + channels
            x = x.to(tl.float32) + tl.load(history, inside & (tl.where(source < 0, 0, read) < 0), 0.0)
            y = tl.sum(x * weight, 0, keep_dims=True)
            written = (at < length) & (channels < NUM_CHANNELS)
            tl.store(mixed + (first_token + at) * NUM_CHANNELS + channels, y * sigmoid(y), written)
            target = tl.load(slots + first_token + at, at < length, -1).to(tl.int64)
            tl.debug_barrier()  # all threads have read the source before any overwrites it
            kept = states + target * STATE_VALUES + (taps - 1) * NUM_CHANNELS + channels
            tl.store(kept, x, inside & (taps > 0) & (target >= 0))


@kernel()
def _softplus(x: tl.tensor) -> tl.tensor:
    """ln(1 + exp(x)). Where exp(x) is tiny, a series keeps the digits that adding 1 would lose."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@kernel("chunks_at")
def _delta_kernel(
    result: tl.tensor,
    mixed: tl.tensor,
    betas: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    packed: tl.tensor,
    slots: tl.tensor,
    sources: tl.tensor,
    chunks_at: tl.tensor,
    STRIDE: tl.constexpr,
    STATE_VALUES: tl.constexpr,
    HISTORY_VALUES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program keeps COLUMNS columns of one head's memory in registers, and walks through a chunk."""
    await_inputs()
    keys: tl.constexpr = KEY_HEADS * KEY_DIM
    values: tl.constexpr = VALUE_HEADS * VALUE_DIM
    head, rows = tl.program_id(1), tl.arange(0, ROWS)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = rows < KEY_DIM, columns < VALUE_DIM
    key_at, value_at = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + rows, head * VALUE_DIM + columns
    cells = HISTORY_VALUES + (head * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    in_memory = in_key[:, None] & in_value[None, :]
    rate, bias = tl.load(decay_rates + head), tl.load(decay_biases + head)
    for index in range(tl.program_id(0), tl.load(packed), tl.num_programs(0)):
        chunk, source = packed + chunks_at + index * _CHUNK_WORDS, tl.load(sources + index).to(tl.int64)
        first_token, length = tl.load(chunk + _FIRST_TOKEN).to(tl.int64), tl.load(chunk + _LENGTH)
        real_tokens = tl.where(tl.load(chunk + _TABLE) < 0, 0, length)
        memory = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
        if source >= 0:
            memory = tl.load(states + source * STATE_VALUES + cells, in_memory, 0.0)
        tl.debug_barrier()  # all threads have read the source before any overwrites it
        for at in range(real_tokens):
            token = first_token + at
            row = mixed + token * (2 * keys + values)
            q, k = tl.load(row + key_at, in_key, 0.0), tl.load(row + keys + key_at, in_key, 0.0)
            v = tl.load(row + 2 * keys + value_at, in_value, 0.0)
            q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6) * QUERY_SCALE
            k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
            memory *= tl.exp(-rate * _softplus(tl.load(decays + token * STRIDE + head).to(tl.float32) + bias))
            strength = sigmoid(tl.load(betas + token * STRIDE + head).to(tl.float32))
            memory += k[:, None] * ((v - tl.sum(k[:, None] * memory, 0)) * strength)[None, :]
            tl.store(result + token * values + value_at, tl.sum(q[:, None] * memory, 0), in_value)
            target = tl.load(slots + token).to(tl.int64)
            if target >= 0:
                tl.store(states + target * STATE_VALUES + cells, memory, in_memory)
        for at in range(real_tokens, length):  # padding
            tl.store(result + (first_token + at) * values + value_at, 0.0, in_value)


def recur(
    qkv: Tensor, beta: Tensor, decay: Tensor, states: Tensor, step: GpuStep, recurrence: Recurrence
) -> Tensor:
    assert states.is_contiguous() and beta.stride(0) == decay.stride(0)
    net, shape, tokens = recurrence.net, step.shape, len(qkv)
    slots, sources = step.packed[shape.states_at : shape.pictures_at].view(2, -1)
    layout, chunks = (step.packed, slots, sources, shape.tokens_at + tokens), min(tokens + 1, _GRID_CHUNKS)
    mixed = qkv.new_empty(tokens, net.channels, dtype=torch.float32)
    _conv_kernel[chunks, ceil_div(net.channels, _CONV_CHANNELS)](
        mixed,
        qkv,
        states,
        recurrence.conv,
        *layout,
        STRIDE=qkv.stride(0),
        STATE_VALUES=states.shape[1],
        NUM_CHANNELS=net.channels,
        WIDTH=net.conv_width,
        TAPS=next_power_of_2(net.conv_width),
        TOKENS=_CONV_TOKENS,
        CHANNELS=_CONV_CHANNELS,
        num_stages=1,
        launch_pdl=early_launch(),
    )
    result, rows = qkv.new_empty(tokens, net.num_value_heads * net.value_dim), next_power_of_2(net.key_dim)
    columns = min(_MEMORY_VALUES // rows, next_power_of_2(net.value_dim))
    _delta_kernel[chunks, net.num_value_heads, ceil_div(net.value_dim, columns)](
        result,
        mixed,
        beta,
        decay,
        states,
        recurrence.decay_rate,
        recurrence.decay_bias,
        *layout,
        STRIDE=beta.stride(0),
        STATE_VALUES=states.shape[1],
        HISTORY_VALUES=math.prod(net.state.history),
        KEY_HEADS=net.num_key_heads,
        VALUE_HEADS=net.num_value_heads,
        KEY_DIM=net.key_dim,
        VALUE_DIM=net.value_dim,
        QUERY_SCALE=net.key_dim**-0.5,
        ROWS=rows,
        COLUMNS=columns,
        num_stages=1,
        launch_pdl=early_launch(),
    )
    return result
