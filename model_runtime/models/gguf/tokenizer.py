"""A tokenizer from a GGUF file's metadata alone, splitting text as llama.cpp does."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from model_runtime.errors import StartError
from model_runtime.models.gguf.splits import ADDS_BOS, SPLITS, WHOLE_WORDS, split_of_old_file

Merges = list[tuple[str, str]]


def gguf_tokenizer(metadata: Mapping[str, Any]) -> Any:
    """transformers' tokenizer, with the file's chat template."""
    from transformers import TokenizersBackend

    architecture = metadata["general.architecture"]
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, tokens = metadata["tokenizer.ggml.model"], list(metadata["tokenizer.ggml.tokens"])
    types = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    while types[len(tokens) - 1] == TokenType.UNUSED:  # placeholders for the embedding's spare rows
        tokens.pop()
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if kind == "gpt2":
        split = keys.get("pre", "default")
        split = split_of_old_file(vocabulary) if split == "default" else split
        tokenizer, adds_bos = _byte_level(vocabulary, keys["merges"], split), split in ADDS_BOS
    elif kind == "llama":
        merges = _merges_by_score(vocabulary, types, keys["scores"])
        tokenizer, adds_bos = _sentence_piece(vocabulary, types, merges, keys), True
    elif kind == "gemma4":
        tokenizer, adds_bos = _sentence_piece(vocabulary, types, _pairs(keys["merges"]), keys), True
        keys["add_bos_token"] = True  # the first files say otherwise, wrongly
    else:
        raise StartError(f"tokenizer.ggml.model {kind!r} is not supported; these are: gpt2, llama, gemma4")

    # Phi-3's special tokens strip the white space after them. GGUF has no field for that.
    swallows = architecture == "phi3" and kind == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=token_type != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=swallows and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, token_type in zip(tokens, types, strict=False)
            if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    named = {
        f"{name}_token": tokens[number]
        for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items()
        if 0 <= (number := keys.get(f"{key}_token_id", -1)) < len(tokens)
    }
    before = ["bos_token"] if keys.get("add_bos_token", adds_bos) and "bos_token" in named else []
    after = ["eos_token"] if keys.get("add_eos_token") and "eos_token" in named else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {"id": name, "ids": [vocabulary[named[name]]], "tokens": [named[name]]} for name in before + after
        ],
    )
    return TokenizersBackend(tokenizer_object=tokenizer, chat_template=_templates(metadata), **named)


def _byte_level(vocabulary: dict[str, int], merges: Sequence[str], split: str) -> Any:
    if split not in SPLITS:
        raise StartError(f"tokenizer.ggml.pre {split!r} is not supported; these are: {', '.join(SPLITS)}")
    tokenizer = Tokenizer(BPE(vocabulary, _pairs(merges), ignore_merges=split in WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[split]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pairs(merges: Sequence[str]) -> Merges:
    return [merge.partition(" ")[::2] for merge in merges]


def _merges_by_score(vocabulary: dict[str, int], types: Sequence[int], scores: Sequence[float]) -> Merges:
    """SentencePiece joins the neighbours whose union scores best; so each split of a piece is a merge."""
    pieces = [piece for piece, number in vocabulary.items() if types[number] == TokenType.NORMAL]
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _sentence_piece(
    vocabulary: dict[str, int], types: Sequence[int], merges: Merges, keys: Mapping[str, Any]
) -> Any:
    unknown = next(
        (piece for piece, number in vocabulary.items() if types[number] == TokenType.UNKNOWN), None
    )
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    default: str | None = metadata.get("tokenizer.chat_template")
    for_tools = metadata.get("tokenizer.chat_template.tool_use")
    return {"default": default, "tool_use": for_tools} if default and for_tools else default
