"""Sentence-transformers checkpoints: an encoder, a pooling, then optional heads."""

from collections.abc import Callable, Mapping, Sequence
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
from model_runtime.pooling.bert import has_bert_layers
from model_runtime.pooling.encoder import Encoder, batches, load_encoder, longest_input
from model_runtime.pooling.inputs import IDS_ADVICE, Inputs, PoolingOptions, RefusedInput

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

    def __init__(self, path: Path, threads: int | None = None, kernels: str = "cpu") -> None:
        with as_start_error(f"cannot load the embedding model {path}"):
            modules = _modules(path)
            settings = read_json(path / "sentence_bert_config.json", required=False)
            _refuse_options(settings, _ENCODER_OPTIONS, transformer_task="feature-extraction")
            model = load_encoder(path, transformers.MODEL_MAPPING)
            if has_bert_layers(model.config):
                model.pooler = None  # only a classifier reads its result
            pretrained = read_pretrained(path)
            self._tokenizer, pad_id = pretrained.backend_tokenizer, pretrained.pad_token_id or 0
            self._known_tokens: int = model.get_input_embeddings().num_embeddings
            self._lower_case = bool(settings.get("do_lower_case"))
            self._prompt = _default_prompt(path)
            self._poolings = _poolings(read_json(modules[1][1] / "config.json"), self._prompt)
            self._heads = [_dense(folder) if kind == "Dense" else _normalize for kind, folder in modules[2:]]
            self.max_tokens = longest_input(path, model, pretrained)
            self._encoder = Encoder(model, path, pad_id, kernels, threads)
            probe = self._tokenizer.encode("a")
            text = [place for place, is_special in enumerate(probe.special_tokens_mask) if not is_special]
            ids: list[int] = probe.ids
            self._opening, self._closing = ids[: text[0]], ids[text[-1] + 1 :]
            self.dimensions: int = self._encode([[pad_id]]).shape[1]

    def embed(self, inputs: Inputs, options: PoolingOptions) -> tuple[NDArray[np.float32], int]:
        """The vectors [inputs, dimensions], and the tokens read. Token ids get no special tokens added."""
        dimensions = options.dimensions
        if dimensions is not None and not 0 < dimensions <= self.dimensions:
            raise InvalidRequest(f"dimensions must be between 1 and {self.dimensions}", param="dimensions")
        sequences = [self._tokenize(index, entry, options) for index, entry in enumerate(inputs)]
        vectors = torch.empty(len(sequences), self.dimensions)
        for batch in batches(sequences):
            vectors[batch] = self._encode([sequences[index] for index in batch])
        if dimensions is not None and dimensions < self.dimensions:
            vectors = vectors[:, :dimensions]
            if self._heads and self._heads[-1] is _normalize:
                vectors = _normalize(vectors)
        return vectors.contiguous().numpy(), sum(map(len, sequences))

    def count(self, inputs: Inputs, options: PoolingOptions) -> int:
        """The tokens that `embed` would read."""
        return sum(len(self._tokenize(index, entry, options)) for index, entry in enumerate(inputs))

    def _tokenize(self, index: int, entry: str | Sequence[int], options: PoolingOptions) -> list[int]:
        if isinstance(entry, str):
            text = self._prompt + entry
            # Unlike `encode`, this lets other threads run meanwhile.
            tokens: list[int] = self._tokenizer.encode_batch([text.lower() if self._lower_case else text])[
                0
            ].ids
        else:
            tokens = list(entry)
            self._check_ids(index, tokens, options)
        if not tokens:
            raise RefusedInput(index, "is empty.")
        most = min(options.max_tokens or self.max_tokens, self.max_tokens)
        if len(tokens) > most and (options.truncate or options.max_tokens):
            closing = self._closing if self._is_closed(tokens) else []
            return tokens[: max(most - len(closing), 1)] + closing
        if len(tokens) > most:
            complaint = (
                f'has {len(tokens)} tokens, and this model reads at most {most}. Set `truncation` to "auto".'
            )
            advice = "" if isinstance(entry, str) else f" {IDS_ADVICE}"
            raise RefusedInput(index, complaint + advice, "context_length_exceeded")
        return tokens

    def _check_ids(self, index: int, tokens: list[int], options: PoolingOptions) -> None:
        known = self._known_tokens
        if min(tokens, default=0) < 0 or max(tokens, default=0) >= known:
            raise RefusedInput(index, f"has a token id outside 0 to {known - 1}. {IDS_ADVICE}")
        is_framed = tokens[: len(self._opening)] == self._opening and self._is_closed(tokens)
        if options.needs_frame and not is_framed:
            frame = " … ".join(map(self._spelled, (self._opening, self._closing))).strip()
            complaint = (
                f"lacks this model's special tokens ({frame}), so its ids may be of another vocabulary."
            )
            raise RefusedInput(
                index, f"{complaint} {IDS_ADVICE} If they are this model's, set `check_token_ids` to false."
            )

    def _is_closed(self, tokens: list[int]) -> bool:
        return tokens[len(tokens) - len(self._closing) :] == self._closing

    def _spelled(self, tokens: list[int]) -> str:
        return "".join(map(self._tokenizer.id_to_token, tokens))

    @torch.no_grad()
    def _encode(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        lengths = [len(sequence) for sequence in sequences]
        output = self._encoder(sequences)
        states = (rows[:length] for rows, length in zip(output.last_hidden_state, lengths, strict=True))
        vectors = torch.stack([torch.cat([pool(rows) for pool in self._poolings]) for rows in states]).cpu()
        for head in self._heads:
            vectors = head(vectors)
        return vectors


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
