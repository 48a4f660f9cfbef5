"""Small conversations that are rendered to learn how a chat template behaves."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from serve_app.generation.chat.formats import CALL_ID, atoms
from serve_app.generation.chat.messages import Message

# Each occurs in no template, so that a probe's parts can be found in what it renders to.
QUESTION, ANSWER, THOUGHT, RESULT, RULES = "Zquestion", "Zanswer", "Zthought", "Zresult", "Zrules"
NAMES, KEYS, VALUES = ("zfirst", "zsecond"), ("zkeya", "zkeyb"), ("Zvaluea", "Zvalueb")
DESCRIPTION = "Zdescription"


def said(role: str, content: Any, **others: Any) -> Message:
    return {"role": role, "content": content, **others}


def tool(name: str, keys: Sequence[str] = KEYS, description: str = DESCRIPTION) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": description} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


USER = said("user", QUESTION)
TOOLS = [tool(name) for name in NAMES]
ARGUMENTS = dict(zip(KEYS, VALUES, strict=True))


@dataclass(frozen=True, slots=True)
class Prober:
    """Renders probes. `apply` takes messages and the template's variables, and raises if it refuses them."""

    apply: Callable[..., str]
    ends: Collection[str] = ()  # the tokens that end a reply
    arguments_as_text: bool = False

    def render(self, *messages: Message, **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.apply(list(messages), **{"tools": TOOLS, "add_generation_prompt": False} | variables)
        except Exception:  # a template is a program, and may fail in any way on what it is given
            return ""

    def shows(self, texts: Sequence[str], *messages: Message, **variables: Any) -> bool:
        rendered = self.render(*messages, add_generation_prompt=True, **variables)
        return all(text in rendered for text in texts)

    def calling(self, *arguments: dict[str, Any], call_id: str = CALL_ID, **fields: Any) -> Message:
        """An assistant's turn with one call for each of `arguments`."""
        functions = (
            {"name": name, "arguments": json.dumps(given) if self.arguments_as_text else given}
            for name, given in zip(NAMES, arguments, strict=False)
        )
        calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
        return said("assistant", "", tool_calls=calls) | fields

    def reply(self, message: Message) -> str:
        """What the template adds to a prompt for this assistant's turn."""
        rendered = self.render(USER, message).rpartition(QUESTION)[2]
        prompt = self.render(USER, add_generation_prompt=True).rpartition(QUESTION)[2]
        return rendered.removeprefix(common_start(prompt, rendered))


def common_start(first: str, second: str) -> str:
    """The longest beginning that two texts share, without half a word or tag."""
    pairs = zip(atoms(first), atoms(second), strict=False)
    return "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], pairs))
