"""A model's tokenizer, chat template and end tokens. With a tokenizer.json, PyTorch is not imported."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import is_gguf
from model_runtime.models.files import as_start_error, gguf_paths, read_json
from model_runtime.models.remembered import key_of, remembered

# Checkpoints often list only the end of a text, and then a chat would run on past the end of its turn.
_END_TOKENS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<turn|>",
    "<|tool_response>",
    "<|observation|>",
    "<|return|>",
    "<|call|>",
)
_GGUF_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    **{name: name for name in ("top_k", "top_p", "min_p")},
}


@dataclass(frozen=True, slots=True)
class ModelTokenizer:
    pretrained: Any  # transformers' tokenizer, with the chat template
    eos_ids: frozenset[int]
    vocab_size: int  # rows of logits, which may be more than the tokens
    generation_defaults: dict[str, Any]  # generation_config.json


@dataclass(frozen=True, slots=True)
class _Bare:
    """The one part of transformers' tokenizer that a replica uses."""

    backend_tokenizer: Any


def read_chat_template(file: Path | str | None) -> str | None:
    if file is None:
        return None
    with as_start_error(f"cannot read the chat template {file}"):
        return Path(file).read_text(encoding="utf-8-sig")


def load_tokenizer(path: Path, chat_template: str | None = None) -> ModelTokenizer:
    """`path` is from `checkpoint.resolve`. The end markers of `chat_template` count beside the model's."""
    with as_start_error(f"cannot load the tokenizer of {path}"):
        if is_gguf(path):
            return _load_from_gguf(path)
        pretrained = read_pretrained(path)
        # Where a model has a processor, older checkpoints keep the template that knows pictures with that.
        if own := read_json(path / "chat_template.json", required=False).get("chat_template"):
            pretrained.chat_template = (
                pretrained.chat_template if (path / "chat_template.jinja").exists() else own
            )
        config = read_json(path / "config.json")
        defaults = read_json(path / "generation_config.json", required=False)
        text_config = config.get("text_config") or config
        vocab_size = text_config.get("vocab_size") or _default_vocab_size(config)
        declared = [defaults.get("eos_token_id"), config.get("eos_token_id"), text_config.get("eos_token_id")]
        return _complete(pretrained, declared, vocab_size, defaults, chat_template)


def load_bare_tokenizer(path: Path, chat_template: str | None = None) -> ModelTokenizer:
    """Like `load_tokenizer`, but it cannot render a chat, and a later start needs no transformers."""

    def load() -> ModelTokenizer:
        whole = load_tokenizer(path, chat_template)
        return replace(whole, pretrained=_Bare(whole.pretrained.backend_tokenizer))

    with as_start_error(f"cannot load the tokenizer of {path}"):
        key = key_of(gguf_paths(path) if is_gguf(path) else sorted(filter(Path.is_file, path.iterdir())))
    return remembered(key and f"tokenizer {key} {chat_template!r}", load)


def read_pretrained(folder: Path) -> Any:
    import transformers

    # AutoTokenizer imports PyTorch, so it only converts the older files when there is no tokenizer.json.
    whole = (folder / "tokenizer.json").exists()
    reader = transformers.TokenizersBackend if whole else transformers.AutoTokenizer
    # A SentencePiece file does not say that prompts begin with BOS, but its models all expect that.
    is_bare = not whole and not (folder / "tokenizer_config.json").exists()
    options = {"add_bos_token": True} if is_bare and (folder / "tokenizer.model").exists() else {}
    pretrained = reader.from_pretrained(folder, local_files_only=True, trust_remote_code=False, **options)
    if not hasattr(pretrained, "backend_tokenizer"):
        raise StartError(f"{folder} has no tokenizer.json, and none can be made from its files")
    # Some files keep these from training, and would cut or pad every prompt.
    pretrained.backend_tokenizer.no_truncation()
    pretrained.backend_tokenizer.no_padding()
    return pretrained


def _load_from_gguf(path: Path) -> ModelTokenizer:
    from model_runtime.models.gguf.file import read_gguf
    from model_runtime.models.gguf.tokenizer import gguf_tokenizer

    file = read_gguf(path)
    declared = [file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eot", "eom")]
    pretrained = gguf_tokenizer(file.metadata)
    # The format has no list of end tokens, so llama.cpp knows them by name, whatever the template.
    added = pretrained.get_added_vocab()
    declared += map(added.get, _end_tokens(added))
    defaults = {
        name: round(file.metadata[f"general.sampling.{key}"], 6)  # stored as float32
        for key, name in _GGUF_SAMPLING.items()
        if f"general.sampling.{key}" in file.metadata
    }
    vocab_size = file.tensors["token_embd.weight"].shape[0]
    return _complete(pretrained, declared, vocab_size, defaults)


def _end_tokens(added: dict[str, int]) -> list[str]:
    """In Harmony, which ends a turn with <|return|>, <|end|> only ends one of the turn's messages."""
    return [
        name for name in _END_TOKENS if name in added and not (name == "<|end|>" and "<|return|>" in added)
    ]


def _default_vocab_size(config: dict[str, Any]) -> int:
    from transformers import AutoConfig

    return int(AutoConfig.for_model(**config).get_text_config().vocab_size)


def _complete(
    pretrained: Any,
    declared: list[Any],
    vocab_size: int,
    defaults: dict[str, Any],
    chat_template: str | None = None,
) -> ModelTokenizer:
    ends = {pretrained.eos_token_id}
    for entry in declared:
        ends.update(entry if isinstance(entry, list) else [entry])
    templates = f"{pretrained.chat_template or ''}\n{chat_template or ''}"
    added = pretrained.get_added_vocab()
    ends.update(added[name] for name in _end_tokens(added) if name in templates)
    eos_ids = frozenset(token for token in ends if token is not None and 0 <= token < vocab_size)
    return ModelTokenizer(pretrained, eos_ids, vocab_size, defaults)
