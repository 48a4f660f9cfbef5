"""Compiled kernels are cached under a key that changes with any source that they were compiled from."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import slotwise_kernels
from slotwise_kernels.cpu.jit import source_key

STEP, SAMPLER = "slotwise_kernels.cpu.step", "slotwise_kernels.cpu.sampler.fused"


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
        ("cpu/integer_tile.py", {STEP}),  # a callee's callee
        ("batch.py", {STEP}),  # constants from outside the folder
        ("cpu/sampler/stages.py", {SAMPLER}),
        ("philox.py", {SAMPLER}),
        ("cpu/llvm.py", {STEP, SAMPLER}),
        ("cpu/jit.py", {STEP, SAMPLER}),
        ("cpu/decoder.py", set()),
    ],
)
def test_an_edit_changes_the_keys_of_the_kernels_that_use_the_file(sources, file, affected):
    before = {module: source_key(module) for module in (STEP, SAMPLER)}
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
