"""Chooses a replica's window and step from its options and its model."""

import math

from model_runtime.context import MIN_WINDOW, reach
from model_runtime.engine.scheduler import StepLimits
from model_runtime.errors import StartError
from model_runtime.options import RuntimeOptions
from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.layers.spec import DecoderSpec, Experts

CPU_SLOTS, GPU_SLOTS = 16, 256
CPU_STEP_TOKENS, GPU_STEP_TOKENS = 256, 2048
SPARE_OUTPUTS = 64  # rows of logits for drafts and for scoring prompts


def choose_slots(options: RuntimeOptions, on_gpu: bool, picture_tokens: int = 0) -> tuple[int, StepLimits]:
    """`picture_tokens` must fit one step, beside a token of each slot."""
    slots = options.slots or (GPU_SLOTS if on_gpu else CPU_SLOTS)
    tokens = options.step_tokens or max(GPU_STEP_TOKENS if on_gpu else CPU_STEP_TOKENS, 2 * slots)
    if tokens < slots:
        raise StartError(f"--step-tokens {tokens} is too few to give each of {slots} slots a token")
    tokens = max(tokens, slots + picture_tokens)
    return slots, StepLimits(tokens=tokens, outputs=min(tokens, slots + SPARE_OUTPUTS))


def wanted_window(options: RuntimeOptions, trained_tokens: int) -> int:
    """The window that the options ask for. It needs no weights, so a wrong flag is refused before loading."""
    window = options.ctx_size or trained_tokens
    if window < MIN_WINDOW:
        raise StartError(f"--ctx-size must be at least {MIN_WINDOW}, not {window}")
    if window > (longest := reach(trained_tokens, options.grp_attn_n, options.grp_attn_w)):
        raise StartError(
            f"--ctx-size {window} is beyond the model's reach of {longest} tokens; "
            "lower it, or raise --grp-attn-n (Self-Extend)"
        )
    if options.kv_tokens is not None and options.kv_tokens < (needed := window + 2 * BLOCK_TOKENS):
        raise StartError(
            f"--kv-tokens {options.kv_tokens} is less than one window of {window} tokens and two blocks; "
            f"raise it to {needed}, or lower --ctx-size"
        )
    return window


def doubling_context(spec: DecoderSpec) -> float:
    """The context at which a token's attention takes as long as its products, which run twice as fast."""
    products = 0
    for layer in spec.layers:
        shapes = layer.shapes(spec.hidden_size)
        products += sum(math.prod(shapes[name]) for name in shapes if not name.startswith("experts."))
        if isinstance(experts := layer.feed_forward, Experts):
            products += experts.active * sum(map(math.prod, experts.expert.shapes(spec.hidden_size).values()))
    for_each_key = sum(
        mixer.num_heads * (cache.head_dim + cache.value_dim) for mixer, cache in spec.attention
    )
    return products / 2 / for_each_key
