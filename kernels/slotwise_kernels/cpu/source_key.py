"""The key under which a module's machine code is cached. Finding it does not import Numba."""

import hashlib
import re
import sys
from importlib.util import resolve_name
from pathlib import Path

_STORAGE = (__name__, "slotwise_kernels.cpu.compile_cache")  # how code is stored does not change the code
# Parsing the files would add half a second to each start. A word that names no module is passed over.
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*|.*)", re.MULTILINE)


def source_key(module: str) -> str:
    """A hash of a module's source and of all that it imports from its own package, directly or not.

    Numba notices changes to a function's own file only, and would serve stale callees and constants.
    """
    package = module.partition(".")[0]
    root = Path(sys.modules[package].__path__[0]).parent
    sources: dict[str, bytes] = {}
    names = [module]
    while names:
        name = names.pop()
        stem = root.joinpath(*name.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if name in _STORAGE:
            continue
        if name in sources or name.partition(".")[0] != package or not path.exists():
            continue
        sources[name] = path.read_bytes()
        for origin, imported in _IMPORT.findall(sources[name].decode()):
            words = re.findall(r"\w[\w.]*", imported)
            if origin:  # each name may be a submodule
                origin = resolve_name(origin, ".".join(path.relative_to(root).parent.parts))
                words = [origin, *(f"{origin}.{word}" for word in words)]
            names += words
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
