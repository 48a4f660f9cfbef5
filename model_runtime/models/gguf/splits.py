"""How a byte-level vocabulary splits text before merging. A GGUF file has only a name for that."""

import logging
from collections.abc import Collection, Mapping, Sequence

logger = logging.getLogger(__name__)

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
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_GPT4O = rf"{_CASED_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# The cased letters that DeepSeek's own list lacks: mostly Armenian, Georgian and mathematical ones.
_NOT_IN_DEEPSEEK = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    f"\\s?[\\p{{Lu}}\\p{{Ll}}\\p{{Lt}}&&[^{_NOT_IN_DEEPSEEK}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _EAST_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_KIMI = r"\p{Han}+|" + _GPT4O.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"[\r\n/]", r"[\r\n]")

# By tokenizer.ggml.pre. The patterns apply in turn.
SPLITS: Mapping[str, Sequence[str]] = {
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt", "gigachat", "mellum", "exaone4"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "exaone"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "solar-open"), (_QWEN2,)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3", "dbrx", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("glm4", "glm5", "chatglm-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("tekken", "pixtral"), (rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)),
    **dict.fromkeys(("gpt-4o", "llama4", "kanana2"), (_GPT4O,)),
    **dict.fromkeys(("deepseek-v3", "hunyuan-dense", "joyai-llm"), _DEEPSEEK_V3),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}"),
    "deepseek-llm": _DEEPSEEK_LLM,
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "kimi-k2": (_KIMI,),
    "qwen35": (_QWEN35,),
}
ADDS_BOS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "tekken", "pixtral")  # unless the file says not
WHOLE_WORDS = (*ADDS_BOS, "glm4", "glm5")  # a word that is in the vocabulary skips the merges

# The vocabularies in use before files named their split: a token that marks each, and its least size.
_OLD_VOCABULARIES = (
    ("<|begin_of_text|>", 0, "llama-bpe"),
    ("<\uff5cbegin\u2581of\u2581sentence\uff5c>", 100_000, "deepseek-llm"),
    ("<\uff5cbegin\u2581of\u2581sentence\uff5c>", 0, "deepseek-coder"),
    ("<|endoftext|>", 100_000, "qwen2"),  # and StableLM 2
    ("<fim_prefix>", 0, "starcoder"),
    ("<|endoftext|>", 0, "gpt-2"),  # and GPT-NeoX, which StableLM 3B has
)


def split_of_old_file(tokens: Collection[str]) -> str:
    for marker, least_size, split in _OLD_VOCABULARIES:
        if marker in tokens and len(tokens) >= least_size:
            return split
    logger.warning(
        "This GGUF file does not say how its text is split, so GPT-2's way is used. "
        "If the answers are poor, convert the model again."
    )
    return "gpt-2"
