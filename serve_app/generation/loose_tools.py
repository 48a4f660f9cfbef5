"""Find a grammar that compiles, by leaving free what is wrong in the tools that are not strict.

Schemas from real tool servers are sloppy, and one of them must not cost an agent all of its tools. The prompt
keeps each definition as it was sent.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from model_runtime.errors import InvalidRequest
from model_runtime.sampling.cpu_time import cpu_seconds
from model_runtime.settings import Grammar
from serve_app.config.constraints import ANY_OBJECT
from serve_app.generation.chat.conversation import Conversation
from serve_app.generation.chat.grammar import shape_reply
from serve_app.generation.chat.reply import ReplyShape, Thinking
from serve_app.generation.chat.sloppy_schemas import mended
from serve_app.generation.chat.tools import Tool
from serve_app.generation.settings import check_grammar

T = TypeVar("T")

_SEARCH_LIMIT_S = 1.5  # of processor time. Whatever has not been tried by then is left free.
_MOST_REPORTED = 128  # paths, and characters of each


def checked_reply(
    conversation: Conversation, thinking: Thinking, own: Grammar | None, param: str
) -> tuple[ReplyShape, Grammar | None, list[str]]:
    """As `shape_reply`, with a grammar that has compiled, and the paths in `tools` that it leaves free."""
    use = conversation.tools

    def attempt(tools: Sequence[Tool]) -> tuple[ReplyShape, Grammar | None]:
        chosen = replace(conversation, tools=replace(use, allowed=tuple(tools)))
        shape, grammar = shape_reply(chosen, thinking, own, param)
        if grammar:
            check_grammar(grammar, "tools" if shape.calls else param)
        return shape, grammar

    deadline = cpu_seconds() + _SEARCH_LIMIT_S
    try:
        return *attempt(use.allowed), []
    except InvalidRequest as error:
        if error.param != "tools" or all(tool.strict for tool in use.allowed):
            raise

    def compiles(tools: Sequence[Tool]) -> bool:
        try:
            return cpu_seconds() < deadline and bool(attempt(tools))
        except InvalidRequest:
            return False

    loose = _LooseTools(use.allowed)
    if not compiles(loose.tools):
        loose.free_what_fails(compiles)
        if not compiles(loose.tools):  # each compiles alone, but together they are too large
            loose.free_all()
    return *attempt(loose.tools), [path[:_MOST_REPORTED] for path in loose.paths[:_MOST_REPORTED]]


class _LooseTools:
    """The tools, with less and less of their schemas."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._removed: dict[str, list[str]] = {}  # by tool, for those that are not strict
        for tool in tools:
            if not tool.strict:
                parameters, self._removed[tool.name] = mended(tool.parameters)
                self._tools[tool.name] = replace(tool, parameters=parameters)

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    @property
    def paths(self) -> list[str]:
        return [f"tools.{name}{path}" for name, paths in self._removed.items() for path in paths]

    def free_what_fails(self, compiles: Callable[[Sequence[Tool]], bool]) -> None:
        for tool in _failing([self._tools[name] for name in self._removed], compiles):
            self._free_parameters(tool, compiles)

    def free_all(self) -> None:
        for name in self._removed:
            self._free(name)

    def _free_parameters(self, tool: Tool, compiles: Callable[[Sequence[Tool]], bool]) -> None:
        properties = tool.parameters.get("properties", {})

        def enforcing(names: Sequence[str]) -> Tool:
            kept: dict[str, object] = {name: {} for name in properties}
            kept |= {name: properties[name] for name in names}
            return replace(tool, parameters=tool.parameters | {"properties": kept})

        if not compiles([enforcing(())]):
            return self._free(tool.name)
        failing = _failing(list(properties), lambda names: compiles([enforcing(names)]))
        self._tools[tool.name] = enforcing(list(properties.keys() - failing))
        self._removed[tool.name] += [f".properties.{name}" for name in failing]

    def _free(self, name: str) -> None:
        self._tools[name], self._removed[name] = replace(self._tools[name], parameters=ANY_OBJECT), [""]


def _failing(items: list[T], works: Callable[[Sequence[T]], bool]) -> list[T]:
    """Those that do not work alone, found by halving."""
    if not items or works(items):
        return []
    half = len(items) // 2
    return _failing(items[:half], works) + _failing(items[half:], works) if half else items
