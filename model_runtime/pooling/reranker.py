"""Cross-encoders, which read a query and a document together and give one score."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from model_runtime.errors import StartError
from model_runtime.models.files import as_start_error, read_json, read_json_value
from model_runtime.models.tokenizer import read_pretrained
from model_runtime.pooling.encoder import Encoder, batches, load_encoder, longest_input
from model_runtime.pooling.inputs import Inputs, PoolingOptions, RefusedInput

_ACTIVATIONS = {"Identity": torch.nn.Identity(), "Sigmoid": torch.nn.Sigmoid(), "Tanh": torch.nn.Tanh()}

_Pair = tuple[list[int], list[int]]  # token ids, and the type of each


class Reranker:
    """An `Embedder` whose vectors have one element, the score. Computes in float32. `embed` blocks."""

    def __init__(self, path: Path, threads: int | None = None, kernels: str = "cpu") -> None:
        with as_start_error(f"cannot load the reranker {path}"):
            self._activation = _ACTIVATIONS[_activation_name(path)]
            model = load_encoder(path, transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING)
            if (labels := model.config.num_labels) != 1:
                raise StartError(f"{path} is a classifier with {labels} labels, and a reranker has one")
            pretrained = read_pretrained(path)
            self._tokenizer = pretrained.backend_tokenizer
            self.max_tokens = longest_input(path, model, pretrained)
            self._encoder = Encoder(model, path, pretrained.pad_token_id or 0, kernels, threads)
            # How the tokenizer frames a pair: runs of (token, type), each of special tokens (None) or of a
            # text.
            probe = self._tokenizer.encode("a", "b")
            entries = zip(probe.special_tokens_mask, probe.ids, probe.type_ids, strict=True)
            self._frame = [
                (bool(special), [each[1:] for each in run])
                for special, run in groupby(entries, lambda e: e[0])
            ]
            if sum(not special for special, _ in self._frame) != 2:
                raise StartError("its tokenizer puts no separator between a query and a document")
            self._room = self.max_tokens - sum(probe.special_tokens_mask)
            self.embed(["a"], PoolingOptions(query="b"))

    @torch.no_grad()
    def embed(self, inputs: Inputs, options: PoolingOptions) -> tuple[NDArray[np.float32], int]:
        """The scores [inputs, 1], and the tokens read."""
        pairs = self._pairs(inputs, options)
        scores = torch.empty(len(pairs), 1)
        for batch in batches([ids for ids, _ in pairs]):
            sequences, types = zip(*(pairs[index] for index in batch), strict=True)
            scores[batch] = self._activation(self._encoder(sequences, types).logits).cpu()
        return scores.numpy(), sum(len(ids) for ids, _ in pairs)

    def count(self, inputs: Inputs, options: PoolingOptions) -> int:
        """The tokens that `embed` would read."""
        return sum(len(ids) for ids, _ in self._pairs(inputs, options))

    def _pairs(self, documents: Inputs, options: PoolingOptions) -> list[_Pair]:
        """Cut here: the tokenizer would also pair up all the pieces that it cuts off the two texts."""
        texts = self._tokenizer.encode_batch_fast([options.query, *documents], add_special_tokens=False)
        query, pairs = texts[0].ids, []
        for index, encoded in enumerate(texts[1:]):
            document = encoded.ids[: options.max_tokens]
            if not options.truncate and (excess := len(query) + len(document) - self._room) > 0:
                complaint = f"and the query are {excess} tokens over this model's {self.max_tokens}."
                raise RefusedInput(index, complaint, "context_length_exceeded")
            pairs.append(self._framed(_cut_longest_first(query, document, self._room)))
        return pairs

    def _framed(self, texts: Sequence[list[int]]) -> _Pair:
        remaining = iter(texts)
        entries: list[tuple[int, ...]] = []
        for is_special, run in self._frame:
            entries += run if is_special else [(token, run[0][1]) for token in next(remaining)]
        return [entry[0] for entry in entries], [entry[1] for entry in entries]


def _cut_longest_first(query: list[int], document: list[int], room: int) -> tuple[list[int], list[int]]:
    """The shorter text keeps up to half of the room, and the longer one the rest."""
    if len(query) <= len(document):
        query = query[: room // 2] if len(query) + len(document) > room else query
        return query, document[: room - len(query)]
    document = document[: room // 2] if len(query) + len(document) > room else document
    return query[: room - len(document)], document


def _activation_name(path: Path) -> str:
    """Each version of sentence-transformers has written it in another place."""
    config = read_json(path / "config.json")
    own = read_json(path / "config_sentence_transformers.json", required=False)
    has_more_stages = (path / "modules.json").exists() and len(read_json_value(path / "modules.json")) > 1
    if has_more_stages or own.get("default_prompt_name"):
        raise StartError("a reranker with a default prompt or further modules is not supported")
    declared = own.get("activation_fn") or config.get("sentence_transformers", {}).get("activation_fn")
    name: str = (declared or config.get("sbert_ce_default_activation_function") or "Sigmoid").rpartition(".")[
        2
    ]
    if name not in _ACTIVATIONS:
        raise StartError(f"the activation function {name} is not supported")
    return name
