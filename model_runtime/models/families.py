"""The architectures that we serve, each as its differences from Llama. Keyed by config.json's model_type."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from model_runtime.errors import StartError
from slotwise_kernels.layers.spec import Experts

_OUTER = {"embed": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
_ATTENTION = {"attn_norm": "input_layernorm"} | {name: f"self_attn.{name}_proj" for name in "qkvo"}
_MLP = {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_LAYER = _ATTENTION | {"mlp_norm": "post_attention_layernorm"} | _MLP
_QK_NORM = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """How to read one architecture's config, and where its tensors are.

    The tables map our tensor names (`DecoderSpec.shapes`) to the checkpoint's modules. Names that share a
    module are its rows, in the table's order. A layer has the norms and the gate that `layer` lists.
    The functions are given transformers' config object.
    """

    outer: Mapping[str, str] = field(default_factory=lambda: _OUTER)
    layers: str = "model.layers"
    layer: Mapping[str, str] = field(default_factory=lambda: _LAYER)
    expert: Mapping[str, str] = field(default_factory=dict)  # {} stands for the expert's number
    fused_by_head: bool = False  # a shared module's rows run q, k, v for one head, then for the next
    norm_offset: float = 0.0  # added to each norm's weight
    layer_norm: bool = False  # LayerNorm in place of RMSNorm
    parallel_residual: Callable[[Any], bool] = lambda config: False
    experts: Callable[[Any], Experts | None] = lambda config: None
    attention_scale: Callable[[Any], float | None] = lambda config: None  # None is 1 / sqrt(head_dim)
    embedding_scale: Callable[[Any], float] = lambda config: 1.0
    absent: Callable[[Any], Collection[str]] = lambda config: ()  # names of `layer` that the config turns off
    partial_rotary: bool = False  # whether the config's partial_rotary_factor applies
    sliding: bool = False  # whether the config's sliding_window and layer_types apply
    refused: tuple[str, ...] = ()  # options of the config that we do not implement
    unused: tuple[str, ...] = ()  # prefixes of tensor names that are not part of the decoder


def _mixture(config: Any, intermediate_size: int, renormalize: bool) -> Experts:
    return Experts(config.num_experts, config.num_experts_per_tok, intermediate_size, renormalize)


_GEMMA3 = Family(
    layer=_LAYER
    | _QK_NORM
    | {
        "post_attn_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "post_mlp_norm": "post_feedforward_layernorm",
    },
    norm_offset=1.0,
    attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    embedding_scale=lambda config: config.hidden_size**0.5,
    sliding=True,
    refused=("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
)

FAMILIES: Mapping[str, Family] = {
    "llama": Family(),
    "mistral": Family(sliding=True),
    "qwen2": Family(sliding=True),
    "qwen3": Family(layer=_LAYER | _QK_NORM, sliding=True),
    "gpt_neox": Family(
        outer={"embed": "gpt_neox.embed_in", "final_norm": "gpt_neox.final_layer_norm", "head": "embed_out"},
        layers="gpt_neox.layers",
        layer=dict.fromkeys("qkv", "attention.query_key_value")
        | {"attn_norm": "input_layernorm", "o": "attention.dense", "mlp_norm": "post_attention_layernorm"}
        | {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"},
        fused_by_head=True,
        partial_rotary=True,
        layer_norm=True,
        parallel_residual=lambda config: config.use_parallel_residual,
    ),
    "phi": Family(
        outer=_OUTER | {"final_norm": "model.final_layernorm"},
        layer=_ATTENTION
        | {"o": "self_attn.dense", "up": "mlp.fc1", "down": "mlp.fc2"}
        | {"q_norm": "self_attn.q_layernorm", "k_norm": "self_attn.k_layernorm"},
        layer_norm=True,
        parallel_residual=lambda config: True,
        absent=lambda config: () if config.qk_layernorm else _QK_NORM,
        partial_rotary=True,
    ),
    "stablelm": Family(
        layer_norm=True,
        parallel_residual=lambda config: config.use_parallel_residual,
        absent=lambda config: ("mlp_norm",) if config.use_parallel_residual else (),
        partial_rotary=True,
        refused=("qk_layernorm",),  # it has another weight for each head
    ),
    "phi3": Family(
        layer=_LAYER
        | dict.fromkeys("qkv", "self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
        partial_rotary=True,
        sliding=True,
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(
        _GEMMA3,
        outer={name: f"language_model.{module}" for name, module in _OUTER.items()},
        layers="language_model.model.layers",
        unused=("vision_tower.", "multi_modal_projector."),
    ),
    "mixtral": Family(
        layer=_LAYER | {"router": "block_sparse_moe.gate"},
        expert={
            name: "block_sparse_moe.experts.{}." + module
            for name, module in {"gate": "w1", "up": "w3", "down": "w2"}.items()
        },
        experts=lambda config: _mixture(config, config.intermediate_size, renormalize=True),
        sliding=True,
    ),
    "qwen3_moe": Family(
        layer=_LAYER | _QK_NORM | {"router": "mlp.gate"},
        expert={name: f"mlp.experts.{{}}.{name}_proj" for name in _MLP},
        experts=lambda config: _mixture(config, config.moe_intermediate_size, config.norm_topk_prob),
        sliding=True,
    ),
}


def family_of(settings: Mapping[str, Any]) -> Family:
    """The family of a config.json. It needs no weights, so a model is refused before they are downloaded."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartError(
            f"the architecture {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    if settings.get("quantization_config"):
        raise StartError(
            "quantization_config is not supported: use the plain checkpoint with --weights, or a GGUF file"
        )
    return FAMILIES[model_type]
