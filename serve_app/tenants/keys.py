"""API keys. Only their hashes are stored."""

import hashlib
import re
import secrets

HASH_PREFIX = "sha256:"


def new_key() -> str:
    """256 random bits, so a fast hash without salt is enough."""
    return "sw-" + secrets.token_urlsafe(32)


def hash_key(key: str) -> str:
    return HASH_PREFIX + hashlib.sha256(key.encode(errors="replace")).hexdigest()


def as_hash(key_or_hash: str) -> str:
    """Hash a key, unless it is a hash already: `--api-key` takes either."""
    return key_or_hash.lower() if key_or_hash.startswith(HASH_PREFIX) else hash_key(key_or_hash)


def key_id(key_hash: str) -> str:
    """A key's public name, for records and routes. It follows from the hash, so a file need not state it."""
    return "key_" + hashlib.sha256(key_hash.encode()).hexdigest()[:16]


def is_key_id(text: str) -> bool:
    return bool(re.fullmatch("key_[0-9a-f]{16}", text))
