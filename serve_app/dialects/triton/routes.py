"""Triton's generate extension, with the field names of TensorRT-LLM's models."""

from functools import partial
from typing import Any

from model_runtime.request import Delta, InvalidRequest
from serve_app.config.fields import MAX_STRING_CHARACTERS, mistyped, show
from serve_app.dialects.logprobs import llama_logprobs
from serve_app.generation.draft import Draft, Plan
from serve_app.generation.generation import Json, Writer, finish_reason, generate
from serve_app.generation.prompts import read_prompts
from serve_app.http.exchange import Exchange


async def generate_whole(exchange: Exchange) -> None:
    await _generate(exchange, stream=False)


async def generate_stream(exchange: Exchange) -> None:
    await _generate(exchange, stream=True)


async def _generate(exchange: Exchange, stream: bool) -> None:
    body = exchange.body
    for group in ("parameters", "sampling_parameters"):
        for name, value in body.take(group, dict, {}).items():
            if value is not None and body.unread.setdefault(name, value) not in (
                value,
            ):  # `in` holds for NaN too
                raise InvalidRequest(f"{show(name)} is given twice, with different values.", group)
    if body.take("return_log_probs", bool):
        body.unread.setdefault("logprobs", True)
    await generate(exchange, exchange.request.path_params["name"], partial(_read, stream=stream))


def _read(draft: Draft, stream: bool) -> Writer:
    body = draft.body
    body.refuse("image_input", "this server handles text only")
    if body.take("beam_width", int, 1) != 1:
        raise InvalidRequest("`beam_width` must be 1: there is no beam search.", "beam_width")
    if body.take("stream", bool, stream) != stream:
        body.ignored.append("stream")  # the route decides
    client_id, echo = body.take("id", str), not body.take("exclude_input_in_output", bool, True)
    if client_id and len(client_id) > MAX_STRING_CHARACTERS:  # every event repeats it
        raise mistyped("id", f"at most {MAX_STRING_CHARACTERS} characters long", client_id)
    return _TritonWriter(draft, draft.plan(read_prompts(draft, "text_input")), stream, client_id, echo)


class _TritonWriter(Writer):
    def __init__(self, draft: Draft, plan: Plan, stream: bool, client_id: str | None, echo: bool) -> None:
        super().__init__(draft, plan, stream)
        self._envelope = {"id": client_id or self.id, "model_name": plan.model, "model_version": "1"}
        texts = [self.codec.decode(p.tokens) if p.text is None else p.text for p in plan.prompts if echo]
        self._echoes = dict(enumerate(text for text in texts for _ in range(self.settings.n)))

    def events(self, delta: Delta) -> list[Json]:
        if not (delta.text or delta.finish or delta.logprobs):
            return []
        event = self._envelope | {"index": delta.choice} | self._outputs(delta)
        return [event | self._ending() if self.finished else event]

    def whole(self, choices: list[Delta]) -> Any:
        """As in Triton, several choices turn each output into a list."""
        outputs = [self._outputs(choice) for choice in choices]
        columns = {name: [output[name] for output in outputs] for name in outputs[0]}
        return self._envelope | (columns if len(outputs) > 1 else outputs[0]) | self._ending()

    def _outputs(self, delta: Delta) -> Json:
        text = self._echoes.pop(delta.choice, "") + delta.text
        outputs: Json = {"text_output": text, "finish_reason": finish_reason(delta.finish)}
        if self.settings.top_logprobs is not None:
            scores = llama_logprobs(self.codec.vocabulary.token_bytes, delta.logprobs, as_probabilities=False)
            outputs |= {"output_log_probs": [score["logprob"] for score in scores], "logprobs": scores}
        return outputs

    def _ending(self) -> Json:
        return {"usage": self.usage(), **self.report()}
