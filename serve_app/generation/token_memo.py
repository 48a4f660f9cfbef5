"""Remembers the tokens of slices of text, so that each turn of a long conversation tokenizes only its end."""

import threading
from array import array
from collections.abc import Callable
from functools import partial
from hashlib import sha256

from model_runtime.engine.kv.fair_lru import FairLru
from model_runtime.request import Share

MAX_TOKENS = 16 * 2**20  # for each model, at 4 bytes each
_ENTRY_TOKENS = 128  # what an entry's own objects take

Memo = Callable[[object, str, Callable[[str], list[int]]], list[int]]
"""Given a tokenizer, a slice and the function that encodes it."""


class TokenMemo:
    """Any thread may use it.

    It has the prompt cache's scopes, or timing would tell of another tenant's text.
    """

    def __init__(self) -> None:
        self._lock, self._order = threading.Lock(), FairLru[bytes]()
        self._tokens: dict[bytes, array[int]] = {}

    def scoped(self, owner: Share, salt: str) -> Memo:
        return partial(self._encode, owner, ascii((owner.tenant, salt)))

    def _encode(
        self, owner: Share, scope: str, tokenizer: object, text: str, encode: Callable[[str], list[int]]
    ) -> list[int]:
        key = sha256(f"{scope}{id(tokenizer)} {text}".encode()).digest()
        with self._lock:
            if (known := self._tokens.get(key)) is not None:
                self._order.touch(key, owner)
                return known.tolist()
        tokens = encode(text)
        with self._lock:
            if key not in self._tokens:
                self._tokens[key] = array("I", tokens)
                self._order.add(key, owner, len(tokens) + _ENTRY_TOKENS)
            while self._order.size > MAX_TOKENS:
                del self._tokens[self._order.evict()]
        return tokens
