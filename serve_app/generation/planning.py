"""Turn a request into what the engine runs: one `GenerationRequest` for each prompt. This blocks."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from model_runtime.context import resolve_context
from model_runtime.errors import InvalidRequest
from model_runtime.request import GenerationRequest, ThinkingLimit
from model_runtime.settings import Settings
from model_runtime.text.thought import ThoughtMarkers
from serve_app.generation.catalog import ModelText
from serve_app.generation.chat.conversation import Chat, Conversation, start_conversation
from serve_app.generation.chat.reply import ReplyShape
from serve_app.generation.chat.sight import as_sent
from serve_app.generation.chat.thinking import closing_text, thinking_after, thought_markers
from serve_app.generation.infill import Infill, encode_infill, infill_tokens
from serve_app.generation.loose_tools import checked_reply
from serve_app.generation.prompts import Prompt, PromptLimit, encode_plain
from serve_app.generation.request import Request
from serve_app.generation.settings import resolve_settings, unused_settings

MAX_CHOICES = 256
_PROMPT_END_TOKENS = 64  # enough to hold a thought's marker, and the whitespace after it


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """A request that is checked and tokenized. The four sequences have one item for each prompt."""

    prompts: Sequence[Prompt]
    requests: Sequence[GenerationRequest]
    adjusted: Sequence[dict[str, int]]  # the settings that were clamped
    thoughts: Sequence[ThoughtMarkers | None]  # None if the answer cannot begin with a thought
    settings: Settings
    unused_settings: list[str]
    conversation: Conversation | None  # of a chat
    reply_shape: ReplyShape

    @property
    def num_choices(self) -> int:
        return len(self.requests) * self.settings.n

    def uses_effort(self, spellings: Collection[str]) -> bool:
        """Whether a chat's `reasoning_effort` has an effect. `spellings` are the settings that were sent."""
        assert self.conversation
        is_budget = bool(self.requests[0].thinking_limit) and "thinking_budget" not in spellings
        return self.conversation.reads_effort or (is_budget and self.conversation.effort_budget is not None)

    def prompt_of(self, choice: int) -> Prompt:
        return self.prompts[choice // self.settings.n]


def make_plan(request: Request, text: ModelText, window: int) -> Plan:
    """`window` is the model's, in tokens. Raises InvalidRequest."""
    config, given = request.target.model.config, request.input
    deadline = request.deadline or time.time() + config.request_timeout
    settings = resolve_settings(request, text)
    memo = text.codec.memo.scoped(request.caller.share, settings.cache_salt)
    limit = PromptLimit(settings, window, config.max_prompt_tokens, memo)
    conversation, shape, score_prompts = None, ReplyShape(), False
    visible_tokens: frozenset[int] = frozenset()
    prefill, left_free = "", list[str]()

    if isinstance(given, Chat):
        conversation = start_conversation(given, text.template, settings.grammar)
        prompt, thinking = conversation.to_prompt(text.codec, limit)
        prompt = replace(prompt, truncated_messages=as_sent(prompt.truncated_messages, given.origins))
        prompts, param = [prompt], request.spelling("grammar")
        if settings.grammar:
            prefill = conversation.prefill(text.codec.decode(prompt.tokens[-_PROMPT_END_TOKENS:]))
        shape, grammar, left_free = checked_reply(conversation, thinking, settings.grammar, param)
        thought = conversation.template.thought
        thoughts = [thought_markers(thought, thinking)]
        if conversation.effort_budget is not None and "thinking_budget" not in request.settings:
            settings = replace(settings, thinking_budget=conversation.effort_budget)
        if grammar:
            settings = replace(settings, grammar=grammar)
        if thinking != "never" or shape.calls:
            visible_tokens = frozenset(conversation.template.marker_ids.values())
        if not (given.separate_reasoning or shape.calls):
            shape = ReplyShape()
    elif len(given.contents) * settings.n > MAX_CHOICES:
        param = request.spelling("n") if settings.n > 1 else "prompt"
        raise InvalidRequest(f"`n` times the number of prompts must be at most {MAX_CHOICES}.", param)
    elif isinstance(given, Infill):
        markers = infill_tokens(text.codec, given.param)
        prompts = encode_infill(given, markers, text.codec, text.template.controls, limit)
        settings = replace(settings, stop_token_ids=(*settings.stop_token_ids, *markers.ends))
        thought, thoughts = None, [None] * len(prompts)
    else:
        prompts = encode_plain(given, text.codec, limit)
        score_prompts = given.score and settings.top_logprobs is not None
        thought = None if settings.grammar else text.template.thought  # it holds from the first token
        ends = (text.codec.decode(prompt.tokens[-_PROMPT_END_TOKENS:]) for prompt in prompts)
        thoughts = [thought_markers(thought, thinking_after(end, thought)) for end in ends]

    limits: list[ThinkingLimit | None] = [None] * len(prompts)
    unused, budget = unused_settings(request, settings) + left_free, settings.thinking_budget
    if budget is not None and budget >= 0:
        if thought and any(thoughts):
            closing = text.codec.encode_continuation(
                closing_text(thought, has_grammar=bool(settings.grammar))
            )
            limits = [ThinkingLimit(each, budget, closing) if each else None for each in thoughts]
        elif "thinking_budget" in request.settings:
            unused.append(request.spelling("thinking_budget"))

    ceiling = min(config.max_output_tokens, request.caller.max_output_tokens or config.max_output_tokens)
    max_tokens = min(
        config.default_max_tokens if settings.max_tokens is None else settings.max_tokens, ceiling
    )
    lowered = {} if request.settings.get("max_tokens") in (None, max_tokens) else {"max_tokens": max_tokens}
    # 31 bits, so that any client can send a reported seed back.
    seed = secrets.randbits(31) if settings.seed is None else settings.seed

    requests, adjusted = [], []
    for index, prompt in enumerate(prompts):
        context, clamped = resolve_context(settings, window, len(prompt.tokens), prompt.default_keep)
        adjusted.append(lowered | clamped)
        requests.append(
            GenerationRequest(
                request_id=request.id if len(prompts) == 1 else f"{request.id}-{index}",
                prompt=tuple(prompt.tokens),
                settings=settings,
                context=context,
                seed=seed,
                max_tokens=max_tokens,
                deadline=deadline,
                share=request.caller.share,
                priority=request.priority,
                flex=request.flex,
                key_name=request.caller.key_name,
                user=request.user,
                client_request_id=request.client_request_id,
                adapter=request.target.adapter,
                prompt_logprobs=score_prompts,
                visible_tokens=visible_tokens,
                thinking_limit=limits[index],
                checkpoints=prompt.checkpoints,
                pictures=prompt.pictures,
                prefill=prefill,
            )
        )
    return Plan(
        prompts=prompts,
        requests=requests,
        adjusted=adjusted,
        thoughts=thoughts,
        settings=settings,
        unused_settings=unused,
        conversation=conversation,
        reply_shape=shape,
    )
