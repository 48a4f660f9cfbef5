"""Stage 4: a sweep of tile shapes, warps and stages. A check is one entry of the tile table.

The winners go to `tiles.json` in the report's folder: the kernels' table, with this GPU's entries replaced.
A tile wins by the geometric mean of its times, among those that fit the GPU and spill no register.
"""

import functools
import json
import multiprocessing
import os
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.checks import Check, Options, Row
from benchmarks.gpu_check.compiling import compile_instead_of_launching, stack_bytes
from benchmarks.gpu_check.timing import DEVICE, cublas_flops, graph_seconds, memory_bytes_per_s
from benchmarks.gpu_check.tune_cases import Case, Tile, candidates, cases
from slotwise_kernels.gpu.checked_ops import relative_error
from slotwise_kernels.gpu.language import INTERPRETED
from slotwise_kernels.gpu.tiles import DEFAULTS, ROW_CLASSES, TABLE_PATH, Tiles

_TINY_KEYS = ("product int8 few", "experts bf16 few", "attention 64 decode")
_CUBLAS_KEYS = [f"product bf16 {size}" for size in ROW_CLASSES]  # recorded only if cuBLAS is slower
_TOLERANCE = 2e-2  # against the default tile, which stage 1 holds to the reference
_MOST_COMPILERS = 16


@dataclass
class _Compilers:
    """Processes that fill Triton's cache side by side, since compiling takes far longer than timing."""

    _pool: Pool | None = None

    def usable(self, key: str, tiles: list[Tile]) -> list[Tile]:
        if self._pool is None:
            major, minor = torch.cuda.get_device_capability()
            count = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
            self._pool = multiprocessing.get_context("spawn").Pool(
                count, _start_compiler, (10 * major + minor,)
            )
        most_shared = torch.cuda.get_device_properties().shared_memory_per_block_optin
        needs = self._pool.map(partial(compile_tile, key), tiles, chunksize=1)
        fitting = {
            tile: stack for tile, (shared, stack) in zip(tiles, needs, strict=True) if shared <= most_shared
        }
        return [tile for tile, stack in fitting.items() if not stack or tile == DEFAULTS[key]]


_compiled: dict[str, Any] = {}


def _start_compiler(capability: int) -> None:
    global _compiled
    _compiled = compile_instead_of_launching(capability)


def compile_tile(key: str, tile: Tile) -> tuple[int, int]:
    """In a compiling process: the bytes of shared memory and of stack that the tile needs."""
    _compiled.clear()
    for case in _meta_cases(key):
        case.prepare(_tiles(key, tile))[0]()
    tuned = [
        kernel for kernel in _compiled.values() if kernel.name in ("_product_kernel", "_attention_kernel")
    ]
    return max(kernel.metadata.shared for kernel in tuned), max(map(stack_bytes, tuned))


@functools.cache
def _meta_cases(key: str) -> list[Case]:
    return cases(key, torch.device("meta"), tiny=False)


def checks(options: Options) -> Iterator[Check]:
    compilers = _Compilers()
    for key in _TINY_KEYS if options.tiny else DEFAULTS:
        yield Check(key.replace(" ", "/"), partial(_sweep, key, options, compilers))


def _tiles(key: str, tile: Tile) -> Tiles:
    return Tiles(deterministic=key.endswith("fixed"), tuned={key: tile})


def _sweep(key: str, options: Options, compilers: _Compilers) -> Iterator[Row]:
    tiles = candidates(key)[:2] if options.tiny else compilers.usable(key, candidates(key))
    work, default = cases(key, DEVICE, options.tiny), DEFAULTS[key]
    wanted = [case.prepare(_tiles(key, default))[0]() for case in work]
    seconds: dict[Tile, list[float]] = {}
    for tile in tiles:
        launches = [case.prepare(_tiles(key, tile)) for case in work]
        error = max(relative_error(each[0](), result) for each, result in zip(launches, wanted, strict=True))
        if error > _TOLERANCE:
            yield Row(str(tile), "failed", error, "relative error", note="against the default tile")
            continue
        seconds[tile] = [graph_seconds(*each, calls=4, repeats=3) for each in launches]

    winner = min(seconds, key=lambda tile: statistics.geometric_mean(seconds[tile]))
    cublas_s: list[float] = []
    if key in _CUBLAS_KEYS:
        cublas_s = [graph_seconds(*case.prepare(Tiles()), calls=4, repeats=3) for case in work]
    slower = cublas_s and statistics.geometric_mean(cublas_s) < statistics.geometric_mean(seconds[winner])
    _record(options.folder / TABLE_PATH.name, key, None if slower else winner)
    for index, case in enumerate(work):
        floor_s, limit = max(
            (case.least_bytes / memory_bytes_per_s(), "memory"), (case.flops / cublas_flops(), "cuBLAS")
        )
        best_s, gain = seconds[winner][index], seconds[default][index] / seconds[winner][index]
        note = f"{tuple(winner)}, the best of {len(seconds)}; {gain:.2f} times as fast as the default"
        if cublas_s:
            note += f" and {cublas_s[index] / best_s:.2f} times as fast as cuBLAS"
        yield Row(
            case.name,
            value=best_s * 1e6,
            unit="µs",
            share=floor_s / best_s,
            limit=limit,
            note=note,
            details={str(tuple(tile)): times[index] for tile, times in seconds.items()},
        )


def _record(path: Path, key: str, tile: Tile | None) -> None:
    table = json.loads((path if path.exists() else TABLE_PATH).read_text())
    model, capability = "interpreter", (0, 0)
    if not INTERPRETED:
        model, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    tiles = table.setdefault(model, {"capability": capability, "tiles": {}})["tiles"]
    tiles[key] = tile
    if tile is None:
        del tiles[key]
    text = json.dumps(table, indent=2)
    path.write_text(re.sub(r"\[[^]]*]", lambda numbers: str(json.loads(numbers[0])), text) + "\n")
