"""Compiles the kernels of one `Layout`, when a model needs them. That takes a few seconds, once."""

import hashlib
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from slotwise_kernels.cpu import records as r
from slotwise_kernels.cpu.compile_cache import compile_cached
from slotwise_kernels.cpu.integer_tile import TILE_SUMS
from slotwise_kernels.cpu.llvm import I64
from slotwise_kernels.cpu.published_layout import Layout
from slotwise_kernels.cpu.published_tile import emit_row, emit_tile
from slotwise_kernels.cpu.source_key import source_key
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
    if layout not in _compiled:
        codegen = cpu_target.target_context.codegen()
        variant = repr((layout, codegen.magic_tuple(), numba.__version__))
        name = "published_" + hashlib.sha256(variant.encode()).hexdigest()[:16]
        with global_compiler_lock:
            library = compile_cached(source_key(__name__), partial(_load_or_compile, codegen, layout, name))
            addresses = {
                field: library.get_pointer_to_function(f"{name}_{field}")
                for field in emitters(layout, host())
            }
        _compiled[layout] = library, r.make(r.TILES, most_rows=_most_rows(host()), **addresses)
    return r.address_of(_compiled[layout][1])


def _load_or_compile(codegen: Any, layout: Layout, name: str, cache: bool) -> Any:
    """The machine code is kept as Numba keeps its own, so that the cache's checksums cover it."""
    path = Path(numba.config.CACHE_DIR) / f"{name}.nbc"
    if cache and path.exists():
        return codegen.unserialize_library(pickle.loads(path.read_bytes()))
    library = codegen.create_library(name)
    library.enable_object_caching()
    module = library.create_ir_module(name)
    for field, emit in emitters(layout, host()).items():
        function = ir.Function(module, _SIGNATURE, f"{name}_{field}")
        builder = ir.IRBuilder(function.append_basic_block())
        emit(builder, *function.args)
        builder.ret_void()
    library.add_ir_module(module)
    if cache:
        path.write_bytes(pickle.dumps(library.serialize_using_object_code()))
    return library
