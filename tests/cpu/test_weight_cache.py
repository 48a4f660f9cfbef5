import ctypes

import numpy as np
import pytest

from slotwise_kernels.cpu import weight_cache

SECTIONS = {
    "small": np.arange(7, dtype="u1"),
    "large": np.random.default_rng(0).integers(256, size=5 << 20, dtype="u1"),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads the sections, checks them, and tells whether it had to pack."""
    monkeypatch.setenv("SLOTWISE_CACHE_DIR", str(tmp_path))

    def load(key="model"):
        packings = []

        def pack():
            packings.append(key)
            return [(name, iter(np.array_split(data, 3))) for name, data in SECTIONS.items()]

        packed = weight_cache.load_packed(key, pack)
        for name, data in SECTIONS.items():
            assert ctypes.string_at(packed.address(name), len(data)) == data.tobytes()
        assert packed.address("absent") == 0
        return bool(packings)

    return load


def test_each_key_is_packed_once(load):
    assert [load("a"), load("b"), load("a"), load("b")] == [True, True, False, False]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: data[:99] + bytes(4096) + data[4195:],
    ],
    ids=["empty", "a byte short", "half", "a hole"],
)
def test_a_torn_file_is_rebuilt(load, damage):
    load()
    path = weight_cache.cache_path("model")
    path.write_bytes(damage(path.read_bytes()))
    assert [load(), load()] == [True, False]


def test_an_outdated_file_is_rebuilt(load, monkeypatch):
    load()
    monkeypatch.setattr(weight_cache, "LAYOUT_VERSION", weight_cache.LAYOUT_VERSION + 1)
    assert [load(), load()] == [True, False]


def test_a_cache_that_cannot_be_written_only_costs_time(load, tmp_path, caplog):
    (tmp_path / "weights").write_text("a file, where the folder should be")
    assert [load(), load()] == [True, True]
    assert "SLOTWISE_CACHE_DIR" in caplog.text
