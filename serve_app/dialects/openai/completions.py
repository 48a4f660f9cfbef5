"""POST /v1/completions"""

from model_runtime.request import Delta, InvalidRequest
from serve_app.dialects.logprobs import CompletionLogprobs
from serve_app.dialects.openai.writer import OpenAIWriter, read_streaming
from serve_app.generation.draft import Draft, Plan
from serve_app.generation.generation import Json, Writer, finish_reason, generate
from serve_app.generation.prompts import read_prompts
from serve_app.http.exchange import Exchange

MAX_ECHOED_SCORES = 2**21  # repeating them for each choice costs the sender no tokens, and us memory


async def completions(exchange: Exchange) -> None:
    await generate(exchange, exchange.body.take("model", str), _read)


def _read(draft: Draft) -> Writer:
    body = draft.body
    body.refuse("suffix", "text is only continued, not filled in")
    if body.take("best_of", int, 1) not in (1, draft.settings.n):
        raise InvalidRequest("`best_of` is not supported: ask for `n` choices with `logprobs`.", "best_of")
    stream, include_usage = read_streaming(body)
    echo = body.take("echo", bool, False)
    prompts = read_prompts(draft, "prompt")
    alternatives = draft.settings.top_logprobs if echo else None
    if alternatives is not None:
        num_scores = sum(len(prompt.tokens) for prompt in prompts) * draft.settings.n * (alternatives + 1)
        if num_scores > MAX_ECHOED_SCORES:
            message = (
                f"`echo` would report {num_scores} log probabilities, over the limit of {MAX_ECHOED_SCORES}."
            )
            raise InvalidRequest(message, "echo")
    plan = draft.plan(prompts, prompt_logprobs=alternatives is not None)
    return _CompletionWriter(draft, plan, stream, include_usage, echo)


class _CompletionWriter(OpenAIWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, draft: Draft, plan: Plan, stream: bool, include_usage: bool, echo: bool) -> None:
        super().__init__(draft, plan, stream, include_usage)
        self._echoes = [
            self.codec.decode(p.tokens) if p.text is None else p.text for p in plan.prompts if echo
        ]
        self._unechoed = set(range(self.num_choices if echo else 0))
        num_scored = 0 if self.settings.top_logprobs is None else self.num_choices
        self._logprobs = [CompletionLogprobs(self.codec.vocabulary.token_bytes) for _ in range(num_scored)]

    def streamed_choices(self, delta: Delta) -> list[Json]:
        has_news = delta.text or delta.finish or delta.logprobs or delta.choice in self._unechoed
        return [self.whole_choice(delta)] if has_news else []

    def whole_choice(self, delta: Delta) -> Json:
        text, logprobs = delta.text, None
        if delta.choice in self._unechoed:
            self._unechoed.remove(delta.choice)
            text = self._echo(delta) + text
        if self._logprobs:
            self._logprobs[delta.choice].add(delta.logprobs)
            logprobs = self._logprobs[delta.choice].take()
        reason = finish_reason(delta.finish)
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _echo(self, delta: Delta) -> str:
        prompt = delta.choice // self.settings.n
        text, first = self._echoes[prompt], self.plan.prompts[prompt].tokens[0]
        if self._logprobs:
            logprobs = self._logprobs[delta.choice]
            logprobs.add_unscored(first)
            if first in self.codec.vocabulary.special_ids and not text.startswith(self.codec.decode([first])):
                logprobs.offset = 0  # the tokenizer added it, so it takes no room in the text
            logprobs.add(delta.prompt_logprobs)
            logprobs.offset = len(text)
        return text
