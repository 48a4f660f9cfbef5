"""Opens a decoder's checkpoint. Its config and tensor shapes are checked, and its weights are read later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from model_runtime.models.checkpoint import is_gguf
from model_runtime.models.decoder_tensors import DecoderTensors
from model_runtime.models.description import Description, describe_settings
from model_runtime.models.draft_head import find_head, open_head
from model_runtime.models.families import family_of
from model_runtime.models.files import as_start_error, fingerprint, gguf_paths, read_json, safetensors_paths
from model_runtime.models.quantized.schemes import schemes_of
from model_runtime.models.quantized.tensors import QuantizedTensors
from model_runtime.models.remembered import key_of, remembered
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
    open_head: "Callable[[], Checkpoint] | None" = None  # if it has a multi-token head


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
        settings = read_json(path / "config.json")
        return describe_settings(settings, family_of(settings)).spec


def _describe(settings: dict[str, Any], ctx_size: int | None, key: str | None) -> Description:
    """transformers' configs import PyTorch, so a later start does without them."""
    return remembered(
        key and f"description {key} {ctx_size}",
        lambda: describe_settings(settings, family_of(settings), ctx_size),
    )


def _open_folder(folder: Path, ctx_size: int | None) -> Checkpoint:
    settings, paths = read_json(folder / "config.json"), safetensors_paths(folder)
    family, schemes = family_of(settings), schemes_of(settings)
    files = SafetensorsSource(paths, quantized=bool(schemes))
    quantized = QuantizedTensors(files, schemes) if schemes else None
    paths = [folder / "config.json", *paths]
    stamp, key = fingerprint(paths), key_of(paths)
    spec, biased, unused = _describe(settings, ctx_size, key)
    source = DecoderTensors(quantized or files, family)
    if spec.tied_head:
        spec = replace(spec, tied_head=source.tie(family.outer["embed"], family.outer["head"], key))
    weights = CheckpointWeights(source, spec, family, stamp, biased, unused)
    if quantized:
        weights.stored_bytes = quantized.stored_bytes

    def head() -> Checkpoint:
        return Checkpoint(*open_head(quantized or files, spec, family, stamp, biased), bool(quantized))

    has_head = find_head(quantized or files, spec, family)
    return Checkpoint(spec, weights, bool(quantized), open_head=head if has_head else None)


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
    stamp = fingerprint(paths := gguf_paths(path))
    spec = _describe(settings, ctx_size, key_of(paths)).spec
    weights = GgufWeights(file, spec, gguf_family(file, family_of(settings), spec), stamp)
    return Checkpoint(with_stored_frequencies(spec, file), weights, is_quantized(file), widening_notice(file))
