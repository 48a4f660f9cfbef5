"""Evens out the differences between the Triton releases that we support."""

import os
from typing import Any

import triton


def even_out() -> None:
    # 3.9 fuses multiplications with additions as earlier releases do, but warns that 3.10 will not.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    release = tuple(int(part) for part in triton.__version__.split(".")[:2])
    if triton.knobs.runtime.interpret and release < (3, 9):
        _mend_loop_bounds()


def _mend_loop_bounds() -> None:
    """The interpreter calls int() on an array of one element, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
