"""Divides a replica's free memory among KV blocks, the sliding layers' blocks and recurrent states."""

import logging
from typing import NamedTuple

from model_runtime.engine.kv.block_pool import blocks_for
from model_runtime.engine.kv.block_table import window_blocks
from model_runtime.engine.kv.sliding import prompt_headroom, span_blocks
from model_runtime.errors import StartError
from model_runtime.options import RuntimeOptions
from slotwise_kernels.batch import BLOCK_TOKENS

logger = logging.getLogger(__name__)

# The pools' share of the free memory. On a CPU the rest is for other processes and the mapped weights.
CPU_POOL_SHARE, GPU_POOL_SHARE = 0.5, 0.95
FEWEST_WINDOWS = 4  # so that a server with one slot still has a cache
SMALLEST_LOWERED_WINDOW = 256
# A slot's own state, and saved copies for the end of a prompt and of an answer. The rest are for drafts.
STATES_PER_SLOT, SPARE_STATES = 3, 16
STATES_SHARE = 0.5  # at most, of the pools' memory
# Where memory is short, the sliding layers' pool still holds this share of the tokens that the other does,
# because a short sequence needs as many blocks in both.
LEAST_SLIDING_RATIO = 1 / 3


class CacheShape(NamedTuple):
    """What a model keeps. The sizes are those of `Decoder`."""

    block_bytes: int
    sliding_block_bytes: int = 0
    sliding_window: int = 0  # the widest of any layer
    state_bytes: int = 0


class Pools(NamedTuple):
    window: int
    slots: int
    blocks: int
    sliding_blocks: int = 0  # with 0, sliding layers share `blocks`, which is no larger
    states: int = 0

    def size_bytes(self, shape: CacheShape) -> int:
        unused = self.blocks - self.sliding_blocks if self.sliding_blocks else 0
        blocks = self.blocks * shape.block_bytes - unused * shape.sliding_block_bytes
        return blocks + self.states * shape.state_bytes

    def describe(self, shape: CacheShape) -> str:
        sliding = f", {self.sliding_blocks * BLOCK_TOKENS:,} in sliding layers" if self.sliding_blocks else ""
        states = f" and {self.states} recurrent states" if self.states else ""
        megabytes = self.size_bytes(shape) / 2**20
        return f"a KV pool of {self.blocks * BLOCK_TOKENS:,} tokens{sliding}{states} ({megabytes:,.0f} MB)"


def choose_pools(
    options: RuntimeOptions,
    shape: CacheShape,
    window: int,
    slots: int,
    step_tokens: int,
    free_bytes: int,
    on_gpu: bool,
) -> Pools:
    """Without --ctx-size the window is lowered to fit the memory, and without --slots the slots are."""
    budget = int(free_bytes * (GPU_POOL_SHARE if on_gpu else CPU_POOL_SHARE))
    slots, states = _choose_states(options, slots, shape.state_bytes, budget)
    budget -= states * shape.state_bytes

    def blocks_within(budget: int, block_bytes: int) -> int:
        if options.kv_tokens is not None:
            return blocks_for(options.kv_tokens)
        needed = max(slots, FEWEST_WINDOWS) * window_blocks(window)
        if not block_bytes:  # every layer slides
            return needed
        # Main memory is shared with other processes, so take no more than the slots need.
        return budget // block_bytes if on_gpu else min(budget // block_bytes, needed)

    sliding = _choose_sliding_blocks(options, shape, window, slots, step_tokens, budget)
    full_bytes = shape.block_bytes - shape.sliding_block_bytes
    blocks = blocks_within(budget - sliding * shape.sliding_block_bytes, full_bytes)
    if not 0 < sliding < blocks:
        sliding, blocks = 0, blocks_within(budget, shape.block_bytes)
    if options.kv_tokens is None:
        if not options.ctx_size and window_blocks(window) > blocks:
            window = min(window, max((blocks - 2) * BLOCK_TOKENS, SMALLEST_LOWERED_WINDOW))
            logger.warning("The window is lowered to %d tokens, to fit the free memory", window)
        blocks = max(blocks, window_blocks(window))

    pools = Pools(window, slots, blocks, sliding, states)
    if pools.size_bytes(shape) > free_bytes:
        flag = "--ctx-size" if options.kv_tokens is None else "--kv-tokens"
        raise StartError(
            f"Too little memory: {free_bytes / 2**20:,.0f} MB are free for {pools.describe(shape)}; "
            f"lower {flag}{' or --slots' if states else ''}"
        )
    return pools


def _choose_states(options: RuntimeOptions, slots: int, state_bytes: int, budget: int) -> tuple[int, int]:
    """The slots and the recurrent states. There are at least three states for two slots, and one more."""
    if not state_bytes:
        return slots, 0
    fitting = int(budget * STATES_SHARE) // state_bytes
    if not options.slots and slots > (most := max((fitting - 1) * 2 // 3, 1)):
        slots = most
        logger.warning(
            "The slots are lowered to %d, so that their recurrent states fit the free memory", slots
        )
    return slots, max(min(fitting, STATES_PER_SLOT * slots + SPARE_STATES), slots + (slots + 1) // 2 + 1)


def _choose_sliding_blocks(
    options: RuntimeOptions, shape: CacheShape, window: int, slots: int, step_tokens: int, budget: int
) -> int:
    """0 if the model has no layer that slides within this window."""
    span, whole = span_blocks(shape.sliding_window), window_blocks(window)
    sliding_bytes, full_bytes = shape.sliding_block_bytes, shape.block_bytes - shape.sliding_block_bytes
    if not sliding_bytes or span >= whole:
        return 0
    blocks = (slots + max(slots // 2, FEWEST_WINDOWS)) * span  # those beyond the slots are for the cache
    if options.kv_tokens is None:
        ratio = max(span / whole, LEAST_SLIDING_RATIO)
        in_proportion = int(budget * ratio / (full_bytes + ratio * sliding_bytes))
        beside_one_window = (budget - whole * full_bytes) // sliding_bytes
        blocks = min(blocks, min(in_proportion, beside_one_window) - prompt_headroom(step_tokens))
    # Any one sequence must fit: its window, and as much again of its kept prefix.
    return max(blocks, min(2 * span, whole)) + prompt_headroom(step_tokens)
