"""Build a grammar in llguidance's Lark.

Its lexer is greedy and never backs up. So fixed text is written as words and single signs, of which none
is the start of another, and whatever competes with free text is one terminal.
"""

import json
import re
from collections.abc import Iterable, Mapping

from serve_app.generation.chat.formats import Omissible, Part, Varying, atoms, escaped
from serve_app.generation.chat.schemas import StepLimit

ANY = "(?s:.*)"


class Rules:
    """A grammar's rules. `marker_ids` holds the markers that are single tokens; others are spelled out."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.size = 0  # in bytes
        self.steps = StepLimit()
        self._marker_ids = marker_ids
        longest_first = sorted(marker_ids, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}\n")
        self.size += len(self._lines[-1].encode(errors="replace"))

    def rule(self, body: str, prefix: str = "r", options: str = "") -> str:
        """The name of a rule with this body. Equal bodies share one."""
        self.steps.take(len(body) // 16)
        key = (prefix + options, body)
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def source(self, start: str) -> str:
        return "".join([f"start: {start}\n", *self._lines])

    def text(self, text: str) -> str:
        return self.sequence(atoms(text))

    def sequence(self, parts: Iterable[Part]) -> str:
        symbols: list[str] = []
        fixed = ""
        for part in (*parts, None):
            if isinstance(part, str):
                fixed += part
                continue
            for index, piece in enumerate(self._marker.split(fixed)):
                words = re.findall(r"(?s)\w+|.", piece)
                symbols += [f"<[{self._marker_ids[piece]}]>"] if index % 2 else map(literal, words)
            fixed = ""
            if isinstance(part, Varying):
                symbols.append(self.terminal(f"/{part.regex}/"))
            elif isinstance(part, Omissible):
                symbols.append(f"({self.sequence(part.parts)})?")
        return " ".join(symbols)

    def split(self, text: str) -> tuple[str, str]:
        """The part of `text` before its first marker token, and the rest."""
        head = self._marker.split(text, maxsplit=1)[0]
        return head, text[len(head) :]

    def until(self, closer: str, body: str = f"/{ANY}/") -> str:
        """Text that matches the terminal `body`, and then `closer`, which it cannot hold."""
        head, rest = self.split(closer)
        # A negation alone would also match control tokens, which are not UTF-8 to llguidance.
        text = f"(({body}) & ~/{ANY}{escaped(closer.rstrip())}{ANY}/)"
        if not head.strip():
            return f"{self.terminal(f'{text} {literal(head)}' if head else text)} {self.text(rest)}"
        rest = head[len(head.rstrip()) :] + rest
        return f"{self.rule(f'{text} {literal(head.rstrip())}', options='[lazy]')} {self.text(rest)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"
