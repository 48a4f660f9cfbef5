"""Tile shapes, warps and pipeline stages for the products and for attention.

`tiles.json` holds, by GPU model, the winners of `python -m benchmarks.gpu_check --stages tune`. A model
without an entry takes that of another with the same compute capability, or else the defaults below.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from slotwise_kernels.gpu.language import padded_head_dim

TABLE_PATH = Path(__file__).with_name("tiles.json")
# Products are tuned by their number of rows, for a mixture the average of an expert: class -> most rows.
ROW_CLASSES = {"few": 16, "some": 64, "many": 2**31}


class ProductTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    # For few rows. If set, weights are prefetched, and a product with fewer programs splits its inputs.
    # Only a sweep sets it, since that also checks the result on the GPU in question.
    programs: int = 0


class AttentionTile(NamedTuple):
    rows: int  # pairs of a token and a query head
    keys: int
    warps: int
    stages: int  # a tile's address is itself loaded, so each tile in flight takes two
    programs: int  # how many a step may add by splitting long contexts; with 0 it splits none


# These fit the 99 KiB of shared memory of the smallest supported GPUs. "fixed" is for --deterministic.
DEFAULTS: dict[str, tuple[int, ...]] = {
    "product bf16 few": ProductTile(16, 32, 256, 2, 4),
    "product bf16 some": ProductTile(64, 64, 64, 4, 5),
    "product bf16 many": ProductTile(128, 128, 64, 8, 3),
    "product bf16 fixed": ProductTile(64, 64, 64, 4, 5),
    "product int8 few": ProductTile(16, 32, 128, 4, 4),
    "product int8 some": ProductTile(64, 64, 128, 4, 4),
    "product int8 many": ProductTile(64, 128, 128, 8, 3),
    "product int8 fixed": ProductTile(64, 64, 128, 4, 4),
    "experts bf16 few": ProductTile(16, 64, 128, 4, 4),
    "experts bf16 some": ProductTile(64, 128, 64, 4, 4),
    "experts bf16 many": ProductTile(128, 128, 64, 8, 3),
    "experts bf16 fixed": ProductTile(64, 64, 64, 4, 4),
    "experts int8 few": ProductTile(16, 32, 128, 2, 4),
    "experts int8 some": ProductTile(64, 64, 128, 4, 4),
    "experts int8 many": ProductTile(64, 128, 128, 8, 3),
    "experts int8 fixed": ProductTile(64, 64, 128, 4, 4),
    "attention 64 decode": AttentionTile(16, 64, 4, 5, 512),
    "attention 64 prefill": AttentionTile(128, 64, 8, 5, 256),
    "attention 64 fixed": AttentionTile(64, 64, 4, 5, 0),
    "attention 128 decode": AttentionTile(16, 64, 4, 5, 512),
    "attention 128 prefill": AttentionTile(128, 32, 8, 5, 256),
    "attention 128 fixed": AttentionTile(64, 32, 8, 5, 0),
    "attention 256 decode": AttentionTile(16, 32, 4, 5, 512),
    "attention 256 prefill": AttentionTile(32, 32, 8, 3, 256),
    "attention 256 fixed": AttentionTile(32, 32, 8, 3, 0),
    "attention 512 decode": AttentionTile(16, 16, 8, 3, 512),
    "attention 512 prefill": AttentionTile(16, 16, 8, 3, 256),
    "attention 512 fixed": AttentionTile(16, 16, 8, 3, 0),
}
# float32 is for checking, and is not tuned.
_FLOAT32_PRODUCT = ProductTile(16, 64, 32, 4, 2)


@dataclass(frozen=True)
class Tiles:
    """One device's choices. If `deterministic`, none depends on the step, so neither does a row's result."""

    deterministic: bool = False
    tuned: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def product(self, weight_type: torch.dtype, rows: int, experts: int = 0) -> ProductTile:
        """With `experts`, the rows are shared out among that many matrices."""
        if weight_type == torch.float32:
            return _FLOAT32_PRODUCT
        size = _row_class(rows / max(experts, 1))
        weights = "int8" if weight_type.itemsize == 1 else "bf16"
        return ProductTile(*self._find(f"{'experts' if experts else 'product'} {weights}", size))

    def leaves_to_cublas(self, weight_type: torch.dtype, rows: int) -> bool:
        """The table has an entry for plain bf16 products only where its tile was faster than cuBLAS."""
        if self.deterministic or weight_type.itemsize == 1:  # cuBLAS sums in an order that depends on `rows`
            return False
        return weight_type == torch.float32 or f"product bf16 {_row_class(rows)}" not in self.tuned

    def attention(self, dtype: torch.dtype, head_dim: int, prefill: bool) -> AttentionTile:
        dims = padded_head_dim(head_dim)
        if dtype == torch.float32:
            keys, warps = (16, 8) if dims >= 256 else (32, 4)
            return AttentionTile(16, keys, warps, 1, 0 if self.deterministic else 512)
        return AttentionTile(*self._find(f"attention {dims}", "prefill" if prefill else "decode"))

    def _find(self, kernel: str, size: str) -> Sequence[int]:
        key = f"{kernel} {'fixed' if self.deterministic else size}"
        return self.tuned.get(key) or DEFAULTS[key]


def _row_class(rows: float) -> str:
    return next(name for name, most in ROW_CLASSES.items() if rows <= most)


def tuned_tiles(model: str, capability: tuple[int, int]) -> Mapping[str, Sequence[int]]:
    """The table's entry for a GPU, as `Tiles.tuned`."""
    table = json.loads(TABLE_PATH.read_text())
    alike = (entry for entry in table.values() if tuple(entry["capability"]) == capability)
    found = table.get(model) or next(alike, None)
    return found["tiles"] if found else {}
