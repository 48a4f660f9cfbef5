"""The least that a model must read and compute, from which each speed's share of a limit follows."""

from dataclasses import dataclass

from benchmarks.gpu_check.timing import cublas_flops, memory_bytes_per_s
from slotwise_kernels.layers.spec import DecoderSpec, WeightFormat

_WEIGHT_BYTES = {"bf16": 2.0, "int8": 8.25 / 8, "fp8": 8.25 / 8, "int4": 4.5 / 8}


@dataclass(frozen=True, slots=True)
class Costs:
    """For a model with gated MLPs. Norms, activations and the embedding's rows are left out."""

    spec: DecoderSpec
    weights: WeightFormat = "bf16"
    small_cache: bool = False

    def decode_floor(self, streams: int, context_tokens: float) -> tuple[float, str]:
        """The seconds that a decoding step takes at least, and the limit that decides them."""
        spec = self.spec
        cache_values = streams * context_tokens * spec.num_layers * 2 * spec.num_kv_heads * spec.head_dim
        read_bytes = self._layer_weights(streams) * _WEIGHT_BYTES[self.weights]
        read_bytes += self._head_weights * max(_WEIGHT_BYTES[self.weights], _WEIGHT_BYTES["int8"])
        read_bytes += cache_values * (1 if self.small_cache else 2)
        flops = streams * self.flops(context_tokens - 1, context_tokens, outputs=1)
        return max((read_bytes / memory_bytes_per_s(), "memory"), (flops / cublas_flops(), "cuBLAS"))

    def flops(self, start: float, end: float, outputs: int) -> float:
        """For the tokens of one sequence from position `start` to `end`, of which `outputs` get logits."""
        spec, tokens = self.spec, end - start
        pairs = tokens * (start + end + 1) / 2  # of a query and a key that it sees
        attention = 4 * pairs * spec.num_layers * spec.num_heads * spec.head_dim
        return 2 * (tokens * self._layer_weights(1) + outputs * self._head_weights) + attention

    @property
    def _head_weights(self) -> int:
        return self.spec.vocab_size * self.spec.hidden_size

    def _layer_weights(self, tokens: int) -> float:
        """The weights that this many tokens use between them, if each picks its experts at random."""
        spec, experts = self.spec, self.spec.experts
        mlp_rows: float = 3 * spec.intermediate_size
        if experts:
            used = experts.total * (1 - (1 - experts.active / experts.total) ** tokens)
            mlp_rows = experts.total + used * 3 * experts.intermediate_size
        attention_rows = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
        return spec.num_layers * (attention_rows + mlp_rows) * spec.hidden_size
