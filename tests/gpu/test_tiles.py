"""The table of tiles by GPU model."""

import json

import pytest
import torch

from slotwise_kernels.gpu import tiles
from slotwise_kernels.gpu.matmul import INT8_GROUP
from slotwise_kernels.gpu.tiles import DEFAULTS, TABLE_PATH, Tiles, tuned_tiles


@pytest.mark.parametrize(
    ("model", "capability", "outputs"),
    [("second", (9, 0), 256), ("unknown", (9, 0), 128), ("unknown", (8, 9), DEFAULTS["product int8 few"][1])],
)
def test_a_gpu_takes_its_own_entry_or_one_of_its_capability_or_the_defaults(
    tmp_path, monkeypatch, model, capability, outputs
):
    table = {
        name: {"capability": [9, 0], "tiles": {"product int8 few": [16, width, 128, 4, 4]}}
        for name, width in [("first", 128), ("second", 256)]
    }
    monkeypatch.setattr(tiles, "TABLE_PATH", tmp_path / "tiles.json")
    tiles.TABLE_PATH.write_text(json.dumps(table))
    chosen = Tiles(tuned=tuned_tiles(model, capability))
    assert chosen.product(torch.int8, 1).outputs == outputs
    assert chosen.product(torch.int8, 17) == DEFAULTS["product int8 some"]


def test_a_mixture_takes_its_tile_by_the_rows_of_an_average_expert():
    chosen = [Tiles().product(torch.bfloat16, rows, experts=8) for rows in (128, 129, 513)]
    assert chosen == [DEFAULTS[f"experts bf16 {size}"] for size in ("few", "some", "many")]


def test_cublas_keeps_the_plain_products_that_no_tile_was_measured_to_beat():
    tuned = {"product bf16 few": DEFAULTS["product bf16 few"]}
    assert [Tiles(tuned=tuned).leaves_to_cublas(torch.bfloat16, rows) for rows in (16, 17)] == [False, True]
    assert Tiles().leaves_to_cublas(torch.bfloat16, 1) and not Tiles().leaves_to_cublas(torch.int8, 17)
    assert not Tiles(deterministic=True).leaves_to_cublas(torch.bfloat16, 17)


def test_every_entry_is_one_that_the_kernels_can_use():
    for table in DEFAULTS, *(entry["tiles"] for entry in json.loads(TABLE_PATH.read_text()).values()):
        for key, values in table.items():
            tile = type(DEFAULTS[key])(*values)
            assert "int8" not in key or tile.inputs == INT8_GROUP
            assert not (key.endswith("fixed") and tile.programs)
