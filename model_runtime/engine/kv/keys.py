"""The hashes under which the prefix cache holds a sequence's blocks and states."""

import sys
from array import array
from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

from model_runtime.context import ContextPolicy
from model_runtime.request import GenerationRequest, Picture, Share
from slotwise_kernels.batch import BLOCK_TOKENS

if TYPE_CHECKING:
    from _hashlib import HASH

_STRIDE = 32  # blocks from one saved state of the hash to the next


def cache_root(request: GenerationRequest, adapter_digest: str) -> bytes:
    """A hash of what a block's key depends on besides tokens. The model is implied by the pool."""
    context = request.context
    scope = (request.share.tenant, request.settings.cache_salt, request.adapter, adapter_digest)
    return sha256(ascii((*scope, context.group, context.neighbours)).encode()).digest()


class BlockKeys:
    """A block's key is a hash of all tokens and pictures up to its end. It is computed when asked for."""

    def __init__(
        self,
        policy: ContextPolicy,
        tokens: "array[int]",
        root: bytes,
        owner: Share,
        pictures: Sequence[Picture] = (),
    ) -> None:
        """`tokens` is shared with the sequence, which only appends to it."""
        self.owner, self._tokens = owner, tokens
        # Later blocks depend on the shifts. Only a prompt that is read through those can use them.
        self.unshifted_blocks = policy.n_ctx // BLOCK_TOKENS
        self.shareable_blocks = sys.maxsize if policy.long_prompts else self.unshifted_blocks
        # It is shorter than a block's bytes, so it cannot be mistaken for tokens.
        self._shift = ascii((policy.n_ctx, policy.n_keep, policy.n_discard)).encode()
        # What a picture's tokens see of each other depends on the shifts that cut it. No token is 0xFFFFFFFF.
        self._marks = [
            (
                each.start,
                b"\xff" * 4 + each.digest + b"%d" % each.start + self._shift * (each.end > policy.n_ctx),
            )
            for each in pictures
        ]
        self._hashes = [sha256(root)]  # of the tokens before each stride
        self._keys: dict[int, bytes] = {}  # by block number

    @property
    def num_tokens(self) -> int:
        return len(self._tokens)

    def __getitem__(self, number: int) -> bytes:
        if (key := self._keys.get(number)) is None:
            while len(self._hashes) <= number // _STRIDE:
                self._hashes.append(self._hash(len(self._hashes) - 1, len(self._hashes) * _STRIDE))
            state = self._hash(number // _STRIDE, number + 1)
            if number >= self.unshifted_blocks:
                state.update(self._shift)
            key = self._keys[number] = state.digest()
        return key

    def _hash(self, stride: int, num_blocks: int) -> "HASH":
        state = self._hashes[stride].copy()
        start, end = stride * _STRIDE * BLOCK_TOKENS, num_blocks * BLOCK_TOKENS
        state.update(self._tokens[start:end])
        for position, mark in self._marks:
            if start <= position < end:
                state.update(mark)
        return state
