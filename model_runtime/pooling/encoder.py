"""What embedding models and rerankers share: a transformers encoder, and batches for it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from model_runtime.errors import StartError
from model_runtime.models.files import read_json
from model_runtime.pooling.bert import KernelLayers, has_bert_layers

Sequences = Sequence[Sequence[int]]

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


def batches(sequences: Sequences) -> Iterator[list[int]]:
    """Indices, grouped by length so that little is padded."""
    batch: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
        if batch and (len(batch) + 1) * len(sequences[index]) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class Encoder:
    """A model of transformers. With the `cpu` kernels, those run its layers if they are BERT's."""

    def __init__(self, model: Any, path: Path, pad_id: int, kernels: str, threads: int | None) -> None:
        self._model, self._pad_id = model.to("cuda" if kernels == "gpu" else "cpu"), pad_id
        self._layers: KernelLayers | None = None
        if kernels == "cpu" and has_bert_layers(model.config):
            self._layers = model.base_model.encoder = KernelLayers(model.base_model, path, threads or 1)
            threads = 1  # PyTorch's idle threads would spin on the kernels' cores
        if threads:
            torch.set_num_threads(threads)
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters

    @torch.no_grad()
    def __call__(self, sequences: Sequences, types: Sequences | None = None) -> Any:
        """The model's output for one batch."""
        arguments = {"input_ids": self._padded(sequences, self._pad_id)}
        if types and self._takes_types:
            arguments["token_type_ids"] = self._padded(types, 0)
        if self._layers:
            self._layers.lengths = list(map(len, sequences))
        else:
            arguments["attention_mask"] = self._padded([[1] * len(each) for each in sequences], 0)
        return self._model(**arguments)

    def _padded(self, sequences: Sequences, filler: int) -> Tensor:
        """[sequences, the longest one's length]"""
        longest = max(map(len, sequences))
        rows = [[*each, *[filler] * (longest - len(each))] for each in sequences]
        return torch.tensor(rows, device=self._model.device)
