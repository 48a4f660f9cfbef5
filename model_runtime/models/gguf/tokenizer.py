"""A tokenizer from a GGUF file's metadata alone, splitting text as llama.cpp does."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from model_runtime.errors import StartError

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# A file only names how its text is split before merging (tokenizer.ggml.pre). These patterns apply in turn.
_SPLITS: Mapping[str, Sequence[str]] = {
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_QWEN2,)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "dbrx", "smaug-bpe"), (_LLAMA3,)),
    "tekken": (rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",),
    "gpt-4o": (rf"{_CASED_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",),
}
# With these, a word that is in the vocabulary skips the merges, and BOS is added by default.
_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "tekken")
_SPLIT_OF_OLD_FILES = {"gptneox": "gpt-2", "phi2": "gpt-2", "qwen2": "qwen2"}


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
        split = _SPLIT_OF_OLD_FILES.get(architecture, split) if split == "default" else split
        tokenizer, adds_bos = _byte_level(vocabulary, keys["merges"], split), split in _WHOLE_WORDS
    elif kind == "llama":
        tokenizer, adds_bos = _sentence_piece(vocabulary, types, keys), True
    else:
        raise StartError(f"tokenizer.ggml.model {kind!r} is not supported; these are: gpt2, llama")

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
    if split not in _SPLITS:
        raise StartError(f"tokenizer.ggml.pre {split!r} is not supported; these are: {', '.join(_SPLITS)}")
    pairs = [merge.partition(" ")[::2] for merge in merges]
    tokenizer = Tokenizer(BPE(vocabulary, pairs, ignore_merges=split in _WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(vocabulary: dict[str, int], types: Sequence[int], keys: Mapping[str, Any]) -> Any:
    """SentencePiece joins the neighbours whose union scores best; so each split of a piece is a merge."""
    scores = keys["scores"]
    pieces = [piece for piece, number in vocabulary.items() if types[number] == TokenType.NORMAL]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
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
