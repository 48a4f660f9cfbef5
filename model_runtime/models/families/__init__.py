"""The architectures that we serve, keyed by config.json's model_type."""

from collections.abc import Mapping
from typing import Any

from model_runtime.errors import StartError
from model_runtime.models.families import deepseek, gemma, gpt_oss, llama, qwen
from model_runtime.models.families.family import Family
from model_runtime.models.quantized.schemes import schemes_of

FAMILIES: Mapping[str, Family] = {
    **llama.FAMILIES,
    **qwen.FAMILIES,
    **gemma.FAMILIES,
    **gpt_oss.FAMILIES,
    **deepseek.FAMILIES,
}
# Checkpoints that also hold models for images or sound, with the families that their text model may have.
# The first is that of a `text_config` which names none.
MULTIMODAL: Mapping[str, tuple[str, ...]] = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "idefics3": ("llama",),
    "smolvlm": ("llama",),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}


def family_of(settings: Mapping[str, Any]) -> Family:
    """The family of a config.json. It needs no weights, so a model is refused before they are downloaded."""
    model_type, known = settings.get("model_type"), (*FAMILIES, *MULTIMODAL)
    if model_type in tuple(MULTIMODAL):
        known, text = MULTIMODAL[str(model_type)], settings.get("text_config")
        model_type = text.get("model_type", known[0]) if isinstance(text, dict) else known[0]
    if model_type not in known:
        raise StartError(f"the architecture {model_type!r} is not supported; these are: {', '.join(known)}")
    schemes_of(settings)
    return FAMILIES[str(model_type)]
