"""Compiled kernels are cached under a key that changes with their sources, and checked before use."""

import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numba
import psutil
import pytest

import slotwise_kernels
from slotwise_kernels.cpu.compile_cache import compile_cached
from slotwise_kernels.cpu.precompile import KERNELS, precompiling
from slotwise_kernels.cpu.source_key import source_key
from tests.servers import wait_until

ATTENTION, PRODUCTS, ROWS, SAMPLER, STEP = (
    f"slotwise_kernels.cpu.{name}" for name in ("attention", "products", "row_tasks", "sampler.fused", "step")
)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the package, which `source_key` reads in place of the real one."""
    folder = Path(shutil.copytree(slotwise_kernels.__path__[0], tmp_path / "slotwise_kernels"))
    monkeypatch.setitem(sys.modules, "slotwise_kernels", SimpleNamespace(__path__=[str(folder)]))
    return folder


def append(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


@pytest.mark.parametrize(
    ("file", "affected"),
    [
        ("cpu/step.py", {STEP}),
        ("cpu/attention_tile.py", {ATTENTION}),
        ("cpu/integer_tile.py", {PRODUCTS, STEP}),  # a callee's callee
        ("batch.py", {ATTENTION, ROWS, STEP}),  # constants from outside the folder
        ("cpu/sampler/stages.py", {SAMPLER}),
        ("philox.py", {SAMPLER}),
        ("cpu/records.py", {ATTENTION, PRODUCTS, ROWS, STEP}),  # all that read a record agree on its fields
        ("cpu/llvm.py", set(KERNELS)),
        ("cpu/jit.py", set(KERNELS)),
        ("cpu/decoder.py", set()),
        ("cpu/cache_folder.py", set()),
    ],
)
def test_an_edit_changes_the_keys_of_the_kernels_that_use_the_file(sources, file, affected):
    before = {module: source_key(module) for module in KERNELS}
    append(sources / file, "EDITED = True")
    assert {module for module, key in before.items() if source_key(module) != key} == affected


@pytest.mark.parametrize(
    "statement",
    ["import slotwise_kernels.added", "from slotwise_kernels import added", "from ..added import SIZE"],
)
def test_a_new_file_counts_as_soon_as_it_is_imported(sources, statement):
    append(sources / "cpu/rows.py", statement)
    (sources / "added.py").write_text("SIZE = 1")
    before = source_key(STEP)
    (sources / "added.py").write_text("SIZE = 2")
    assert source_key(STEP) != before


def double(number):
    return 2 * number


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gets a kernel as a new process would, checks it, and tells whether it had to be compiled."""
    monkeypatch.setenv("SLOTWISE_CACHE_DIR", str(tmp_path))

    def start():
        kernel = compile_cached("0" * 16, lambda cache: numba.njit("int64(int64)", cache=cache)(double))
        assert kernel(21) == 42
        return not kernel.stats.cache_hits

    return start


@pytest.mark.parametrize("file", ["*.nbi", "*.nbc", "*.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-40] + bytes(8) + data[-32:]],
    ids=["empty", "half", "a hole"],
)
def test_a_damaged_file_is_compiled_again(start, tmp_path, file, damage):
    assert [start(), start()] == [True, False]
    (path,) = tmp_path.rglob(file)
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [True, False]


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path, caplog):
    (tmp_path / "kernels").write_text("a file, where the folder should be")
    assert [start(), start()] == [True, True]
    assert "SLOTWISE_CACHE_DIR" in caplog.text


@pytest.mark.parametrize(
    ("cores", "shares"),
    [
        (1, [{ATTENTION, PRODUCTS, STEP}]),
        (2, [{ATTENTION, STEP}, {PRODUCTS}]),
        (64, [{ATTENTION}, {PRODUCTS}, {STEP}]),
    ],
)
def test_the_kernels_that_the_cache_lacks_are_shared_among_the_cores(tmp_path, monkeypatch, cores, shares):
    monkeypatch.setenv("SLOTWISE_CACHE_DIR", str(tmp_path))
    for module in (ROWS, SAMPLER):
        (folder := tmp_path / "kernels" / source_key(module)).mkdir(parents=True)
        (folder / "compiled.nbc").touch()
    monkeypatch.setattr(subprocess, "Popen", popen := Mock(wraps=subprocess.Popen))
    before = set(psutil.Process().children())
    with precompiling(cores):
        compilers = set(psutil.Process().children()) - before
        wait_until((tmp_path / "kernels" / source_key(ATTENTION) / "lock").exists, "a compiler to begin")
        scripts = [call.args[0][-1] for call in popen.call_args_list]
        assert [{module for module in KERNELS if module in script} for script in scripts] == shares
    assert len(compilers) == len(shares)
    assert not any(compiler.is_running() for compiler in compilers)


def test_nothing_is_compiled_ahead_once_each_kernel_has_been_used(monkeypatch):
    for module, name in KERNELS.items():
        getattr(import_module(module), name).__wrapped__()  # an earlier test may have used another folder
    monkeypatch.setattr("subprocess.Popen", lambda command, **_: pytest.fail(f"started {command}"))
    with precompiling(2):
        pass
