"""Finding and running the programs that scripts/install-test-tools provides."""

import os
import shutil
import subprocess

import pytest

from tests.resources import ROOT

SEARCH_PATH = os.pathsep.join([str(ROOT / ".tools/bin"), str(ROOT / ".tools/kube/bin"), os.environ["PATH"]])


def program(name: str) -> str:
    path = shutil.which(name, path=SEARCH_PATH)
    if path is None:
        pytest.skip(f"needs {name}: run scripts/install-test-tools")
    return path


def run(name: str, *arguments, **options) -> str:
    """The output of a program that must succeed."""
    result = subprocess.run(
        [program(name), *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
