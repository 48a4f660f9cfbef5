"""POST /v1/chat/completions"""

import secrets

from model_runtime.request import Delta, Finish
from serve_app.dialects.logprobs import chat_logprobs
from serve_app.dialects.openai.writer import OpenAIWriter, read_streaming
from serve_app.generation.chat.conversation import read_conversation
from serve_app.generation.chat.grammar import shape_reply
from serve_app.generation.chat.reply import Piece, ReplyParser, ReplyShape
from serve_app.generation.draft import Draft, Plan
from serve_app.generation.generation import Json, Writer, finish_reason, generate
from serve_app.http.exchange import Exchange


async def chat_completions(exchange: Exchange) -> None:
    await generate(exchange, exchange.body.take("model", str), _read)


def _read(draft: Draft) -> Writer:
    body = draft.body
    body.refuse("audio", "this server handles text only")
    body.refuse("web_search_options", "this server reaches nothing outside")
    if body.unread.get("modalities") == ["text"]:
        body.take("modalities", list)
    body.refuse("modalities", "this server handles text only")
    stream, include_usage = read_streaming(body)
    conversation = read_conversation(body, draft.text.template, draft.settings.grammar)
    prompt, thinking = conversation.to_prompt(draft)
    shape = shape_reply(draft, conversation, thinking)
    if body.choose("reasoning_format", "auto", "deepseek", "none") == "none" and shape.calls is None:
        shape = ReplyShape()
    markers = conversation.template.marker_ids.values() if thinking != "never" or shape.calls else ()
    plan = draft.plan([prompt], visible_tokens=frozenset(markers))
    return _ChatWriter(draft, plan, stream, include_usage, shape)


class _ChatWriter(OpenAIWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(
        self, draft: Draft, plan: Plan, stream: bool, include_usage: bool, shape: ReplyShape
    ) -> None:
        super().__init__(draft, plan, stream, include_usage)
        self._parsers = [ReplyParser(shape) for _ in range(self.num_choices)]
        self._calls_sent = [0] * self.num_choices
        self._unopened = set(range(self.num_choices))

    def streamed_choices(self, delta: Delta) -> list[Json]:
        index = delta.choice
        changes = [self._change(index, piece) for piece in self._pieces(delta)]
        if index in self._unopened:
            # Apart from the first text and its log probabilities, which OpenAI's client would count twice.
            self._unopened.remove(index)
            changes = [{"role": "assistant", "content": None}, *(changes or [{}] * bool(delta.logprobs))]
        elif delta.logprobs and not changes:
            changes = [{}]
        choices: list[Json] = [
            {"index": index, "delta": c, "logprobs": None, "finish_reason": None} for c in changes
        ]
        if delta.logprobs:
            choices[-1]["logprobs"] = chat_logprobs(self.codec.vocabulary.token_bytes, delta.logprobs)
        if delta.finish:
            last = (
                {} if self._calls_sent[index] else {"content": ""}
            )  # so that an empty answer is "", not null
            reason = self._finish_reason(index, delta.finish)
            choices.append({"index": index, "delta": last, "logprobs": None, "finish_reason": reason})
        return choices

    def whole_choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        for kind, text in self._pieces(delta):
            if kind == "call":
                message.setdefault("tool_calls", []).append(_new_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[kind] = (message.get(kind) or "") + text
        if "tool_calls" not in message:
            message["content"] = message["content"] or ""
        scored = self.settings.top_logprobs is not None
        return {
            "index": delta.choice,
            "message": message,
            "logprobs": chat_logprobs(self.codec.vocabulary.token_bytes, delta.logprobs) if scored else None,
            "finish_reason": self._finish_reason(delta.choice, delta.finish),
        }

    def _pieces(self, delta: Delta) -> list[Piece]:
        return self._parsers[delta.choice].feed(delta.text, ended=delta.finish is not None)

    def _change(self, index: int, piece: Piece) -> Json:
        kind, text = piece
        if kind == "call":
            self._calls_sent[index] += 1
            call = _new_call(text)
        elif kind == "arguments":
            call = {"function": {"arguments": text}}
        else:
            return {kind: text}
        return {"tool_calls": [{"index": self._calls_sent[index] - 1, **call}]}

    def _finish_reason(self, index: int, finish: Finish | None) -> str | None:
        reason = finish_reason(finish)
        return "tool_calls" if reason == "stop" and self._parsers[index].ends_with_call else reason


def _new_call(name: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": ""},
    }
