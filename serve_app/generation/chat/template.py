"""A model's chat template."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from model_runtime.errors import InvalidRequest
from serve_app.generation.chat.messages import Message, leading_system
from serve_app.generation.chat.reply import END_THINK, THINK
from serve_app.generation.chat.tools import LISTED, TAGGED, native_format, spell_out, with_short_ids
from serve_app.generation.tokenizing import Codec, ControlTokens

_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Rendering:
    """All that goes into a prompt besides the messages."""

    tools: list[Any] = field(default_factory=list)
    native_tools: bool = False  # the template writes tools and calls itself
    variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final: bool = False
    generation_prompt: bool = True


class ChatTemplate:
    def __init__(self, codec: Codec, source: str | None) -> None:
        self._pretrained = codec.vocabulary.pretrained
        own = self._pretrained.chat_template
        tool_source = None
        if isinstance(own, dict):
            tool_source = None if source else own.get("tool_use")
            own = own.get("default") or next(iter(own.values()), None)
        self.source: str = source or own or ""
        self._for_tools = ChatTemplate(codec, tool_source) if tool_source else None
        self._words = frozenset(re.findall(r"\w+", self.source))
        self._reserved = {
            "messages", "conversations", "self", "cls",
            *inspect.signature(self._pretrained.apply_chat_template).parameters,
            *self._pretrained.special_tokens_map,
        }  # fmt: skip

        added = {entry.content: entry for entry in codec.backend.get_added_tokens_decoder().values()}
        # Some markers, such as Qwen's <tool_call>, are added tokens without being called special.
        controls = [
            text
            for text, entry in added.items()
            if text.strip() and (entry.special or text.startswith("<|") or text in self.source)
        ]
        self.controls = ControlTokens(codec.backend, controls)
        self.call_format = native_format(self.source)
        self.thinks = THINK in self.source or END_THINK in self.source or THINK in added
        markers = (THINK, END_THINK, TAGGED.opener, TAGGED.closer, LISTED.opener)
        # To llguidance an added token in angle brackets is special, whatever its tokenizer says.
        self.marker_ids: dict[str, int] = {
            text: codec.backend.token_to_id(text)
            for text in markers
            if text in added and (added[text].special or text.startswith("<"))
        }

    def for_tools(self, *, bare_calls: bool) -> "ChatTemplate":
        """The template for a request with tools: the model's `tool_use` one, if we can parse its calls."""
        other = self._for_tools
        return other if other and other.call_format and (bare_calls or not other.call_format.bare) else self

    def reads(self, variable: str) -> bool:
        return variable in self._words

    def is_reserved(self, variable: str) -> bool:
        return variable in self._reserved

    def render(self, messages: list[Message], rendering: Rendering) -> str:
        """The prompt, with the sender's control tokens still escaped: see `encode` and `controls.restore`."""
        if not self.source:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template.",
                "messages",
            )
        escape = self.controls.escape
        messages, tools = escape(messages), escape(rendering.tools)
        if not rendering.native_tools:
            messages, tools = spell_out(messages, tools), []
        elif self.call_format is LISTED:
            messages = with_short_ids(messages)
        if not self.reads("developer"):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not self._takes_system_prompt:
            messages = _fold_system_prompt(messages)
        return self._apply(
            messages,
            tools=tools or None,
            continue_final_message=rendering.continue_final,
            add_generation_prompt=rendering.generation_prompt,
            **escape(dict(rendering.variables)),
        )

    def encode(self, rendered: str) -> Iterator[list[int]]:
        return self.controls.encode(rendered)

    def _apply(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(
                self._pretrained.apply_chat_template(
                    messages, chat_template=self.source, tokenize=False, **options
                )
            )
        except Exception as error:  # a template is a program, and may fail in any way on what it is given
            reason = self.controls.restore(str(error)).partition("\n")[0][:300]
            raise InvalidRequest(f"The chat template refused these messages: {reason}", "messages") from None

    @cached_property
    def _takes_system_prompt(self) -> bool:
        probe = [{"role": "system", "content": "first probe"}, {"role": "user", "content": "second probe"}]
        for tools in (None, [_PROBE_TOOL]):  # a `tool_use` template may fail without any
            with suppress(InvalidRequest):
                return "first probe" in self._apply(probe, tools=tools)
        return False


def _fold_system_prompt(messages: list[Message]) -> list[Message]:
    """For templates that refuse or drop the system role: it goes at the top of the first user turn."""
    count = leading_system(messages)
    if not count:
        return messages
    count += count < len(messages) and messages[count]["role"] == "user"
    content = "\n\n".join(message["content"] for message in messages[:count])
    return [{"role": "user", "content": content}, *messages[count:]]
