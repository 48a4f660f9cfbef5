"""Rewrite the generated tables in docs/. Run it as `python -m scripts.update_docs`.

A page asks for a table with two comments, and whatever stands between them is replaced:

    <!-- generated from scripts.tables.options:server_options -->
    <!-- end generated -->

The first comment names a function without arguments. It yields the table's rows, the headings first,
each as a sequence of cells in Markdown. Such functions live in scripts/tables, one module for each topic.
"""

import pkgutil
import re
from collections.abc import Iterable
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_OPENING, _CLOSING = "<!-- generated from ", "<!-- end generated -->"
_BLOCK = re.compile(rf"{_OPENING}(\S+) -->\n(?:(?!{_OPENING}).)*?{_CLOSING}", re.DOTALL)


def markdown_table(rows: Iterable[Iterable[object]]) -> str:
    headings, *body = ([" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in rows)
    first, *rest = (f"| {' | '.join(row)} |" for row in (headings, *body))
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def with_current_tables(page: str) -> str:
    def generate(block: re.Match[str]) -> str:
        rows = pkgutil.resolve_name(block[1])()
        return f"{_OPENING}{block[1]} -->\n\n{markdown_table(rows)}\n\n{_CLOSING}"

    updated, count = _BLOCK.subn(generate, page)
    if not count == page.count(_OPENING) == page.count(_CLOSING):
        raise ValueError(f"each `{_OPENING}MODULE:FUNCTION -->` needs its own `{_CLOSING}`")
    return updated


if __name__ == "__main__":
    for path in sorted(DOCS.rglob("*.md")):
        old = path.read_text(encoding="utf-8")
        if (new := with_current_tables(old)) != old:
            path.write_text(new, encoding="utf-8")
            print(f"Updated {path}")
