"""Where a GGUF file keeps each of our tensors. The names are much the same in all architectures."""

from dataclasses import replace

from model_runtime.models.families.family import ByHead, Family, Modules, Parameter
from model_runtime.models.gguf.architectures import architecture_of
from model_runtime.models.gguf.file import GgufFile
from model_runtime.models.gguf.keys import Keys
from slotwise_kernels.layers.spec import DecoderSpec, DeltaNet, Experts, LayerSpec

_OUTER = {
    "embed": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "input_embed": "per_layer_token_embd",
    "input_projection": "per_layer_model_proj",
    "input_norm": "per_layer_proj_norm",
}
_MLP = {name: f"ffn_{name}" for name in ("gate", "up", "down")}
_LAYER = {
    **{name: f"attn_{name}" for name in ("q", "k", "v", "q_norm", "k_norm")},
    **_MLP,
    "attn_norm": "attn_norm",
    "o": "attn_output",
    "sinks": "attn_sinks",
    "post_attn_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "post_mlp_norm": "post_ffw_norm",
    # Latent attention
    "q_down": "attn_q_a",
    "q_down_norm": "attn_q_a_norm",
    "latent": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    **dict.fromkeys(("key_up", "value_up"), ByHead("attn_kv_b")),
    # Mixtures
    "router": "ffn_gate_inp",
    "choice_bias": Parameter("exp_probs_b.bias"),
    "shared_gate": "ffn_gate_inp_shexp",
    # Gemma 4
    "router_norm": Parameter("ffn_gate_inp.scale"),
    "expert_scales": Parameter("ffn_down_exps.scale"),
    "experts_norm": "pre_ffw_norm_2",
    "post_shared_norm": "post_ffw_norm_1",
    "post_experts_norm": "post_ffw_norm_2",
    "input_gate": "inp_gate",
    "input_up": "proj",
    "post_input_norm": "post_norm",
    "scale": "layer_output_scale",
}
_DELTA_NET = {
    **dict.fromkeys("qkv", "attn_qkv"),
    "recall_gate": "attn_gate",
    "beta": "ssm_beta",
    "decay": "ssm_alpha",
    "conv": "ssm_conv1d",
    "decay_rate": Parameter("ssm_a"),
    "decay_bias": Parameter("ssm_dt.bias"),
    "recall_norm": "ssm_norm",
    "o": "ssm_out",
}
# Other modules in which a file may have a recurrent layer's projections.
_FUSED_PROJECTIONS = {
    **dict.fromkeys(("attn_qkv_gate", ByHead("ssm_in")), (*"qkv", "recall_gate")),
    **dict.fromkeys(("ssm_beta_alpha", ByHead("ssm_ba")), ("beta", "decay")),
}


def gguf_family(file: GgufFile, family: Family, spec: DecoderSpec) -> Family:
    """`family` under GGUF's names."""
    keys, modules = Keys(file), _LAYER | dict(architecture_of(file).modules)
    if "attn_gate" in family.layer:
        modules |= dict.fromkeys(("q", "attn_gate"), ByHead("attn_q"))
    elif keys.has_tensor("attn_qkv.weight"):
        modules |= dict.fromkeys("qkv", "attn_qkv")
    if "latent" in family.layer:
        reduced = any(mixer.latent and mixer.latent.query_rank for mixer, _ in spec.attention)
        modules |= {"k": modules["latent"], "q": "attn_q_b" if reduced else "attn_q"}
    if family.layer.get("gate") == family.layer["up"]:
        modules["gate"] = modules["up"]
    recurrent = dict(_DELTA_NET)
    for module, names in _FUSED_PROJECTIONS.items():
        if keys.has_tensor(f"{module}.weight"):
            recurrent |= dict.fromkeys(names, module)
    shared = {
        name: f"{module}_shexp" for name, module in _MLP.items() if keys.has_tensor(f"{module}_shexp.weight")
    }

    def renamed(layer: LayerSpec) -> Modules:
        mixer = recurrent if isinstance(layer.mixer, DeltaNet) else {}
        return mixer | (shared if isinstance(layer.feed_forward, Experts) else {})

    return replace(
        family,
        outer=_OUTER,
        layers="blk",
        layer={name: modules[name] for name in family.layer},
        renamed=renamed,
        expert={name: _MLP[name] + ".{}" for name in family.expert},
        norm_offset=0.0,
        log_decay=False,
    )


def unused_tensors(file: GgufFile) -> tuple[str, ...]:
    """Rotary tables, layers that draft further tokens, and the keys of layers that share another's."""
    keys = Keys(file)
    layers = keys.num_layers
    sharing = range(layers - keys.get("attention.shared_kv_layers", 0), layers)
    return (
        "rope_freqs.",
        "rope_factors_",
        *(f"blk.{number}." for number in range(layers, keys["block_count"])),
        *(f"blk.{number}.attn_{of}" for number in sharing for of in "kv"),
    )
