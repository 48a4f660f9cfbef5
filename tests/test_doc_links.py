"""The docs' links lead somewhere, and the files and modules that they name exist."""

import re
from pathlib import Path

import pytest

from tests.resources import ROOT

FOLDERS = ("benchmarks", "deploy", "docs", "k8s", "kernels", "model_runtime", "scripts", "serve_app", "tests")
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))])
SOURCES = [path.as_posix() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
MADE_BY_THE_READER = ("deploy/secrets",)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """GitHub's anchor for each heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def missing_files(page):
    text = page.read_text(encoding="utf-8")
    for path in re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w./*-]*[\w/*]", text):
        if not path.startswith(MADE_BY_THE_READER) and not any(ROOT.glob(path)):
            yield path
    # A page may name a Python file by the end of its path.
    for name in re.findall(r"`([\w/]+\.py)`", text):
        if not any(source.endswith(f"/{name}") for source in SOURCES):
            yield name
    for module in re.findall(rf"-m ((?:{'|'.join(FOLDERS)})(?:\.\w+)+)", text):
        path = ROOT / Path(*module.split("."))
        if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
            yield module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_page_points_only_to_what_exists(page):
    assert [*broken_links(page), *missing_files(page)] == []


def test_no_page_has_the_marks_of_a_merge_conflict():
    assert [page for page in PAGES if re.search(r"^(<{7}|>{7}) ", page.read_text(), re.MULTILINE)] == []


def test_what_does_not_exist_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `good` one\n[a](#a-good-one) [b](page.md#bad) [c](gone.md) [d](https://example.com)\n"
        "`tests/conftest.py`, `tests/gone/`, `engine/core.py`, `gone.py`, `python -m benchmarks.gone`"
    )
    assert list(broken_links(page)) == ["page.md#bad", "gone.md"]
    assert list(missing_files(page)) == ["tests/gone/", "gone.py", "benchmarks.gone"]
