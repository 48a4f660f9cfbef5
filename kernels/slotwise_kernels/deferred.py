"""PyTorch, imported only when one of its names is first used.

The import takes seconds and hundreds of megabytes, and a CPU replica whose packed weights are in the cache
never needs it. The modules that such a replica imports take `torch` from here, and use it only in functions.
`Tensor` is for annotations alone.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:

    class _Deferred:
        def __getattr__(self, name: str) -> Any:
            return getattr(import_module("torch"), name)

    torch, Tensor = _Deferred(), Any

__all__ = ["Tensor", "torch"]
