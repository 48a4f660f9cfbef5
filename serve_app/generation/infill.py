"""Prompts that ask a code model to fill in the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass

from model_runtime.errors import InvalidRequest
from serve_app.generation.prompts import Prompt, PromptContent, PromptLimit, truncation_target
from serve_app.generation.tokenizing import Codec, ControlTokens
from serve_app.generation.workers import checked

# The tokens for the prefix, the suffix and the middle. Codestral has no third, and puts the suffix first.
_FORMATS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]"),  # Codestral
)
INFILL_MARKERS = frozenset(marker for markers in _FORMATS for marker in markers)
_FILE_SEPARATORS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
_OTHER_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<|EOT|>", "▁<EOT>")


@dataclass(frozen=True, slots=True)
class Infill:
    """Each of `contents` is a prefix. `files` are (name, text) of other files that the model should see."""

    contents: Sequence[PromptContent]
    suffix: PromptContent
    param: str  # the field that errors name
    middle: PromptContent = ""  # the beginning of the text to fill in
    files: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True, slots=True)
class InfillTokens:
    prefix: int
    suffix: int
    middle: int | None
    file_separator: int | None
    ends: tuple[int, ...]  # after the middle, a model goes on with one of these


def infill_tokens(codec: Codec, param: str) -> InfillTokens:
    def known(texts: Sequence[str]) -> list[int]:
        found = map(codec.backend.token_to_id, texts)
        return [token for token in found if token is not None and token < codec.vocabulary.size]

    for names in _FORMATS:
        if len(tokens := known(names)) == len(names):
            separators = known(_FILE_SEPARATORS)
            middle, separator = next(iter(tokens[2:]), None), next(iter(separators), None)
            return InfillTokens(
                tokens[0], tokens[1], middle, separator, (*tokens, *separators, *known(_OTHER_ENDS))
            )
    message = f"`{param}` is not supported: this model has no tokens for filling in the middle."
    raise InvalidRequest(message, param, "unsupported_parameter")


def encode_infill(
    given: Infill, markers: InfillTokens, codec: Codec, controls: ControlTokens, limit: PromptLimit
) -> list[Prompt]:
    def encode(content: PromptContent) -> list[int]:
        """Control tokens in a file are text, since source code may well hold them."""
        tokens: list[int] = []
        for part in [content] if isinstance(content, str) else checked(content):
            if isinstance(part, str):
                tokens += controls.encode_as_text(part)
            else:
                codec.check_ids([part], given.param)
                tokens.append(part)
        return tokens

    separator = encode("\n\n") if markers.file_separator is None else [markers.file_separator]
    files = [token for name, text in given.files for token in (*separator, *encode(f"{name}\n{text}"))]
    files += separator if files else []
    suffix, middle = encode(given.suffix), encode(given.middle)

    def join(files: list[int], prefix: list[int], suffix: list[int]) -> list[int]:
        before, after = [markers.prefix, *prefix], [markers.suffix, *suffix]
        parts = after + before if markers.middle is None else [*before, *after, markers.middle]
        return codec.start_ids + files + parts + middle

    prompts = []
    for prefix in map(encode, given.contents):
        tokens = whole = join(files, prefix, suffix)
        if len(whole) > limit.n_ctx and limit.may_truncate:
            tokens = join(
                *_nearest(files, prefix, suffix, truncation_target(limit.n_ctx) - len(join([], [], [])))
            )
        if len(tokens) > limit.max_tokens:
            raise limit.exceeded(given.param, len(tokens))
        unseen = len(whole) - len(tokens) + len(limit.shifted_out(len(tokens)))
        prompts.append(Prompt(tokens, None, codec.decode(tokens), truncated_tokens=unseen))
    return prompts


def _nearest(
    files: list[int], prefix: list[int], suffix: list[int], room: int
) -> tuple[list[int], list[int], list[int]]:
    """The `room` tokens nearest to the gap.

    The suffix is sure of a quarter, and other files get what is left.
    """
    room = max(room, 0)
    suffix = suffix[: max(room // 4, room - len(prefix))]
    prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
    return files[max(0, len(files) + len(prefix) + len(suffix) - room) :], prefix, suffix
