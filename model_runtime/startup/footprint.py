"""The memory that a model needs, from its description alone."""

import math
from dataclasses import dataclass

from slotwise_kernels.layers.spec import (
    Attention,
    DecoderSpec,
    KeysValues,
    Latent,
    RecurrentState,
    WeightFormat,
)

_MATRIX_BITS: dict[WeightFormat, float] = {"int4": 4.5, "int8": 8.25, "bf16": 16, "fp32": 32}
_TABLES = ("embed", "input_embed")  # looked up and never multiplied, so they are not quantized


@dataclass(frozen=True, slots=True)
class CacheBytes:
    """With 16-bit keys and values."""

    per_token: int
    per_sliding_token: int  # more, for each token within the sliding window
    per_request: int  # its recurrent state


def count_weights(spec: DecoderSpec) -> int:
    return sum(map(math.prod, spec.shapes().values()))


def weight_bytes(spec: DecoderSpec, weights: WeightFormat) -> int:
    """As the CPU backend packs them, less padding. A tied head is packed beside the table."""
    shapes = spec.shapes() | {"head": (spec.vocab_size, spec.hidden_size)}
    bits = _MATRIX_BITS[weights]

    def bits_of(name: str) -> float:
        if len(shapes[name]) == 1 or name.endswith(".router"):
            return 32
        return max(bits, 16 if name in _TABLES else _MATRIX_BITS["int8"] if name == "head" else 0)

    return round(sum(math.prod(shape) * bits_of(name) for name, shape in shapes.items()) / 8)


def cache_bytes(spec: DecoderSpec) -> CacheBytes:
    full = sliding = state = 0
    for layer in spec.layers:
        cache = layer.cache
        if isinstance(cache, RecurrentState):
            state += 4 * cache.num_values
        elif isinstance(cache, KeysValues | Latent) and isinstance(layer.mixer, Attention):
            size = 2 * cache.num_kv_heads * cache.head_dim * (2 if isinstance(cache, KeysValues) else 1)
            if spec.kinds[layer.mixer.kind].window:
                sliding += size
            else:
                full += size
    return CacheBytes(full, sliding, state)
