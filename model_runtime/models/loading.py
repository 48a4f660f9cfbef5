"""Opens a decoder's checkpoint. Its config and tensor shapes are checked, and its weights are read later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from model_runtime.models.checkpoint import is_gguf
from model_runtime.models.decoder_tensors import DecoderTensors
from model_runtime.models.description import describe, parse_config
from model_runtime.models.families import family_of
from model_runtime.models.files import as_start_error, fingerprint, gguf_paths, read_json, safetensors_paths
from model_runtime.models.quantized.schemes import schemes_of
from model_runtime.models.quantized.tensors import QuantizedTensors
from model_runtime.models.safetensors_source import SafetensorsSource
from model_runtime.models.weights import CheckpointWeights
from slotwise_kernels.layers.spec import DecoderSpec, Weights


@dataclass(frozen=True, slots=True)
class Checkpoint:
    spec: DecoderSpec
    weights: Weights
    is_quantized: bool = False
    notice: str | None = None  # for the log, if the weights stay as published
    reopen: "Callable[[], Checkpoint] | None" = None  # which can be pickled, for the other ranks' processes


def open_checkpoint(path: Path, ctx_size: int | None = None) -> Checkpoint:
    """`path` is from `checkpoint.resolve`. `ctx_size` fixes rotary tables that depend on the length."""
    with as_start_error(f"cannot load {path}"):
        opened = _open_gguf(path, ctx_size) if is_gguf(path) else _open_folder(path, ctx_size)
    return replace(opened, reopen=partial(open_checkpoint, path, ctx_size))


def describe_checkpoint(path: Path) -> DecoderSpec:
    """As `open_checkpoint`, for a folder that may have only its config."""
    if is_gguf(path):
        return open_checkpoint(path).spec
    with as_start_error(f"cannot load {path}"):
        family = family_of(settings := read_json(path / "config.json"))
        return describe(parse_config(settings, family), family)


def _open_folder(folder: Path, ctx_size: int | None) -> Checkpoint:
    settings, paths = read_json(folder / "config.json"), safetensors_paths(folder)
    family, schemes = family_of(settings), schemes_of(settings)
    files = SafetensorsSource(paths, quantized=bool(schemes))
    quantized = QuantizedTensors(files, schemes) if schemes else None
    config = parse_config(settings, family)
    spec, source = describe(config, family, ctx_size), DecoderTensors(quantized or files, family)
    if spec.tied_head:
        spec = replace(spec, tied_head=source.tie(family.outer["embed"], family.outer["head"]))
    stamp = fingerprint([folder / "config.json", *paths])
    weights = CheckpointWeights(source, spec, family, stamp, config)
    if quantized:
        weights.stored_bytes = quantized.stored_bytes
    return Checkpoint(spec, weights, is_quantized=bool(quantized))


def _open_gguf(path: Path, ctx_size: int | None) -> Checkpoint:
    # Imported here, so that a folder loads where the gguf library is not installed.
    from model_runtime.models.gguf.config import gguf_settings
    from model_runtime.models.gguf.file import read_gguf
    from model_runtime.models.gguf.names import gguf_family
    from model_runtime.models.gguf.source import (
        GgufWeights,
        is_quantized,
        widening_notice,
        with_stored_frequencies,
    )

    file = read_gguf(path)
    settings = gguf_settings(file)
    family = family_of(settings)
    config = parse_config(settings, family)
    spec = describe(config, family, ctx_size)
    weights = GgufWeights(file, spec, gguf_family(file, family, config), fingerprint(gguf_paths(path)))
    return Checkpoint(with_stored_frequencies(spec, file), weights, is_quantized(file), widening_notice(file))
