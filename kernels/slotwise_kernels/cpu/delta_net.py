"""Gated DeltaNet: `forward.Recur`. A task is one key head of one chunk, with the value heads that share it.

Prompts and single tokens take the same path, token by token, so a result does not depend on its chunk.

A key head's *channels* are its query, its key and then each of its values, all padded to whole vectors.
Its part of a state is the convolution's history [conv_width - 1][channels], and then the memory in
*strips* [key dimension][16 values]. Strips are independent, so one stays in the processor's nearest cache
for a whole chunk.
"""

import math
from typing import Any

from slotwise_kernels.batch import NO_STATE
from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.formats import round_up
from slotwise_kernels.cpu.jit import helper, inline
from slotwise_kernels.cpu.nonlinear import times_sigmoid
from slotwise_kernels.cpu.rows import row_address
from slotwise_kernels.cpu.simd import LANES
from slotwise_kernels.layers.spec import DeltaNet

# `conv` is [key head][conv_width][channels]. `offset` is the layer's, within a state.
ARGUMENT = r.record(
    """
    state qkv beta decay target conv decay_rate decay_bias offset
    num_key_heads sharing key_dim value_dim conv_width
    padded_key_dim padded_value_dim channel_bytes head_bytes
    """
)
_argument_at = r.reader(ARGUMENT)


def sizes(net: DeltaNet) -> dict[str, int]:
    """The fields of ARGUMENT that follow from the layer's shape."""
    sharing = net.num_value_heads // net.num_key_heads
    keys, values = round_up(net.key_dim, LANES), round_up(net.value_dim, LANES)
    channel_bytes = 4 * (2 * keys + sharing * values)
    return {
        "num_key_heads": net.num_key_heads,
        "sharing": sharing,
        "key_dim": net.key_dim,
        "value_dim": net.value_dim,
        "conv_width": net.conv_width,
        "padded_key_dim": keys,
        "padded_value_dim": values,
        "channel_bytes": channel_bytes,
        "head_bytes": (net.conv_width - 1) * channel_bytes + 4 * sharing * keys * values,
    }


def state_bytes(net: DeltaNet) -> int:
    return net.num_key_heads * sizes(net)["head_bytes"]


def scratch_bytes(net: DeltaNet, max_tokens: int) -> int:
    """One strip, then a row for each input: its channels, and a vector for two gates."""
    size = sizes(net)
    return 64 * size["padded_key_dim"] + (max_tokens + net.conv_width) * (size["channel_bytes"] + 64)


@inline
def _copy(source: int, target: int, size_bytes: int) -> None:
    for offset in range(0, size_bytes, 64):
        simd.store(target + offset, simd.load(source + offset))


@inline
def _clear(target: int, size_bytes: int) -> None:
    for offset in range(0, size_bytes, 64):
        simd.store(target + offset, simd.splat(0.0))


@inline
def _state_of(net: Any, entry: int, head: int) -> int:
    state = r.state_at(net.state)
    return int(state.states + entry * state.state_bytes + net.offset + head * net.head_bytes)


@inline
def _scale_to_length(vector: int, size: int, length: float) -> None:
    squares = simd.splat(0.0)
    for at in range(vector, vector + 4 * size, 64):
        squares = simd.fma(simd.load(at), simd.load(at), squares)
    scale = simd.splat(length / math.sqrt(simd.lane_sum(squares) + 1e-6))
    for at in range(vector, vector + 4 * size, 64):
        simd.store(at, simd.load(at) * scale)


@helper
def _convolve(net: Any, chunk: Any, head: int, rows: int) -> None:
    """Leave each token's query, key and values in its one of `rows`, and store the history where asked.

    The history and the inputs are laid out in `rows` first, and each result replaces its oldest input.
    """
    size, stride, history = net.channel_bytes, net.channel_bytes + 64, net.conv_width - 1
    key_bytes, all_keys = 4 * net.padded_key_dim, 4 * net.num_key_heads * net.key_dim
    for index in range(history):
        if chunk.owner == NO_STATE:
            _clear(rows + index * stride, size)
        else:
            _copy(_state_of(net, chunk.owner, head) + index * size, rows + index * stride, size)
    weights, slots = net.conv + head * net.conv_width * size, simd.int64_at(r.state_at(net.state).state_slots)
    for token in range(chunk.first_row, chunk.first_row + chunk.num_rows):
        source, newest = row_address(r.rows_at(net.qkv), token), rows + history * stride
        for part in range(2):
            _copy(source + part * all_keys + 4 * head * net.key_dim, newest + part * key_bytes, key_bytes)
        for part in range(net.sharing):
            values = source + 2 * all_keys + 4 * (head * net.sharing + part) * net.value_dim
            _copy(values, newest + 2 * key_bytes + 4 * part * net.padded_value_dim, 4 * net.padded_value_dim)
        if slots[token] != NO_STATE:
            for index in range(history):
                _copy(rows + (index + 1) * stride, _state_of(net, slots[token], head) + index * size, size)
        for offset in range(0, size, 64):
            total = simd.splat(0.0)
            for index in range(net.conv_width):  # the padding's weights are zero
                weight = simd.load(weights + index * size + offset)
                total = simd.fma(simd.load(rows + index * stride + offset), weight, total)
            simd.store(rows + offset, times_sigmoid(total, total))
        _scale_to_length(rows, net.padded_key_dim, 1 / math.sqrt(net.key_dim))
        _scale_to_length(rows + key_bytes, net.padded_key_dim, 1.0)
        rows += stride


@helper
def _compute_gates(net: Any, chunk: Any, value_head: int, rows: int) -> None:
    """After each row's channels, put what the memory keeps of itself, and how strongly the token writes."""
    rate, bias = simd.float32_at(net.decay_rate)[value_head], simd.float32_at(net.decay_bias)[value_head]
    for index in range(chunk.num_rows):
        token, gates = chunk.first_row + index, rows + index * (net.channel_bytes + 64) + net.channel_bytes
        decay = simd.float32_at(row_address(r.rows_at(net.decay), token))[value_head] + bias
        beta = simd.float32_at(row_address(r.rows_at(net.beta), token))[value_head]
        softplus = decay if decay > 20 else math.log1p(math.exp(decay))
        simd.float32_at(gates)[0] = math.exp(-rate * softplus)
        simd.float32_at(gates)[1] = 1 / (1 + math.exp(-beta))


@inline
def _rewrite(old: int, new: int, index: int, fade: Any, key: Any, change: Any) -> Any:
    value = simd.fma(simd.splat(key[index]), change, simd.load(old + 64 * index) * fade)
    simd.store(new + 64 * index, value)
    return value


@inline
def _advance(net: Any, row: int, values: int, old: int, new: int) -> Any:
    """One token's step of the strip at `old`, which is stored at `new`. Returns what its query recalls."""
    query, key = simd.float32_at(row), simd.float32_at(row + 4 * net.padded_key_dim)
    gates = simd.float32_at(row + net.channel_bytes)
    fade, zero = simd.splat(gates[0]), simd.splat(0.0)
    a, b, c, d = zero, zero, zero, zero  # four sums hide the latency of a multiply-add
    for index in range(0, net.padded_key_dim, 4):
        at = old + 64 * index
        a = simd.fma(simd.splat(key[index]), simd.load(at), a)
        b = simd.fma(simd.splat(key[index + 1]), simd.load(at + 64), b)
        c = simd.fma(simd.splat(key[index + 2]), simd.load(at + 128), c)
        d = simd.fma(simd.splat(key[index + 3]), simd.load(at + 192), d)
    change = (simd.load(values) - ((a + b) + (c + d)) * fade) * simd.splat(gates[1])
    a, b, c, d = zero, zero, zero, zero
    for index in range(0, net.padded_key_dim, 4):
        a = simd.fma(simd.splat(query[index]), _rewrite(old, new, index, fade, key, change), a)
        b = simd.fma(simd.splat(query[index + 1]), _rewrite(old, new, index + 1, fade, key, change), b)
        c = simd.fma(simd.splat(query[index + 2]), _rewrite(old, new, index + 2, fade, key, change), c)
        d = simd.fma(simd.splat(query[index + 3]), _rewrite(old, new, index + 3, fade, key, change), d)
    return (a + b) + (c + d)


@helper
def _run_strip(net: Any, chunk: Any, head: int, part: int, lane: int, rows: int, spare: int) -> None:
    """Take one strip through the chunk. After each token it lies in the entry named, or in `spare`."""
    strip_bytes, first_value = 64 * net.padded_key_dim, part * net.padded_value_dim + lane
    offset = (net.conv_width - 1) * net.channel_bytes + first_value // LANES * strip_bytes
    values = 4 * (2 * net.padded_key_dim + first_value)
    column, count = (head * net.sharing + part) * net.value_dim + lane, min(LANES, net.value_dim - lane)
    slots, old = simd.int64_at(r.state_at(net.state).state_slots), spare
    if chunk.owner == NO_STATE:
        _clear(spare, strip_bytes)
    else:
        old = _state_of(net, chunk.owner, head) + offset
    for token in range(chunk.first_row, chunk.first_row + chunk.num_rows):
        new = spare if slots[token] == NO_STATE else _state_of(net, slots[token], head) + offset
        recalled = _advance(net, rows, rows + values, old, new)
        out = row_address(r.rows_at(net.target), token) + 4 * column
        if count == LANES:
            simd.store(out, recalled)
        else:  # the columns after these are another task's
            simd.store(rows + values, recalled)
            for index in range(count):
                simd.float32_at(out)[index] = simd.float32_at(rows + values)[index]
        old, rows = new, rows + net.channel_bytes + 64


def recur(argument: int, task: int, thread: int) -> None:
    net = _argument_at(argument)
    state = r.state_at(net.state)
    chunk, head = r.run_at(state.chunks + task // net.num_key_heads * r.RUN_BYTES), task % net.num_key_heads
    spare = state.scratch + thread * state.scratch_bytes
    rows = spare + 64 * net.padded_key_dim
    _convolve(net, chunk, head, rows)
    for part in range(net.sharing):
        _compute_gates(net, chunk, head * net.sharing + part, rows)
        for lane in range(0, net.value_dim, LANES):
            _run_strip(net, chunk, head, part, lane, rows, spare)
