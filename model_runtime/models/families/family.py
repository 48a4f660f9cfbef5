"""How an architecture is declared: by its differences from Llama."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slotwise_kernels.layers.spec import AttentionKind, Experts, Folded, LayerSpec

Config = Any  # transformers' config of a decoder
Modules = Mapping[str, str]  # from our tensor names (`DecoderSpec.shapes`) to a checkpoint's modules


class Parameter(str):
    """In a table of modules: a tensor under exactly this name, without `.weight`."""


class ByHead(str):
    """In a table of modules: a shared module that has all its matrices' rows for one head, then the next."""


class StackedExperts(NamedTuple):
    """A layer's tensors where a checkpoint stores all experts in two, with a first axis over the experts."""

    gate_up: str
    down: str
    transposed: bool | None = False  # each matrix is [inputs, outputs]; None if checkpoints differ in that
    alternating: bool = False  # the outputs of gate and up alternate, where otherwise all of gate's lead


OUTER = {"embed": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
ATTENTION = {"attn_norm": "input_layernorm"} | {name: f"self_attn.{name}_proj" for name in "qkvo"}
QK_NORM = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
QKV_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def mlp_at(module: str) -> dict[str, str]:
    return {name: f"{module}.{name}_proj" for name in ("gate", "up", "down")}


LAYER = ATTENTION | {"mlp_norm": "post_attention_layernorm"} | mlp_at("mlp")
FUSED_MLP = dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
EXPERT = mlp_at("mlp.experts.{}")
STACKED = StackedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


def flagged_biases(config: Config) -> list[str]:
    """By Llama's two flags. transformers reads a flag only if the config's class declares it."""
    flags = {
        "attention_bias": (*QKV_PROJECTIONS, "o_proj"),
        "mlp_bias": ("gate_proj", "up_proj", "down_proj"),
    }
    on = (flag for flag in flags if hasattr(type(config), flag) and getattr(config, flag))
    return [module for flag in on for module in flags[flag]]


class DraftModules(NamedTuple):
    """Where a checkpoint keeps its multi-token head. {} stands for the number of the model's own layers."""

    layer: str
    embed_norm: str
    state_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """How to read one architecture's config, and where its tensors are."""

    features: str = ""  # what it has beyond Llama's layers, for the docs

    # The tensors. Names that share a module are its rows, in the table's order.
    outer: Modules = field(default_factory=lambda: OUTER)
    layers: str = "model.layers"
    layer: Modules = field(default_factory=lambda: LAYER)  # a layer has the norms and the gate listed here
    absent: Callable[[Config], Collection[str]] = lambda config: ()  # those that the config turns off
    renamed: Callable[[LayerSpec], Modules] = lambda layer: {}  # where some layers differ from `layer`
    expert: Modules = field(default_factory=dict)  # {} stands for the expert's number
    stacked: StackedExperts | None = None  # another layout of the experts, which a checkpoint may have
    # The modules with a bias, by the last part of their names. A LayerNorm always has one.
    biases: Callable[[Config], Collection[str]] = flagged_biases
    unused: Callable[[Config], tuple[str, ...]] = (
        lambda config: ()
    )  # prefixes of tensors that are not its own
    draft_head: DraftModules | None = None
    norm_offset: float = 0.0  # added to each norm's weight
    log_decay: bool = True  # a recurrent layer's `decay_rate` is stored as its logarithm

    # The arithmetic. Functions with an int are asked for each layer, and are given its number.
    layer_norm: bool = False  # LayerNorm in place of RMSNorm
    parallel_residual: Callable[[Config], bool] = lambda config: False
    experts: Callable[[Config, int], Experts | None] = lambda config, number: None
    attention_scale: Callable[[Config], float | None] = lambda config: None  # None is 1 / sqrt(head_dim)
    embedding_scale: Callable[[Config], float] = lambda config: 1.0
    branch_scale: Callable[[Config], float] = lambda config: 1.0  # of all that a layer adds to the residual
    logit_softcap: Callable[[Config], float | None] = lambda config: None
    folded: Callable[[Config], Folded] = lambda config: Folded()
    # These two turn what the fields above describe into what the layer really has.
    adjust_layer: Callable[[Config, int, LayerSpec], LayerSpec] = lambda config, number, layer: layer
    adjust_kind: Callable[[Config, int, AttentionKind], AttentionKind] = lambda config, number, kind: kind

    # The options of its config.
    partial_rotary: bool = False  # whether partial_rotary_factor applies
    sliding: bool = False  # whether sliding_window and layer_types apply
    recurrent: bool = False  # whether layer_types may have linear_attention
    accepted: tuple[str, ...] = ()  # options, rotary ones too, that are refused in other families
    refused: tuple[str, ...] = ()  # options that we do not implement
    only: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # options, with the values we take

    def modules(self, layer: LayerSpec) -> Modules:
        renamed = self.renamed(layer)
        return {name: module for name, module in self.layer.items() if name not in renamed} | dict(renamed)
