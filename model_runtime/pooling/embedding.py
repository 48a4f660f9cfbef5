"""Sentence-transformers checkpoints, run on transformers: an encoder, a pooling, then optional heads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from model_runtime.errors import InvalidRequest, StartError
from model_runtime.models.files import as_start_error, read_json, read_json_value
from model_runtime.models.safetensors_source import SafetensorsSource
from model_runtime.models.tokenizer import read_pretrained

_BATCH_TOKENS = 4096  # padding included
Stage = Callable[[Tensor], Tensor]

# From [tokens, hidden] to [hidden], by the mode's name and its older flag, in the order of concatenation.
_POOLINGS: Mapping[str, tuple[str, Stage]] = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.amax(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "weightedmean": (
        "weightedmean_tokens",
        lambda x: functional.normalize(x.new_ones(len(x)).cumsum(0), 1, 0) @ x,
    ),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}
_DENSE_ACTIVATIONS: Mapping[str, Stage] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
}
_ENCODER_OPTIONS = (
    "max_seq_length",
    "do_lower_case",
    "modality_config",
    "module_output_name",
    "unpad_inputs",
)


class EmbeddingModel:
    """Computes in float32, on the CPU unless told otherwise. `embed` blocks."""

    def __init__(self, path: Path, threads: int | None = None, device: str = "cpu") -> None:
        if threads:
            torch.set_num_threads(threads)
        with as_start_error(f"cannot load the embedding model {path}"):
            modules = _modules(path)
            settings = read_json(path / "sentence_bert_config.json", required=False)
            _refuse_options(settings, _ENCODER_OPTIONS, transformer_task="feature-extraction")
            self._encoder = _load_encoder(path).to(device)
            pretrained = read_pretrained(path)
            self._tokenizer, self._pad_id = pretrained.backend_tokenizer, pretrained.pad_token_id or 0
            self._lower_case = bool(settings.get("do_lower_case"))
            self._prompt = _default_prompt(path)
            self._poolings = _poolings(read_json(modules[1][1] / "config.json"), self._prompt)
            self._heads = [_dense(folder) if kind == "Dense" else _normalize for kind, folder in modules[2:]]
            positions = getattr(self._encoder.config, "max_position_embeddings", pretrained.model_max_length)
            self.max_tokens: int = settings.get("max_seq_length") or min(
                positions, pretrained.model_max_length
            )
            self.dimensions: int = self._encode([[self._pad_id]]).shape[1]

    def embed(
        self, inputs: Sequence[str | Sequence[int]], dimensions: int | None = None
    ) -> tuple[NDArray[np.float32], int]:
        """The vectors [inputs, dimensions], and the tokens read. Token ids are taken as they are."""
        if dimensions is not None and not 0 < dimensions <= self.dimensions:
            raise InvalidRequest(f"dimensions must be between 1 and {self.dimensions}", param="dimensions")
        sequences = [self._tokenize(entry) for entry in inputs]
        vectors = torch.empty(len(sequences), self.dimensions)
        for batch in _batches(sequences):
            vectors[batch] = self._encode([sequences[index] for index in batch])
        if dimensions is not None and dimensions < self.dimensions:
            vectors = vectors[:, :dimensions]
            if self._heads and self._heads[-1] is _normalize:
                vectors = _normalize(vectors)
        return vectors.contiguous().numpy(), sum(map(len, sequences))

    def count(self, inputs: Sequence[str | Sequence[int]]) -> int:
        """The tokens that `embed` would read."""
        return sum(len(self._tokenize(entry)) for entry in inputs)

    def _tokenize(self, entry: str | Sequence[int]) -> Sequence[int]:
        if isinstance(entry, str):
            text = self._prompt + entry
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InvalidRequest("an input is not valid Unicode", param="input") from None
            # Unlike `encode`, this lets other threads run meanwhile.
            tokens: Sequence[int] = self._tokenizer.encode_batch(
                [text.lower() if self._lower_case else text]
            )[0].ids
        else:
            tokens = entry
        if not tokens:
            raise InvalidRequest("an input is empty", param="input")
        if len(tokens) > self.max_tokens:
            message = f"an input has {len(tokens)} tokens, and this model reads at most {self.max_tokens}"
            raise InvalidRequest(message, param="input", code="context_length_exceeded")
        known = self._encoder.get_input_embeddings().num_embeddings
        if min(tokens) < 0 or max(tokens) >= known:
            raise InvalidRequest(f"an input has a token id outside 0 to {known - 1}", param="input")
        return tokens

    @torch.no_grad()
    def _encode(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        lengths, device = [len(sequence) for sequence in sequences], self._encoder.device
        padded = [[*sequence, *[self._pad_id] * (max(lengths) - len(sequence))] for sequence in sequences]
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        output = self._encoder(
            input_ids=torch.tensor(padded, device=device), attention_mask=mask.long().to(device)
        )
        states = (rows[:length] for rows, length in zip(output.last_hidden_state, lengths, strict=True))
        vectors = torch.stack([torch.cat([pool(rows) for pool in self._poolings]) for rows in states]).cpu()
        for head in self._heads:
            vectors = head(vectors)
        return vectors


def _batches(sequences: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Indices, grouped by length so that little is padded."""
    batch: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
        if batch and (len(batch) + 1) * len(sequences[index]) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _modules(path: Path) -> list[tuple[str, Path]]:
    """The kind and folder of each stage in modules.json. Its class names are never imported."""
    modules = []
    for number, module in enumerate(read_json_value(path / "modules.json")):
        kind = module["type"].rpartition(".")[2]
        allowed = [("Transformer",), ("Pooling",), ("Dense", "Normalize")][min(number, 2)]
        if kind not in allowed or not module["type"].startswith("sentence_transformers."):
            raise StartError(f"the module {module['type']} is not supported; expected {' or '.join(allowed)}")
        modules.append((kind, path / module["path"]))
    if len(modules) < 2 or modules[0][1] != path:
        raise StartError("modules.json must list a Transformer in the model's own folder, then a Pooling")
    return modules


def _refuse_options(settings: Mapping[str, Any], understood: Sequence[str], **expected: str) -> None:
    for option, value in settings.items():
        if value and option not in understood and value != expected.get(option):
            raise StartError(f"the option {option} of this embedding model is not supported")


def _load_encoder(path: Path) -> Any:
    settings = read_json(path / "config.json")
    if "AutoModel" in settings.get("auto_map", {}):
        raise StartError("this embedding model needs code of its own (auto_map), which is never run")
    for option in ("is_encoder_decoder", "quantization_config", "transformers_weights"):
        if settings.get(option):
            raise StartError(f"the option {option} of this embedding model is not supported")
    if (path / "adapter_config.json").exists():
        raise StartError("an embedding model with an adapter is not supported: merge it first")
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    architecture = transformers.MODEL_MAPPING[type(config)]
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


def _default_prompt(path: Path) -> str:
    settings = read_json(path / "config_sentence_transformers.json", required=False)
    if settings.get("truncate_dim"):
        raise StartError("the option truncate_dim is not supported; requests may set `dimensions`")
    return str(settings["prompts"][name]) if (name := settings.get("default_prompt_name")) else ""


def _poolings(settings: Mapping[str, Any], prompt: str) -> list[Stage]:
    if prompt and settings.get("include_prompt") is False:
        raise StartError("include_prompt: false is not supported together with a default prompt")
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{flag}")]
    modes = settings.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - _POOLINGS.keys():
        raise StartError(f"the pooling_mode {min(unknown)!r} is not supported")
    return [_POOLINGS[mode][1] for mode in modes]


def _dense(folder: Path) -> Stage:
    settings, pooled = read_json(folder / "config.json"), "sentence_embedding"
    understood = ("in_features", "out_features", "bias", "activation_function")
    _refuse_options(settings, understood, module_input_name=pooled, module_output_name=pooled)
    name = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _DENSE_ACTIVATIONS:
        raise StartError(f"the activation_function {name} is not supported")
    if not (folder / "model.safetensors").exists():
        raise StartError(f"{folder} has no model.safetensors; pickled weights (.bin) are never loaded")
    source = SafetensorsSource([folder / "model.safetensors"])
    weight = source.read("linear.weight").float()
    bias = source.read("linear.bias").float() if "linear.bias" in source.shapes else None
    return lambda x: _DENSE_ACTIVATIONS[name](functional.linear(x, weight, bias))


def _normalize(x: Tensor) -> Tensor:
    return functional.normalize(x, dim=-1)
