"""Keep Numba's machine code between starts, with checksums.

Numba trusts its cache: a truncated file raises at every start, and a changed byte would run as code.
"""

import json
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from slotwise_kernels.cpu.cache_folder import cache_root, using

logger = logging.getLogger(__name__)


def compile_cached(key: str, compile_function: Callable[[bool], Any]) -> Any:
    """Call `compile_function(cache)`, with the entry `key` as Numba's cache if that can be written."""
    folder, previous = cache_root() / "kernels" / key, numba.config.CACHE_DIR
    manifest = folder / "checksums-1.json"
    try:
        with using(folder / "lock"):
            intact = _remove_damaged(manifest)
            numba.config.CACHE_DIR = str(folder)
            compiled = compile_function(True)
            if (checksums := _checksums(folder)) != intact:
                manifest.write_text(json.dumps(checksums))
            return compiled
    except OSError as error:
        logger.warning(
            "cannot cache compiled kernels (%s); set SLOTWISE_CACHE_DIR to a writable folder", error
        )
    finally:
        numba.config.CACHE_DIR = previous
    return compile_function(False)


def _checksums(folder: Path) -> dict[str, int]:
    """Of Numba's index and code files, by their paths within `folder`."""
    return {str(path.relative_to(folder)): zlib.crc32(path.read_bytes()) for path in folder.rglob("*.nb[ic]")}


def _remove_damaged(manifest: Path) -> dict[str, int]:
    """Delete each file that the manifest does not vouch for. Returns the checksums of the others."""
    try:
        expected = dict(json.loads(manifest.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        expected = {}
    intact = {}
    for name, checksum in _checksums(manifest.parent).items():
        if expected.get(name) == checksum:
            intact[name] = checksum
        else:
            logger.warning("%s is damaged; compiling it again", manifest.parent / name)
            (manifest.parent / name).unlink()
    return intact
