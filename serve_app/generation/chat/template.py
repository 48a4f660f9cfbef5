"""A model's chat template."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from model_runtime.errors import InvalidRequest
from serve_app.generation.chat.capabilities import ToolSupport, probe_template
from serve_app.generation.chat.formats import GENERIC, THINK
from serve_app.generation.chat.history import History
from serve_app.generation.chat.loop_limit import begin_rendering, with_loop_limit
from serve_app.generation.chat.messages import Message, with_parts
from serve_app.generation.chat.pictures import MARKS, Eyes, Shown
from serve_app.generation.chat.tool_listing import fit_tool, with_tools_described
from serve_app.generation.infill import INFILL_MARKERS
from serve_app.generation.token_memo import Memo
from serve_app.generation.tokenizing import Codec, ControlTokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Rendering:
    """All that goes into a prompt besides the messages."""

    tools: list[Any] = field(default_factory=list)
    tool_support: ToolSupport = field(default_factory=ToolSupport)
    variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final: bool = False
    generation_prompt: bool = True
    pictures: Sequence[Shown] = ()  # by the numbers of their marks
    eyes: Eyes | None = None


class ChatTemplate:
    def __init__(self, codec: Codec, source: str | None) -> None:
        self._codec, self._pretrained = codec, codec.vocabulary.pretrained
        own = self._pretrained.chat_template
        tool_source = None
        if isinstance(own, dict):
            tool_source = None if source else own.get("tool_use")
            own = own.get("default") or next(iter(own.values()), None)
        self.source: str = source or own or ""
        self._for_tools = ChatTemplate(codec, tool_source) if tool_source else None
        self._limited_source = with_loop_limit(self.source)
        self._words = frozenset(re.findall(r"\w+", self.source))
        self._reserved = {
            "messages", "conversations", "self", "cls",
            *inspect.signature(self._pretrained.apply_chat_template).parameters,
            *self._pretrained.special_tokens_map,
        }  # fmt: skip

        self._needs_parts = False
        self._needs_parts = self.reads("image") and not self._writes_plain_content()

        ends = [codec.decode([token]) for token in sorted(codec.vocabulary.eos_ids)]
        self.capabilities = probe_template(self._apply, self.source, list(filter(None, ends)))
        added = {entry.content: entry for entry in codec.backend.get_added_tokens_decoder().values()}
        self.thought = self.capabilities.thought or (THINK if THINK.opener in added else None)
        texts = [*GENERIC.texts, *self.capabilities.tools.format.texts]
        formats = "\n".join([*texts, self.thought.opener, self.thought.closer] if self.thought else texts)

        # Some markers, such as Qwen's <tool_call>, are added tokens without being called special.
        controls = [
            text
            for text, entry in added.items()
            if text in INFILL_MARKERS
            or (
                text.strip()
                and (entry.special or text.startswith("<|") or text in self.source or text in formats)
            )
        ]
        self.controls = ControlTokens(codec.backend, controls)
        # To llguidance an added token in angle brackets is special, whatever its tokenizer says.
        self.marker_ids: dict[str, int] = {
            text: codec.backend.token_to_id(text)
            for text, entry in added.items()
            if text in formats and (entry.special or (text.startswith("<") and text.endswith(">")))
        }

    def tool_support(self, *, bare_calls: bool) -> ToolSupport:
        """Without `bare_calls`, a model whose calls have no opener is taught the generic format."""
        support = self.capabilities.tools
        return support if bare_calls or not support.format.bare else ToolSupport()

    def for_tools(self, *, bare_calls: bool) -> "ChatTemplate":
        """The template for a request with tools: the model's `tool_use` one, if we can parse its calls."""
        other = self._for_tools
        return other if other and other.tool_support(bare_calls=bare_calls) != ToolSupport() else self

    def reads(self, variable: str) -> bool:
        return variable in self._words

    def is_reserved(self, variable: str) -> bool:
        return variable in self._reserved

    def render(self, messages: list[Message], rendering: Rendering) -> str:
        """The prompt, with the sender's control tokens still escaped: see `encode` and `controls.restore`."""
        return self.render_with_pictures(messages, rendering)[0]

    def render_with_pictures(self, messages: list[Message], rendering: Rendering) -> tuple[str, list[Shown]]:
        """And the pictures that it has, in order."""
        if not self.source:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template.",
                "messages",
            )
        escape, support = self.controls.escape, rendering.tool_support
        messages, tools = escape(messages), rendering.tools
        if support.lists_tools:
            tools = escape([fit_tool(tool, support) for tool in tools])
        elif tools:
            messages, tools = with_tools_described(messages, escape(tools), support), []
        if not self.reads("developer"):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        history = History(messages, self.capabilities, support)
        options = {
            "tools": tools or None,
            "continue_final_message": rendering.continue_final,
            "add_generation_prompt": rendering.generation_prompt,
            **escape(dict(rendering.variables)),
        }
        if (eyes := rendering.eyes) is None:
            return history.finish(self._apply_or_refuse(history.messages, options)), []
        numbers = (number for each in history.messages for number in MARKS.findall(str(each["content"])))
        shown = [rendering.pictures[int(number)] for number in numbers]
        for as_parts in (True, False)[not self.reads("image") :]:
            fitted = [eyes.for_template(each, as_parts=as_parts) for each in history.messages]
            if (expanded := eyes.expand(self._apply_or_refuse(fitted, options), shown)) is not None:
                return history.finish(expanded), shown
        raise InvalidRequest("The chat template leaves out or repeats a picture.", "messages")

    def _apply_or_refuse(self, messages: list[Message], options: dict[str, Any]) -> str:
        try:
            return self._apply(messages, **options)
        except Exception as error:  # a template is a program, and may fail in any way on what it is given
            reason = self.controls.restore(str(error)).partition("\n")[0][:300]
            raise InvalidRequest(f"The chat template refused these messages: {reason}", "messages") from None

    def encode(self, rendered: str, memo: Memo | None = None) -> Iterator[list[int]]:
        """Some templates write the beginning-of-text token, and others leave it to the tokenizer."""
        return self._codec.with_start(self.controls.encode(rendered, memo))

    def _writes_plain_content(self) -> bool:
        """Some templates of models that see take only lists of parts, and write nothing for a string."""
        try:
            return "Hello" in self._apply([{"role": "user", "content": "Hello"}])
        except Exception:
            return False

    def _apply(self, messages: list[Message], **options: Any) -> str:
        if self._needs_parts:
            messages = list(map(with_parts, messages))
        begin_rendering(self._limited_source)
        apply = self._pretrained.apply_chat_template
        return str(apply(messages, chat_template=self._limited_source, tokenize=False, **options))
