"""Plain prompts: text, token ids, a mixture of both, or a batch of those."""

from collections.abc import Iterator
from typing import Any

from model_runtime.context import resolve_context
from model_runtime.request import InvalidRequest
from serve_app.config.fields import mistyped
from serve_app.generation.draft import Draft, Prompt
from serve_app.generation.tokenizing import Codec, collect, encode_slices
from serve_app.generation.truncation import truncate_plain

MAX_MIXED_STRINGS = 4096  # each costs a call to the tokenizer


def read_prompts(draft: Draft, param: str) -> list[Prompt]:
    given = draft.body.require(param, object)
    is_batch = isinstance(given, list) and bool(given) and all(isinstance(item, str | list) for item in given)
    batch = given if isinstance(given, list) and is_batch else [given]
    draft.check_batch(len(batch))
    return [_read_prompt(draft, item, param) for item in batch]


def encode_mixed(codec: Codec, content: Any, param: str, add_special: bool) -> Iterator[list[int]]:
    """As in llama.cpp, a beginning-of-text token is added only before text, never before ids."""
    if not isinstance(content, str | list):
        raise mistyped(param, "text or a list of token ids", content)
    parts: list[Any] = [content] if isinstance(content, str) else content
    strings = [index for index, part in enumerate(parts) if isinstance(part, str)]
    if len(strings) > MAX_MIXED_STRINGS:
        raise InvalidRequest(f"`{param}` may mix at most {MAX_MIXED_STRINGS} strings with its ids.", param)
    start = 0
    for index in [*strings, len(parts)]:
        if ids := parts[start:index]:
            codec.check_ids(ids, param)
            yield ids
        if index < len(parts):
            yield from encode_slices(codec.backend, parts[index], add_special and index == 0)
        start = index + 1


def _read_prompt(draft: Draft, content: Any, param: str) -> Prompt:
    codec = draft.text.codec
    pieces = encode_mixed(codec, content, param, add_special=True)
    may_truncate = draft.settings.truncation == "auto"
    tokens = [token for piece in pieces for token in piece] if may_truncate else collect(pieces, draft.n_ctx)
    if tokens is None or (len(tokens) > draft.n_ctx and not may_truncate):
        raise draft.too_long(param, len(tokens) if tokens else None)
    if len(tokens) > draft.n_ctx:
        kept = truncate_plain(tokens, resolve_context(draft.settings, draft.window, len(tokens))[0])
        return Prompt(kept, truncated_tokens=len(tokens) - len(kept))

    if not tokens:
        # Empty text asks for the start of a document.
        start = codec.vocabulary.pretrained.bos_token_id
        start = min(codec.vocabulary.eos_ids, default=None) if start is None else start
        if content != "" or start is None:
            raise InvalidRequest(f"`{param}` holds no tokens.", param)
        tokens = [start]
    return Prompt(tokens, content if isinstance(content, str) else None)
