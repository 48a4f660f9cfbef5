"""The key under which a module's machine code is cached. Finding it does not import Numba."""

import ast
import hashlib
import sys
from importlib.util import resolve_name
from pathlib import Path

_STORAGE = (__name__, "slotwise_kernels.cpu.compile_cache")  # how code is stored does not change the code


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
        for node in ast.walk(ast.parse(sources[name])):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):  # each name may be a submodule
                parent = ".".join(path.relative_to(root).parent.parts)
                origin = resolve_name("." * node.level + (node.module or ""), parent)
                names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
