"""Keeps facts about a checkpoint in the cache folder, since working them out takes slow imports."""

import contextlib
import hashlib
import pickle
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from model_runtime.models.files import fingerprint
from slotwise_kernels.cpu.cache_folder import cache_root, using
from slotwise_kernels.layers import spec

Fact = TypeVar("Fact")

_FORMAT_VERSION = 1  # a file is the CRC-32 of a pickle, and then that pickle
_SMALLEST_BYTES = 16 << 20  # a smaller model is packed anew at each start, which needs PyTorch anyway


def key_of(paths: Sequence[Path]) -> str | None:
    """For facts about these files. None if they are too small for any to be worth keeping."""
    return fingerprint(paths) if sum(path.stat().st_size for path in paths) >= _SMALLEST_BYTES else None


def remembered(key: str | None, work_out: Callable[[], Fact]) -> Fact:
    """What `work_out()` gave for this key before, or gives now. With no key, nothing is kept.

    The folder also holds our machine code, so a pickle asks for no more trust in it.
    """
    if key is None:
        return work_out()
    name = hashlib.sha256(f"{key} {_code_version()}".encode()).hexdigest()[:24]
    path = cache_root() / "weights" / f"{name}-{_FORMAT_VERSION}.fact"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[4:] and stored[:4] == _checksum(stored[4:]):
            known: Fact = pickle.loads(stored[4:])
            return known
    fact = work_out()
    with contextlib.suppress(OSError), using(path.with_suffix(".lock")):
        data = pickle.dumps(fact)
        path.write_bytes(_checksum(data) + data)
    return fact


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


@cache
def _code_version() -> str:
    """Of all the code that the facts come from."""
    code = hashlib.sha256(repr([version("transformers"), version("tokenizers")]).encode())
    for path in (*sorted(Path(__file__).parent.rglob("*.py")), Path(spec.__file__)):
        code.update(path.read_bytes())
    return code.hexdigest()
