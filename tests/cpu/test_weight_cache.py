import ctypes
import os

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
        lambda data: data[:-12] + bytes(8) + data[-4:],
    ],
    ids=["empty", "a byte short", "half", "a hole", "the index's offset"],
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


def test_the_entries_used_longest_ago_go_when_the_folder_is_over_its_limit(load, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTWISE_CACHE_MAX_GB", "0.012")  # room for two
    kernels, foreign = tmp_path / "kernels" / ("0" * 16), tmp_path / "weights" / "notes.lock"
    for path in (kernels / "lock", kernels / "cpu" / "step.nbc", foreign):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
        os.utime(path, (0, 0))
    load("a"), load("b")
    os.utime(weight_cache.cache_path("b").with_suffix(".lock"), (1, 1))
    assert kernels.exists()
    load("c")
    assert not kernels.exists() and foreign.exists()
    assert [load("a"), load("c"), load("b")] == [False, False, True]


def test_mapped_weights_stay_beyond_the_limit(load, monkeypatch):
    monkeypatch.setenv("SLOTWISE_CACHE_MAX_GB", "0")
    mapped = weight_cache.load_packed("mapped", lambda: [("small", iter([SECTIONS["small"]]))])
    load("other")
    assert weight_cache.cache_path("mapped").exists()
    del mapped
    load("other")
    assert not weight_cache.cache_path("mapped").exists()


def test_a_limit_that_is_no_number_is_named_and_removes_nothing(load, monkeypatch, caplog):
    monkeypatch.setenv("SLOTWISE_CACHE_MAX_GB", "lots")
    assert [load("a"), load("b"), load("a")] == [True, True, False]
    assert "SLOTWISE_CACHE_MAX_GB must be a number" in caplog.text
