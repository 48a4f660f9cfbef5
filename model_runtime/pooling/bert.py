"""Moves the layers of BERT and its kin from transformers to the CPU kernels.

The embeddings before the layers, and any pooler or classifier after them, stay transformers' own.
"""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from model_runtime.models.files import fingerprint, safetensors_paths
from slotwise_kernels.layers.spec import (
    Attention,
    AttentionKind,
    DecoderSpec,
    KeysValues,
    LayerSpec,
    Mlp,
    PictureSpec,
)

_MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
_MODULES = {
    "q": "attention.self.query",
    "k": "attention.self.key",
    "v": "attention.self.value",
    "o": "attention.output.dense",
    "attn_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def has_bert_layers(config: Any) -> bool:
    return (
        config.model_type in _MODEL_TYPES
        and config.hidden_act == "gelu"
        and not config.is_decoder
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
    )


class KernelLayers(torch.nn.Module):
    """Stands in for a model's `encoder`. In place of a mask it needs `lengths`, set before each call."""

    def __init__(self, model: Any, path: Path, threads: int) -> None:
        from slotwise_kernels.cpu.encoder import CpuEncoder  # imports Numba, which a GPU replica does without

        super().__init__()
        self.lengths: Sequence[int] = ()
        stamp = fingerprint([path / "config.json", *safetensors_paths(path)])
        self._encoder = CpuEncoder(_describe(model.config), _LayerWeights(model.encoder, stamp), threads)
        weakref.finalize(self, self._encoder.close)

    def forward(self, embeddings: Tensor, *_: object, **__: object) -> Any:
        sequences = [rows[:length] for rows, length in zip(embeddings.numpy(), self.lengths, strict=True)]
        for rows, states in zip(sequences, self._encoder.encode(sequences), strict=True):
            rows[:] = states
        result: Any = BaseModelOutputWithPastAndCrossAttentions
        return result(last_hidden_state=embeddings)


def _describe(config: Any) -> DecoderSpec:
    heads, head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    layer = LayerSpec(
        Attention(heads, head_dim**-0.5), KeysValues(heads, head_dim), Mlp(config.intermediate_size, False)
    )
    return DecoderSpec(
        vocab_size=1,
        hidden_size=config.hidden_size,
        layers=(layer,) * config.num_hidden_layers,
        kinds=(AttentionKind((0.0,)),),
        trained_tokens=config.max_position_embeddings,
        norm="layer",
        norm_eps=config.layer_norm_eps,
        activation="gelu",
        pictures=PictureSpec(both_ways="all"),
        role="encoder",
    )


class _LayerWeights:
    """Implements `spec.Weights`."""

    def __init__(self, encoder: Any, stamp: str) -> None:
        self.fingerprint, self._tensors = stamp, dict[str, Tensor]()
        for number, layer in enumerate(encoder.layer):
            for name, place in _MODULES.items():
                module = layer.get_submodule(place)
                self._tensors[f"layers.{number}.{name}"] = module.weight.detach()
                self._tensors[f"layers.{number}.{name}.bias"] = module.bias.detach()
        self.stored_bytes = sum(tensor.nbytes for tensor in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    stored = __getitem__
