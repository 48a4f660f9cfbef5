"""gpt-oss, with float weights."""

from model_runtime.models.families.family import (
    EXPERT,
    LAYER,
    STACKED,
    Config,
    Family,
    Parameter,
    flagged_biases,
)
from slotwise_kernels.layers.spec import ClampedSwiglu, Experts


def _experts(config: Config, number: int) -> Experts:
    # Older releases of transformers declare neither option, and compute with these values.
    swiglu = ClampedSwiglu(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    total, active = config.num_local_experts, config.num_experts_per_tok
    return Experts(total, active, config.intermediate_size, renormalize=True, swiglu=swiglu)


FAMILIES = {
    "gpt_oss": Family(
        features="sliding window, attention sinks, biased and clamped experts",
        layer=LAYER | {"router": "mlp.router", "sinks": Parameter("self_attn.sinks")},
        expert=EXPERT,
        stacked=STACKED._replace(transposed=True, alternating=True),
        biases=lambda config: (*flagged_biases(config), "router", "gate_proj", "up_proj", "down_proj"),
        experts=_experts,
        adjust_layer=lambda config, number, layer: layer.with_attention(sinks=True),
        sliding=True,
    )
}
