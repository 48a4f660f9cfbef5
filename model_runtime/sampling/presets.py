"""The values that a request's settings start from."""

import math
from collections.abc import Mapping
from typing import Any

from model_runtime.settings import DECLARATIONS, NEUTRAL_ORDER, Preset

_LLAMA_CPP = {
    "samplers": (*(name for name in NEUTRAL_ORDER if name != "temperature"), "temperature"),
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repeat_last_n": 64,
}
# Key of generation_config.json -> our setting, and its type
_GENERATION_CONFIG = {
    "temperature": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "typical_p": ("typical_p", float),
    "repetition_penalty": ("repeat_penalty", float),
}


def preset_values(name: Preset, generation_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in which a preset differs from `neutral`.

    `generation_defaults` is the model's generation_config.json. A value in it that no request could
    give is passed over, since the sender could do nothing about it.
    """
    if name != "model":
        return dict(_LLAMA_CPP) if name == "llama.cpp" else {}
    values = {
        setting: convert(generation_defaults[key])
        for key, (setting, convert) in _GENERATION_CONFIG.items()
        if _in_range(setting, generation_defaults.get(key))
    }
    if generation_defaults.get("do_sample") is False:
        values["temperature"] = 0.0
    return values


def _in_range(setting: str, value: Any) -> bool:
    if type(value) not in (int, float) or not math.isfinite(value):
        return False
    low, high = DECLARATIONS[setting].minimum, DECLARATIONS[setting].maximum
    return (low is None or value >= low) and (high is None or value <= high)
