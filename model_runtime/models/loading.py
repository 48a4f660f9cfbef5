"""Opening a decoder's checkpoint: all is checked, and no weight is read yet."""

from dataclasses import dataclass
from pathlib import Path

from model_runtime.models.description import describe, parse_config
from model_runtime.models.families import family_of
from model_runtime.models.files import fingerprint, read_json, refusing, safetensors_paths
from model_runtime.models.safetensors_source import SafetensorsSource
from model_runtime.models.weights import CheckpointWeights
from slotwise_kernels.spec import DecoderSpec, WeightFormat, Weights


@dataclass(frozen=True, slots=True)
class Checkpoint:
    spec: DecoderSpec
    weights: Weights
    default_format: WeightFormat | None = None  # the nearest to a quantized file's own


def open_checkpoint(path: Path, ctx_size: int | None = None) -> Checkpoint:
    """`path` is from `checkpoint.resolve`. `ctx_size` fixes rotary tables that depend on the length."""
    config_path, paths = path / "config.json", safetensors_paths(path)
    settings = read_json(config_path)
    family = family_of(settings)
    with refusing(f"cannot use {config_path}"):
        config = parse_config(settings)
        spec = describe(config, family, settings["model_type"], ctx_size)
    absent = {*family.absent(config), *(["head"] if config.tie_word_embeddings else [])}
    source = SafetensorsSource(paths)
    return Checkpoint(
        spec, CheckpointWeights(source, spec, family, absent, fingerprint([config_path, *paths]))
    )
