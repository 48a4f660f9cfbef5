"""The tables in docs/ that are generated from declarations."""

import pytest

from scripts.update_docs import DOCS, with_current_tables

OPENING, CLOSING = "<!-- generated from tests.test_docs:rows -->\n", "<!-- end generated -->"


def rows():
    return [("Name", "Type"), ("`n`", "int |\n None")]


@pytest.mark.parametrize("path", sorted(DOCS.rglob("*.md")), ids=lambda path: path.name)
def test_generated_tables_are_current(path):
    page = path.read_text(encoding="utf-8")
    assert page == with_current_tables(page), "run `.venv/bin/python -m scripts.update_docs`"


def test_only_the_text_between_the_comments_is_replaced():
    table = "\n| Name | Type |\n|---|---|\n| `n` | int \\| None |\n\n"
    page = f"before\n{OPENING}%s{CLOSING}\nbetween\n{OPENING}%s{CLOSING}\nafter"
    assert with_current_tables(page % ("stale\n", "")) == page % (table, table)


def test_a_table_without_its_closing_comment_does_not_swallow_the_text_after_it():
    with pytest.raises(ValueError, match="needs its own"):
        with_current_tables(f"{OPENING}prose\n{OPENING}{CLOSING}")
