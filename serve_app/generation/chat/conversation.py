"""A chat request's messages, tools and template options, and the prompt that they make."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from model_runtime.context import ANCHOR_TOKENS
from model_runtime.errors import InvalidRequest
from model_runtime.settings import Grammar
from serve_app.config.validation import show
from serve_app.generation.chat.formats import CallFormat
from serve_app.generation.chat.messages import Message, leading_system
from serve_app.generation.chat.pictures import MARKS, Eyes, Shown
from serve_app.generation.chat.reply import Thinking
from serve_app.generation.chat.sight import left_out, likely_rewrite, shifted_out
from serve_app.generation.chat.template import ChatTemplate, Rendering
from serve_app.generation.chat.thinking import EFFORT_BUDGETS, thinking_after
from serve_app.generation.chat.tools import ToolUse
from serve_app.generation.chat.truncation import truncate_chat
from serve_app.generation.prompts import Prompt, PromptLimit
from serve_app.generation.tokenizing import Codec, collect

_EMPTY = "The chat template makes an empty prompt of these messages."


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """A conversation to answer. None leaves a choice to the messages or the template."""

    messages: list[Message]
    tools: ToolUse = field(default_factory=ToolUse)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: object = None  # must be text if the template has a use for it
    # For a dialect whose list is not `messages`: each message's index in that list, and then its length.
    origins: Sequence[int] | None = None
    param: str = "messages"  # the name of that list
    pictures: Sequence[Shown] = ()  # by the numbers of their marks in the messages
    eyes: Eyes | None = None  # if there are any
    thinking: bool = False  # turn the template's switch on, whatever its default
    separate_reasoning: bool = True  # if false, a thought stays in the text, unless tools may be called


@dataclass(frozen=True, slots=True)
class Conversation:
    template: ChatTemplate
    messages: list[Message]
    tools: ToolUse
    call_format: CallFormat
    rendering: Rendering
    may_think: bool  # false if the request's grammar has to hold from the first token
    unused_variables: list[str]  # those of `Chat.template_variables` that the template does not read
    reads_effort: bool  # `reasoning_effort` reaches the template, as it is or as a switch
    effort_budget: int | None  # the cap on thinking that `reasoning_effort` stands for

    def render(self, messages: list[Message]) -> str:
        rendered = self.template.render(messages, self.rendering)
        thought = self.template.thought
        if self.may_think or thought is None or self.rendering.continue_final:
            return rendered
        if thinking_after(rendered, thought) == "begun":
            return f"{rendered}\n{thought.closer}\n\n"
        return rendered + thought.answer_opener

    def to_prompt(self, codec: Codec, limit: PromptLimit) -> tuple[Prompt, Thinking]:
        prompt, thinking, kept = self._fitted_prompt(codec, limit)
        if eyes := self.rendering.eyes:
            _, shown = self.template.render_with_pictures(kept, self.rendering)
            prompt = replace(prompt, pictures=eyes.place(tokens := list(prompt.tokens), shown), tokens=tokens)
        return prompt, thinking

    def _fitted_prompt(self, codec: Codec, limit: PromptLimit) -> tuple[Prompt, Thinking, list[Message]]:
        """With the messages that it holds."""
        n_ctx, messages = limit.n_ctx, self.messages
        rendered = self.render(messages)
        if limit.may_shift:
            return self._shifted_prompt(rendered, codec, limit), self._thinking(rendered), messages
        tokens, truncated = collect(self.template.encode(rendered), n_ctx), 0
        if (tokens is None or len(tokens) > n_ctx) and limit.may_truncate:
            full_length = len(tokens) if tokens else sum(map(len, self.template.encode(rendered)))
            messages = truncate_chat(
                messages,
                n_ctx,
                count=lambda message: codec.count(self._written_out(_all_text(message))),
                measure=lambda kept: len(self._try_encode(kept, n_ctx)) or None,
            )
            rendered = self.render(messages)
            tokens = collect(self.template.encode(rendered), n_ctx)
            truncated = full_length - len(tokens or ())
        if tokens is None or len(tokens) > n_ctx:
            raise limit.exceeded("messages", len(tokens) if tokens else None)
        if not tokens:
            raise InvalidRequest(_EMPTY, "messages")

        keep = len(tokens) if len(tokens) <= n_ctx // 2 else self._system_prompt_length(tokens, n_ctx)
        gone = left_out(self.messages, messages) if truncated else ()
        prompt = Prompt(tokens, default_keep=keep, truncated_tokens=truncated, truncated_messages=gone)
        return prompt, self._thinking(rendered), messages

    def _shifted_prompt(self, rendered: str, codec: Codec, limit: PromptLimit) -> Prompt:
        tokens = collect(self.template.encode(rendered, limit.memo), limit.max_tokens)
        if tokens is None or len(tokens) > limit.max_tokens:
            raise limit.exceeded("messages", len(tokens) if tokens else None)
        if not tokens:
            raise InvalidRequest(_EMPTY, "messages")
        # This must be the same in every turn, or none would be cached.
        keep = self._system_prompt_length(tokens, limit.n_ctx)
        unseen = limit.shifted_out(len(tokens), keep)
        gone: list[tuple[int, int]] = []
        if unseen:
            before, after = codec.decode(tokens[: unseen.start]), codec.decode(tokens[unseen.stop :])
            gone = shifted_out(self.messages, before, after)
        checkpoints: tuple[int, ...] = ()
        if (offset := likely_rewrite(self.messages, rendered)) is not None:
            if len(rendered) - offset < offset:
                checkpoints = (max(len(tokens) - self._count(rendered[offset:], limit), 0),)
            else:
                checkpoints = (self._count(rendered[:offset], limit),)
        return Prompt(tokens, None, "", keep, len(unseen), gone, checkpoints)

    def _written_out(self, text: str) -> str:
        return MARKS.sub(lambda mark: self.rendering.pictures[int(mark[1])].layout.text, text)

    def _count(self, rendered: str, limit: PromptLimit) -> int:
        return sum(map(len, self.template.controls.encode(rendered, limit.memo)))

    def prefill(self, prompt_end: str) -> str:
        """The answer that the last message has begun, without its thought. `prompt_end` is the prompt's."""
        if not self.rendering.continue_final:
            return ""
        text: str = self.messages[-1]["content"]
        if thought := self.template.thought:
            is_thinking = text.rfind(thought.opener) > text.rfind(thought.closer)
            text = "" if is_thinking else text.rpartition(thought.closer)[2]
        return text if prompt_end.endswith(text[-1:]) else text.rstrip()  # some templates trim a message

    def _try_encode(self, messages: list[Message], most: int) -> list[int]:
        """Nothing if the prompt is far too long, or the template refuses this part of the conversation."""
        rendering = replace(self.rendering, continue_final=False)
        try:
            return collect(self.template.encode(self.template.render(messages, rendering)), most) or []
        except InvalidRequest:
            return []

    def _system_prompt_length(self, tokens: list[int], n_ctx: int) -> int:
        """The tokens before the first turn, found by comparing with a prompt that has other turns."""
        system = self.messages[: leading_system(self.messages)]
        other = self._try_encode([*system, {"role": "user", "content": ""}], n_ctx)
        return max(ANCHOR_TOKENS, sum(takewhile(bool, map(operator.eq, tokens, other))))

    def _thinking(self, rendered: str) -> Thinking:
        thinking = thinking_after(rendered, self.template.thought if self.may_think else None)
        return "never" if thinking == "may" and self.rendering.continue_final else thinking


def start_conversation(chat: Chat, template: ChatTemplate, grammar: Grammar | None) -> Conversation:
    messages, tools = chat.messages, chat.tools
    last = messages[-1]
    can_continue = last["role"] == "assistant" and "tool_calls" not in last
    generation_prompt, continue_final = chat.add_generation_prompt, chat.continue_final_message
    if continue_final is None:
        continue_final = can_continue and not generation_prompt
    if continue_final and (generation_prompt or not can_continue):
        raise InvalidRequest(
            "`continue_final_message` needs a last message of the assistant's without tool calls, "
            "and no `add_generation_prompt`.",
            "continue_final_message",
        )

    bare_calls = not (grammar and tools.allowed)  # a bare call could not be told from an answer in JSON
    if tools.offered:
        template = template.for_tools(bare_calls=bare_calls)
    support = template.tool_support(bare_calls=bare_calls)
    rendering = Rendering(
        tools=[tool.definition for tool in tools.offered if support.lists_tools or tools.allowed],
        tool_support=support,
        variables=_template_variables(chat, template),
        continue_final=continue_final,
        generation_prompt=not continue_final and generation_prompt is not False,
        pictures=chat.pictures,
        eyes=chat.eyes,
    )
    may_think = grammar is None or grammar.kind == "json_schema"
    unused = [name for name in chat.template_variables if not template.reads(name)]
    reads_effort, budget = _reads_effort(template), _effort_budget(chat.reasoning_effort, template)
    return Conversation(
        template, messages, tools, support.format, rendering, may_think, unused, reads_effort, budget
    )


def _reads_effort(template: ChatTemplate) -> bool:
    return template.reads("reasoning_effort") or template.capabilities.thinking_switch is not None


def _effort_budget(effort: object, template: ChatTemplate) -> int | None:
    """A template that reads the effort needs no cap, except that few of them can turn thinking off."""
    if not isinstance(effort, str) or (template.reads("reasoning_effort") and effort != "none"):
        return None
    return EFFORT_BUDGETS.get(effort)


def _template_variables(chat: Chat, template: ChatTemplate) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if chat.thinking and (switch := template.capabilities.thinking_switch):
        variables[switch] = True
    effort = chat.reasoning_effort
    if effort not in (None, "") and _reads_effort(template):
        if not isinstance(effort, str):
            raise InvalidRequest(
                f"`reasoning_effort` must be a string, not {show(effort)}.", "reasoning_effort"
            )
        if template.reads("reasoning_effort"):
            variables["reasoning_effort"] = effort
        elif switch := template.capabilities.thinking_switch:
            variables[switch] = effort != "none"

    for name, value in chat.template_variables.items():
        if template.is_reserved(name):
            raise InvalidRequest(f"`chat_template_kwargs` may not set {show(name)}.", "chat_template_kwargs")
        if template.reads(name):
            variables[name] = value
    return variables


def _all_text(message: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "".join([message["content"], *calls])
