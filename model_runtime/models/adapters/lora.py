"""LoRA adapters in PEFT's format."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from model_runtime.errors import AdapterError
from model_runtime.models.adapters.files import WEIGHTS, as_adapter_error, open_adapter
from model_runtime.models.decoder_tensors import text_name
from model_runtime.models.families import FAMILIES
from model_runtime.models.parts import Part, layer_parts
from model_runtime.models.safetensors_source import SafetensorsSource
from slotwise_kernels.deferred import Tensor
from slotwise_kernels.layers.spec import ADAPTABLE, Adapter, DecoderSpec

_FACTOR = re.compile(
    r"base_model\.model\.(?P<module>(?:(?:model|language_model|gpt_neox)\.)+layers\.(?P<within>\d+\..+))"
    r"\.lora_[AB]\.weight"
)


def read_adapter(source: str, spec: DecoderSpec, base: str | None = None) -> Adapter:
    """Read a folder or a Hub id, and check that it fits `spec`, the model served as `base`."""
    try:
        weights, config = open_adapter(source, base)
        with as_adapter_error(f"its {WEIGHTS} is damaged, or holds a type that is not supported"):
            tensors = SafetensorsSource([weights])
        with as_adapter_error("its files are malformed"):
            return Adapter(_read_matrices(tensors, config, spec))
    except AdapterError as error:
        raise AdapterError(error.reason, f"cannot use the adapter {source}: {error}") from error


def _read_matrices(
    source: SafetensorsSource, config: Mapping[str, Any], spec: DecoderSpec
) -> dict[str, tuple[Tensor, Tensor]]:
    targets = _targets(spec)
    modules: dict[str, str] = {}
    for stored in source.shapes:
        if text_name(stored.removeprefix("base_model.model.")) is None:
            continue  # for images or sound, so it changes no text
        if not (factor := _FACTOR.fullmatch(stored)):
            raise AdapterError(f"{stored} is not supported: only matrices of the layers may be adapted")
        if factor["within"] not in targets:
            if spec.experts and re.search(r"experts\b|router|\.gate$", factor["within"]):
                raise AdapterError(f"{stored} is not supported: a router and its experts cannot be adapted")
            raise AdapterError(f"it is for another base: this {spec.family} model has no {factor['module']}")
        modules[factor["module"]] = factor["within"]
    if not modules:
        raise AdapterError("it has no tensors for the text model")

    matrices = {}
    for module, within in modules.items():
        a, b = (source.read(f"base_model.model.{module}.lora_{letter}.weight").float() for letter in "AB")
        rank = _for_module(config.get("rank_pattern"), module, config["r"])
        if (a.ndim, b.ndim) != (2, 2) or not 0 < rank == len(a) == b.shape[1]:
            raise AdapterError(f"the factors of {module} do not have the configured rank, {rank}")
        alpha = _for_module(config.get("alpha_pattern"), module, config["lora_alpha"])
        b = b * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
        if not (a.isfinite().all() and b.isfinite().all()):
            raise AdapterError(f"the factors of {module} are not finite")
        for name, part in targets[within].items():
            if (shape := (len(b), a.shape[1])) != part.module_shape:
                raise AdapterError(
                    f"it is for another base: its {module} is {list(shape)}, not {list(part.module_shape)}"
                )
            matrices[name] = part.factors(a, b)

    # Layers differ in their modules, so the adapter need only reach the last one that has any of its own.
    adapted = {within.partition(".")[2] for within in modules.values()}
    layers = _depth(modules.values())
    wanted = _depth(within for within in targets if within.partition(".")[2] in adapted)
    if layers != wanted and _targets_every_layer(config):
        raise AdapterError(f"it is for another base: it has {layers} layers, not {spec.num_layers}")
    return matrices


def _depth(modules: Iterable[str]) -> int:
    """One more than the last layer's number, among names such as 3.self_attn.q_proj."""
    return 1 + max(int(within.partition(".")[0]) for within in modules)


def _targets(spec: DecoderSpec) -> dict[str, dict[str, Part]]:
    """For each module that may be adapted, such as 3.self_attn.qkv_proj, our matrices in it."""
    family = FAMILIES[spec.family]
    targets: dict[str, dict[str, Part]] = {}
    for layer in range(spec.num_layers):
        for name, part in layer_parts(spec, family, layer).items():
            if name.rpartition(".")[2] in ADAPTABLE:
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
