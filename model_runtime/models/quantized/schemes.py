"""Reads `quantization_config`. It needs no PyTorch, so a scheme is refused before a download."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from model_runtime.errors import StartError

Packing = Literal["gptq", "gptq_v2", "awq", "pack-quantized", "int8", "fp8", "mxfp4"]
_Config = Mapping[str, Any]


class Scheme(NamedTuple):
    """One way in which a checkpoint may have quantized a module."""

    packing: Packing
    bits: int
    group: int | None  # the inputs that share a scale; None for a whole row
    rows: int | None = 1  # the outputs that do; None for all
    symmetric: bool = True
    rounds_inputs: bool = False

    def __str__(self) -> str:
        sharing = f"groups of {self.group}" if self.group else "whole rows" if self.rows else "whole tensors"
        return f"{self.packing} with {self.bits} bits in {sharing}"


def schemes_of(settings: _Config) -> tuple[Scheme, ...]:
    """Empty for a plain checkpoint. Raises StartError."""
    text = settings.get("text_config")
    config = settings.get("quantization_config") or (
        isinstance(text, dict) and text.get("quantization_config")
    )
    if not config:
        return ()
    try:
        _require(config, "quant_method", *_METHODS)
        return tuple(dict.fromkeys(_METHODS[config["quant_method"]](config)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartError(f"quantization_config is malformed: {error!r}") from error


def _require(config: _Config, key: str, *supported: Any) -> Any:
    """None among the values allows the key to be absent."""
    if (value := config.get(key)) not in supported:
        names = ", ".join(str(each) for each in supported if each is not None)
        raise StartError(
            f"quantization_config has {key}: {json.dumps(value)[:80]}, which is not supported"
            + (f"; these are: {names}" if names else "")
        )
    return value


def _group(size: Any) -> int | None:
    if size in (None, -1):
        return None
    if not isinstance(size, int) or size < 1 or size % 16:
        raise StartError(f"quantization_config has groups of {size!r}; multiples of 16 are supported")
    return size


def _gptq(config: _Config) -> Iterator[Scheme]:
    """GPTQModel's `dynamic` gives some modules other settings."""
    _require(config, "pack_dtype", None, "int32")
    _require(config, "is_marlin_format", None, False)
    _require(config, "rotation", None)
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    packing: Packing = "gptq_v2" if _require(config, key, None, "gptq", "gptq_v2") == "gptq_v2" else "gptq"
    for changes in (None, *(config.get("dynamic") or {}).values()):
        own = {**config, **(changes or {})}
        yield Scheme(packing, _require(own, "bits", 4, 8), _group(own.get("group_size", 128)))


def _awq(config: _Config) -> Iterator[Scheme]:
    _require(
        {"version": str(config.get("version") or config.get("format") or "gemm").lower()}, "version", "gemm"
    )
    yield Scheme("awq", _require(config, "bits", 4), _group(config.get("group_size", 128)))


def _fp8(config: _Config) -> Iterator[Scheme]:
    _require(config, "fmt", None, "e4m3")
    _require(config, "activation_scheme", None, "dynamic", "static")
    if block := config.get("weight_block_size"):
        yield Scheme("fp8", 8, _group(block[1]), _block_rows(block), rounds_inputs=True)
    else:
        yield from (Scheme("fp8", 8, None, rows, rounds_inputs=True) for rows in (None, 1))


def _block_rows(block: Any) -> int:
    if not isinstance(block[0], int) or block[0] < 1:
        raise ValueError(f"blocks of {block}")
    return block[0]


def _compressed_tensors(config: _Config) -> Iterator[Scheme]:
    _require(config.get("sparsity_config") or {}, "format", None, "dense")
    if config.get("transform_config"):
        _require(config, "transform_config", None)
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        formats = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
        stored = _require(group if group.get("format") else config, "format", *formats)
        floating = _require(weights, "type", "int", "float") == "float"
        packing: Packing = "fp8" if floating else "pack-quantized" if stored == formats[0] else "int8"
        bits = _require(weights, "num_bits", *((4, 8) if packing == "pack-quantized" else (8,)))
        size, rows = None, None
        match _require(weights, "strategy", "tensor", "channel", "group", "block"):
            case "channel":
                rows = 1
            case "group":
                size, rows = _group(weights["group_size"]), 1
            case "block":
                size, rows = _group(weights["block_structure"][1]), _block_rows(weights["block_structure"])
        inputs = group.get("input_activations") or {}
        rounds_inputs = bits == 8 and (inputs.get("type"), inputs.get("num_bits")) == (weights["type"], 8)
        yield Scheme(packing, bits, size, rows, weights.get("symmetric", True), rounds_inputs)


_METHODS: Mapping[str, Callable[[_Config], Iterator[Scheme]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": lambda config: iter([Scheme("mxfp4", 4, 32)]),
}
