"""The hashes under which the prefix cache holds a sequence's blocks and states."""

from array import array
from hashlib import sha256

from model_runtime.context import ContextPolicy
from model_runtime.request import GenerationRequest
from slotwise_kernels.batch import BLOCK_TOKENS


def cache_root(request: GenerationRequest, adapter_digest: str) -> bytes:
    """A hash of what a block's key depends on besides tokens. The model is implied by the pool."""
    context = request.context
    scope = (request.share.tenant, request.settings.cache_salt, request.adapter, adapter_digest)
    return sha256(ascii((*scope, context.group, context.neighbours)).encode()).digest()


class BlockKeys:
    """A block's key is a hash of the key before it and its own tokens, so it covers the whole history."""

    def __init__(self, policy: ContextPolicy, tokens: "array[int]", root: bytes) -> None:
        """`tokens` is shared with the sequence, which only appends to it."""
        self._policy, self._tokens, self._root = policy, tokens, root
        # Later blocks depend on the shifts, and are of use to no other request.
        self.unshifted_blocks = policy.n_ctx // BLOCK_TOKENS
        self._keys: list[bytes] = []  # by block number, as far as they have been needed

    def __getitem__(self, number: int) -> bytes:
        keys, policy = self._keys, self._policy
        while len(keys) <= number:
            start = len(keys) * BLOCK_TOKENS
            content = self._tokens[start : start + BLOCK_TOKENS].tobytes()
            if len(keys) == self.unshifted_blocks:
                content += ascii((policy.n_ctx, policy.n_keep, policy.n_discard)).encode()
            keys.append(sha256((keys[-1] if keys else self._root) + content).digest())
        return keys[number]
