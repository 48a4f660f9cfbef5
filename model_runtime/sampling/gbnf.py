"""GBNF, rewritten in llguidance's Lark dialect.

llguidance's parser reads it. Its own writer is not used: that one mangles \\u escapes, lets `.` miss a
newline, trips over some rule names, and takes quadratic time.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RegexNode, RuleRefNode

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)


def gbnf_to_lark(source: str) -> str:
    """Raises ValueError, or the parser's own error, with the cause."""
    rules = GrammarParser().parse(_ESCAPE.sub(_replace_unicode_escape, source))
    nodes = {name: list(_walk(rule)) for name, rule in rules.items()}
    uses = {name: {node.name for node in nodes[name] if isinstance(node, RuleRefNode)} for name in rules}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"there is no rule named {min(missing)!r}")

    # A rule without recursion beneath it is regular, and so can run in the lexer, which is far faster.
    names = {
        name: f"rule_{index}_{re.sub('[^a-z0-9]', '_', name.lower())}" for index, name in enumerate(rules)
    }
    for name in _without_recursion(uses):
        names[name] = names[name].upper()
    lines = [f"start: {names['root']}"]
    for name, rule in rules.items():
        for node in nodes[name]:
            if isinstance(node, RuleRefNode):
                node.name = names[node.name]
            elif isinstance(node, RegexNode) and node.rx == ".":
                node.rx = "(?s:.)"
        lines.append(f"{names[name]}: {rule.alternatives.simplify().top_str()}")
    return "\n".join(lines)


def _replace_unicode_escape(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _walk(node: ASTNode) -> Iterator[ASTNode]:
    for child in node.children():
        yield child
        yield from _walk(child)


def _without_recursion(uses: dict[str, set[str]]) -> Iterator[str]:
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # it still hands out every rule that no cycle blocks
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from ready
        sorter.done(*ready)
