"""Compiles the kernels of one `Layout`, when a model needs them. That takes about a second."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.integer_tile import TILE_SUMS
from slotwise_kernels.cpu.llvm import I64
from slotwise_kernels.cpu.published_layout import Layout
from slotwise_kernels.cpu.published_tile import emit_row, emit_tile
from slotwise_kernels.cpu.target import Target, host

_SIGNATURE = ir.FunctionType(ir.VoidType(), [I64] * 5)
_compiled: dict[Layout, tuple[Any, NDArray[np.void]]] = {}  # the machine code, and its TILES record


def emitters(layout: Layout, target: Target) -> dict[str, Callable[..., None]]:
    """By the fields of `records.TILES`. Each takes a builder and five integers."""

    def tile(rows: int, panels: int, builder: Any, *values: Any) -> None:
        emit_tile(builder, target, layout, rows, panels, *values)

    heights = {"one": 1, "two": 2, "three": 3, "four": 4, "tallest": _most_rows(target)}
    return {
        **{name: partial(tile, rows, 1) for name, rows in heights.items()},
        "stream": partial(tile, 1, TILE_SUMS),
        "row": lambda builder, *values: emit_row(builder, target, layout, *values),
    }


def _most_rows(target: Target) -> int:
    """AVX-512's registers hold the sums of twice as many rows, which then share the unpacking."""
    return 2 * TILE_SUMS if target.integer_path.startswith("avx512") else TILE_SUMS


def tiles_address(layout: Layout) -> int:
    """Of a TILES record, which lasts as long as the process."""
    with global_compiler_lock:
        if layout not in _compiled:
            _compiled[layout] = _compile(layout, f"published_{len(_compiled)}")
    return r.address_of(_compiled[layout][1])


def _compile(layout: Layout, name: str) -> tuple[Any, NDArray[np.void]]:
    library = cpu_target.target_context.codegen().create_library(name)
    module, kernels = library.create_ir_module(name), emitters(layout, host())
    for field, emit in kernels.items():
        function = ir.Function(module, _SIGNATURE, f"{name}_{field}")
        builder = ir.IRBuilder(function.append_basic_block())
        emit(builder, *function.args)
        builder.ret_void()
    library.add_ir_module(module)
    addresses = {field: library.get_pointer_to_function(f"{name}_{field}") for field in kernels}
    return library, r.make(r.TILES, most_rows=_most_rows(host()), **addresses)
