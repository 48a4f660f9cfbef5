"""LoRA adapters in PEFT's format."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from model_runtime.models import hub
from model_runtime.models.families import FAMILIES
from model_runtime.models.files import read_json, refusing
from model_runtime.models.safetensors_source import SafetensorsSource
from model_runtime.models.weights import Part, layer_parts
from model_runtime.options import StartError
from slotwise_kernels.spec import Adapter, DecoderSpec

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(
    r"base_model\.model\.(?P<module>(?:(?:model|language_model|gpt_neox)\.)+layers\.(?P<within>\d+\..+))"
    r"\.lora_[AB]\.weight"
)
# Options that we apply, that the saved tensors already reflect, or that matter only in training.
# Any other must be off.
_UNDERSTOOD = frozenset(
    """r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform
    layers_pattern base_model_name_or_path revision task_type peft_version auto_mapping inference_mode
    lora_dropout fan_in_fan_out megatron_core qalora_group_size eva_config ensure_weight_tying""".split()  # noqa: SIM905
)
# Other initializations (PiSSA, OLoRA, LoftQ) change the base's weights too.
_ALLOWED_VALUES: Mapping[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def read_adapter(source: str, spec: DecoderSpec, base: str | None = None) -> Adapter:
    """Read a folder or a Hub id, and check that it fits `spec`, the model served as `base`."""
    try:
        with refusing("its files are malformed"):
            folder = _locate(source)
            config = read_json(folder / _CONFIG)
            _check_options(config)
            _check_base_name(config.get("base_model_name_or_path"), base)
            return Adapter(_read_matrices(SafetensorsSource([folder / _WEIGHTS]), config, spec))
    except StartError as error:
        raise StartError(f"cannot use the adapter {source}: {error}") from error


def _locate(source: str) -> Path:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if not hub.is_repository_id(source):
            raise StartError("it is neither a folder nor a Hub id")
        cached = hub.cached_snapshot(source, None, _WEIGHTS)
        folder = (
            cached
            if cached and (cached / _CONFIG).exists()
            else hub.download(source, None, [_CONFIG, _WEIGHTS])
        )
    if not (folder / _WEIGHTS).exists():
        raise StartError(f"it has no {_WEIGHTS}; pickled weights (.bin) are never loaded")
    return folder


def _check_options(config: Mapping[str, Any]) -> None:
    for option, value in config.items():
        if value and option not in _UNDERSTOOD and value not in _ALLOWED_VALUES.get(option, ()):
            raise StartError(f"the option {option} = {value!r:.60} is not supported")


def _check_base_name(trained_on: str | None, base: str | None) -> None:
    """Models can share every shape (Llama 3 8B and Mistral 7B), and then only the name tells.

    Mirrors and variants extend a name (-Instruct, -bnb-4bit). A folder's name says nothing.
    """
    names = []
    for model in (trained_on, base):
        if not model or "/" not in model or not hub.is_repository_id(model) or Path(model).exists():
            return
        names.append(model.partition("/")[2].lower())
    if min(names, key=len) not in max(reversed(names), key=len):
        raise StartError(f"it is for another base: its base_model_name_or_path is {trained_on}, not {base}")


def _read_matrices(
    source: SafetensorsSource, config: Mapping[str, Any], spec: DecoderSpec
) -> dict[str, tuple[Tensor, Tensor]]:
    targets = _targets(spec)
    modules: dict[str, str] = {}
    for stored in source.shapes:
        if not (factor := _FACTOR.fullmatch(stored)):
            raise StartError(f"{stored} is not supported: only matrices of the layers may be adapted")
        if factor["within"] not in targets:
            if spec.experts and re.search("mlp|moe", factor["within"]):
                raise StartError(f"{stored} is not supported: in a mixture, only attention may be adapted")
            raise StartError(f"it is for another base: this {spec.family} model has no {factor['module']}")
        modules[factor["module"]] = factor["within"]
    if not modules:
        raise StartError("it has no tensors")

    matrices = {}
    for module, within in modules.items():
        a, b = (source.read(f"base_model.model.{module}.lora_{letter}.weight").float() for letter in "AB")
        rank = _for_module(config.get("rank_pattern"), module, config["r"])
        if (a.ndim, b.ndim) != (2, 2) or not 0 < rank == len(a) == b.shape[1]:
            raise StartError(f"the factors of {module} do not have the configured rank, {rank}")
        alpha = _for_module(config.get("alpha_pattern"), module, config["lora_alpha"])
        b = b * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
        if not (a.isfinite().all() and b.isfinite().all()):
            raise StartError(f"the factors of {module} are not finite")
        for name, part in targets[within].items():
            if (shape := (len(b), a.shape[1])) != part.module_shape:
                raise StartError(
                    f"it is for another base: its {module} is {list(shape)}, not {list(part.module_shape)}"
                )
            matrices[name] = (a, part.cut(b).contiguous())

    layers = 1 + max(int(within.partition(".")[0]) for within in modules.values())
    if layers != spec.num_layers and _targets_every_layer(config):
        raise StartError(f"it is for another base: it has {layers} layers, not {spec.num_layers}")
    return matrices


def _targets(spec: DecoderSpec) -> dict[str, dict[str, Part]]:
    """For each module that may be adapted, such as 3.self_attn.qkv_proj, our matrices in it."""
    family = FAMILIES[spec.family]
    adaptable = ("q", "k", "v", "o") if spec.experts else ("q", "k", "v", "o", "gate", "up", "down")
    targets: dict[str, dict[str, Part]] = {}
    for layer in range(spec.num_layers):
        for name, part in layer_parts(spec, family, layer).items():
            if name.rpartition(".")[2] in adaptable:
                targets.setdefault(part.module.removeprefix(family.layers + "."), {})[name] = part
    return targets


def _for_module(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """PEFT's rule: the first pattern that matches the name's last components."""
    matching = (
        value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module)
    )
    return next(matching, default)


def _targets_every_layer(config: Mapping[str, Any]) -> bool:
    targets = config.get("target_modules")
    if config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return False
    return isinstance(targets, list) and not any(re.search(r"(^|\.)\d+\.", target) for target in targets)
