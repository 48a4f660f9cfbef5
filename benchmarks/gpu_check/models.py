"""Published models' shapes with random weights, as a `Checkpoint` and as a transformers model."""

import copy
import zlib
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.gpu_check.timing import DEVICE
from model_runtime.models.decoder_tensors import DecoderTensors
from model_runtime.models.description import describe_settings
from model_runtime.models.families import FAMILIES
from model_runtime.models.loading import Checkpoint
from model_runtime.models.weights import CheckpointWeights

LLAMA, QWEN, MIXTURE = "llama-3-8b", "qwen3-0.6b", "qwen3-30b-a3b"
TINY, TINY_MIXTURE, TINY_HYBRID = "tiny", "tiny-mixture", "tiny-hybrid"

_LOGIT_DEVIATION = 4.0  # so that a few hundred tokens hold nearly all of the probability
_SCORE_DEVIATION = 2.5  # so that a query attends to a few keys, and their positions matter


def _shape(
    family: str, vocab: int, hidden: int, inner: int, layers: int, heads: int, kv_heads: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "max_position_embeddings": 8192,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        **rest,
    }


def _experts(total: int, active: int, inner: int) -> dict[str, Any]:
    return {
        "num_experts": total,
        "num_experts_per_tok": active,
        "moe_intermediate_size": inner,
        "norm_topk_prob": True,
    }


SHAPES = {
    LLAMA: _shape("llama", 128_256, 4096, 14_336, 32, 32, 8, rope_theta=5e5, rms_norm_eps=1e-5),
    QWEN: _shape("qwen3", 151_936, 1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    MIXTURE: _shape("qwen3_moe", 151_936, 2048, 6144, 48, 32, 4, **_experts(128, 8, 768)),
    TINY: _shape("llama", 272, 32, 32, 1, 2, 1, head_dim=16, rope_theta=100.0),
    TINY_MIXTURE: _shape(
        "qwen3_moe", 272, 32, 32, 1, 2, 1, head_dim=16, rope_theta=100.0, **_experts(4, 2, 32)
    ),
}


def _short(family: str, layer_types: list[str], **changes: Any) -> dict[str, Any]:
    """transformers' default config, which is a published model's, with only these layers."""
    return {
        "model_type": family,
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        **changes,
    }


_HYBRID, _SLIDING = ["linear_attention", "full_attention"], ["sliding_attention", "full_attention"]
# The fewest layers that have each sort of layer of a model. Between them they use every kernel.
SHORTENED = {
    "qwen3.5-moe": _short("qwen3_5_moe_text", _HYBRID),
    "gemma-2": _short("gemma2", _SLIDING, sliding_window=512),
    "gemma-4": _short(
        "gemma4_text",
        _SLIDING * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "gemma-4-moe": _short("gemma4_text", _SLIDING, hidden_size_per_layer_input=0)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss": _short("gpt_oss", _SLIDING, num_local_experts=32),
    # With an eighth of its experts, so that transformers' float32 copy fits.
    "deepseek-v3": {"model_type": "deepseek_v3", "num_hidden_layers": 2}
    | {"first_k_dense_replace": 1, "n_routed_experts": 32},
    "ministral-3": {"model_type": "ministral3", "num_hidden_layers": 2},
    "smollm3": _short("smollm3", ["full_attention"] * 2, no_rope_layer_interval=2),
    "olmo-3": _short("olmo3", _SLIDING, sliding_window=512),
}
SHAPES |= SHORTENED
SHAPES[TINY_HYBRID] = (
    _shape("qwen3_5_text", 272, 32, 32, 2, 2, 1, head_dim=16, rope_theta=100.0, layer_types=_HYBRID)
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
)


def model_settings(name: str, layers: int | None = None) -> dict[str, Any]:
    """The model's config.json, perhaps with fewer layers."""
    return SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})


class RandomTensors:
    """Makes each bf16 tensor of transformers' model on the device when it is read, seeded by its name."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        self._norm_offset = FAMILIES[settings["model_type"]].norm_offset
        with torch.device("meta"):
            tensors = transformers.AutoModelForCausalLM.from_config(self.config).state_dict()
        if self.config.tie_word_embeddings:
            del tensors["lm_head.weight"]
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        shape = self.shapes[name]
        if ".experts." not in name:
            return self._make(name, shape, 0)[rows or slice(None)]
        return torch.stack(
            [self._make(name, shape[1:], each) for each in range(shape[0])[rows or slice(None)]]
        )

    def read_slice(self, name: str, axis: int, span: slice) -> None:
        """A tensor's values come from one seed, so it is made whole."""

    def _make(self, name: str, shape: tuple[int, ...], expert: int) -> Tensor:
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()) + expert)
        values = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=DEVICE)
        module = name.removesuffix(".weight").rpartition(".")[2]
        if len(shape) > 1:
            return values.mul_(self._gain(module) / shape[-1] ** 0.5)
        if module == "A_log":  # a memory that lasts for many tokens
            return values - 3
        if module.endswith("bias"):
            return 0.1 * values
        offset = self._norm_offset if "norm" in module and "linear_attn" not in name else 0.0
        return (1 + 0.1 * values) * self._gain(module) - offset

    def _gain(self, module: str) -> float:
        """The deviation of a module's outputs, if its inputs have deviation 1."""
        config = self.config
        if module in ("q_norm", "k_norm") and config.model_type == "gemma4_text":  # it does not scale scores
            return float((_SCORE_DEVIATION / config.per_layer_config[0].head_dim ** 0.5) ** 0.5)
        if module in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return _SCORE_DEVIATION**0.5
        if module in ("o_proj", "down_proj"):  # a deep model would otherwise amplify rounding without bound
            return float(min(1.0, (2 / config.num_hidden_layers) ** 0.5))
        if module == "embed_tokens" and not config.tie_word_embeddings:
            return float(config.hidden_size**0.5)
        return _LOGIT_DEVIATION if module in ("lm_head", "embed_tokens") else 1.0


def random_checkpoint(name: str, layers: int | None = None) -> Checkpoint:
    """It holds no memory. Its `weights` give tensors on the device."""
    settings = model_settings(name, layers)
    family = FAMILIES[settings["model_type"]]
    spec, biased, unused = describe_settings(settings, family)
    source = DecoderTensors(RandomTensors(settings), family)
    return Checkpoint(
        spec,
        CheckpointWeights(source, spec, family, "random", biased, unused),
        reopen=partial(random_checkpoint, name, layers),
    )


@torch.no_grad()
def transformers_model(name: str, layers: int | None, dtype: torch.dtype, **options: Any) -> Any:
    """transformers' model on the device, with the weights of `random_checkpoint`."""
    tensors = RandomTensors(model_settings(name, layers))
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(tensors.config, dtype=dtype, **options).eval()
    for stored, tensor in model.state_dict().items():
        if stored in tensors.shapes:
            tensor.copy_(tensors.read(stored))
    return model
