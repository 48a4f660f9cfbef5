"""Which models the CPU backend can run, decided before any weight is read."""

from slotwise_kernels.backend import BackendError
from slotwise_kernels.layers.spec import Attention, DecoderSpec, Experts, KeysValues, LayerSpec, Mlp

_NORMS = {"attn_norm", "mlp_norm", "q_norm", "k_norm", "post_attn_norm", "post_mlp_norm"}


def check_supported(spec: DecoderSpec) -> None:
    grows = any(kind.query_growth for kind in spec.kinds)
    if spec.logit_softcap or grows or not all(_is_plain(spec, layer) for layer in spec.layers):
        raise BackendError(f"the cpu kernels cannot run a {spec.family} model; use --kernels reference")


def _is_plain(spec: DecoderSpec, layer: LayerSpec) -> bool:
    mixer, part = layer.mixer, layer.feed_forward
    if not isinstance(mixer, Attention) or not {"attn_norm"} <= set(layer.norms) <= _NORMS:
        return False
    return layer == LayerSpec(
        Attention(spec.num_heads, spec.attention_scale, mixer.kind),
        KeysValues(spec.num_kv_heads, spec.head_dim),
        Mlp(spec.intermediate_size, part.gated)
        if isinstance(part, Mlp)
        else Experts(part.total, part.active, part.intermediate_size, part.renormalize),
        layer.norms,
        layer.parallel_residual,
    )
