"""What a dialect asks of `GenerationService`. Nothing here depends on how the request arrived."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from serve_app.generation.catalog import Target
from serve_app.generation.chat.messages import Message
from serve_app.generation.chat.tools import ToolUse
from serve_app.tenants.access import Caller

PromptContent = str | list[Any]
"""Text, or a list of token ids and texts. The ids are checked against the model's vocabulary later."""


@dataclass(frozen=True, slots=True)
class PlainPrompts:
    """Prompts to continue as they are, without a chat template."""

    contents: Sequence[PromptContent]
    param: str  # the field that errors name
    echo: bool = False  # the response repeats the prompts, so it needs them as text
    score: bool = False  # if log probabilities are on, report those of the prompts too


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """A conversation to answer. None leaves a choice to the messages or the template."""

    messages: list[Message]
    tools: ToolUse = field(default_factory=ToolUse)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: object = None  # must be text if the template has a use for it
    separate_reasoning: bool = True  # if false, a thought stays in the text, unless tools may be called


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    id: str
    caller: Caller
    target: Target
    input: PlainPrompts | Chat
    settings: Mapping[str, Any] = field(default_factory=dict)  # as `SettingFields.settings` gives them
    spellings: Mapping[str, str] = field(default_factory=dict)

    def spelling(self, setting: str) -> str:
        """The name under which the sender gave a setting, which errors and reports use."""
        return self.spellings.get(setting, setting)
