"""The memory that a model needs, from its description alone."""

import math
from dataclasses import dataclass

from slotwise_kernels.layers.spec import Attention, DecoderSpec, KeysValues, Latent, RecurrentState


@dataclass(frozen=True, slots=True)
class CacheBytes:
    """With 16-bit keys and values."""

    per_token: int
    per_sliding_token: int  # more, for each token within the sliding window
    per_request: int  # its recurrent state


def count_weights(spec: DecoderSpec) -> int:
    return sum(map(math.prod, spec.shapes().values()))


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
