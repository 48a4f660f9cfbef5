"""Published models' shapes with random weights, as a `Checkpoint` and as a transformers model."""

import zlib
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.gpu_check.timing import DEVICE
from model_runtime.models.description import describe, parse_config
from model_runtime.models.families import FAMILIES
from model_runtime.models.loading import Checkpoint
from model_runtime.models.weights import CheckpointWeights

LLAMA, QWEN, MIXTURE = "llama-3-8b", "qwen3-0.6b", "qwen3-30b-a3b"
TINY, TINY_MIXTURE = "tiny", "tiny-mixture"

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


def model_settings(name: str, layers: int | None = None) -> dict[str, Any]:
    """The model's config.json, perhaps with fewer layers."""
    return SHAPES[name] | ({"num_hidden_layers": layers} if layers else {})


class RandomTensors:
    """A `TensorSource` that makes each bf16 tensor on the device when it is read, seeded by its name."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.shapes = _tensor_shapes(settings)
        self._settings = settings

    def read(self, name: str) -> Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=DEVICE)
        gain = self._gain(name.split(".")[-2])
        return (1 + 0.1 * values) * gain if len(shape) == 1 else values.mul_(gain / shape[1] ** 0.5)

    def _gain(self, module: str) -> float:
        """The deviation of a module's outputs, if its inputs have deviation 1."""
        settings = self._settings
        if module in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return _SCORE_DEVIATION**0.5
        if module in ("o_proj", "down_proj"):  # a deep model would otherwise amplify rounding without bound
            return min(1.0, (2 / settings["num_hidden_layers"]) ** 0.5)
        if module == "embed_tokens" and not settings["tie_word_embeddings"]:
            return settings["hidden_size"] ** 0.5
        return _LOGIT_DEVIATION if module in ("lm_head", "embed_tokens") else 1.0


def random_checkpoint(name: str, layers: int | None = None) -> Checkpoint:
    """It holds no memory. Its `weights` give tensors on the device."""
    settings = model_settings(name, layers)
    source, family = RandomTensors(settings), FAMILIES[settings["model_type"]]
    spec = describe(parse_config(settings, family), family)
    return Checkpoint(spec, CheckpointWeights(source, spec, family, "random"))


@torch.no_grad()
def transformers_model(name: str, layers: int | None, dtype: torch.dtype, **options: Any) -> Any:
    """transformers' model on the device, with the weights of `random_checkpoint`."""
    settings = model_settings(name, layers)
    config, tensors = transformers.AutoConfig.for_model(**settings), RandomTensors(settings)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval()
    for stored, parameter in model.named_parameters():
        if stored in tensors.shapes:
            parameter.copy_(tensors.read(stored))
            continue
        # transformers holds all experts of a layer in two tensors: `gate_up_proj` and `down_proj`.
        experts, _, fused = stored.rpartition(".")
        for expert, matrix in enumerate(parameter):
            parts = fused.removesuffix("_proj").split("_")
            matrix.copy_(
                torch.cat([tensors.read(f"{experts}.{expert}.{part}_proj.weight") for part in parts])
            )
    return model


def _tensor_shapes(settings: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Under the names that published checkpoints use."""
    hidden, head_dim = settings["hidden_size"], settings["head_dim"]
    queries, keys = settings["num_attention_heads"] * head_dim, settings["num_key_value_heads"] * head_dim
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    if settings["model_type"] != "llama":
        layer |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    mlps, inner = ["mlp"], settings["intermediate_size"]
    if experts := settings.get("num_experts"):
        layer["mlp.gate"] = (experts, hidden)
        mlps, inner = (
            [f"mlp.experts.{expert}" for expert in range(experts)],
            settings["moe_intermediate_size"],
        )
    for mlp in mlps:
        layer |= {f"{mlp}.gate_proj": (inner, hidden), f"{mlp}.up_proj": (inner, hidden)}
        layer[f"{mlp}.down_proj"] = (hidden, inner)

    modules = {"model.embed_tokens": (settings["vocab_size"], hidden), "model.norm": (hidden,)}
    if not settings["tie_word_embeddings"]:
        modules["lm_head"] = (settings["vocab_size"], hidden)
    for number in range(settings["num_hidden_layers"]):
        modules |= {f"model.layers.{number}.{module}": shape for module, shape in layer.items()}
    return {f"{module}.weight": shape for module, shape in modules.items()}
