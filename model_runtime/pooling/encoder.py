"""What embedding models and rerankers share: a transformers encoder, and batches for it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from model_runtime.errors import StartError
from model_runtime.models.files import read_json

_BATCH_TOKENS = 4096  # padding included


def load_encoder(path: Path, architectures: Mapping[type, Any]) -> Any:
    """In float32. `architectures` is one of transformers' mappings from a config's type to a model's."""
    settings = read_json(path / "config.json")
    if any(name.startswith("AutoModel") for name in settings.get("auto_map", {})):
        raise StartError("this model needs code of its own (auto_map), which is never run")
    for option in ("is_encoder_decoder", "quantization_config", "transformers_weights"):
        if settings.get(option):
            raise StartError(f"the option {option} of this model is not supported")
    if (path / "adapter_config.json").exists():
        raise StartError("an encoder with an adapter is not supported: merge it first")
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    architecture = architectures[type(config)]
    transformers.logging.disable_progress_bar()
    encoder, report = architecture.from_pretrained(
        path,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        local_files_only=True,
        output_loading_info=True,
        # Without this, config.json could name an attention kernel to download from the Hub and run.
        attn_implementation="sdpa" if architecture._supports_sdpa else "eager",
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise StartError(f"the checkpoint lacks the tensor {missing[0]}")
    return encoder.eval()


def longest_input(path: Path, encoder: Any, pretrained: Any) -> int:
    """In tokens."""
    declared = read_json(path / "sentence_bert_config.json", required=False).get("max_seq_length")
    positions = getattr(encoder.config, "max_position_embeddings", pretrained.model_max_length)
    return int(declared or min(positions, pretrained.model_max_length))


def batches(sequences: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Indices, grouped by length so that little is padded."""
    batch: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
        if batch and (len(batch) + 1) * len(sequences[index]) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def padded(sequences: Sequence[Sequence[int]], filler: int, device: torch.device) -> Tensor:
    """[sequences, the longest one's length]"""
    longest = max(map(len, sequences))
    return torch.tensor([[*each, *[filler] * (longest - len(each))] for each in sequences], device=device)


def encoder_inputs(
    sequences: Sequence[Sequence[int]], pad_id: int, device: torch.device
) -> dict[str, Tensor]:
    mask = padded([[1] * len(each) for each in sequences], 0, device)
    return {"input_ids": padded(sequences, pad_id, device), "attention_mask": mask}
