"""llama.cpp's routes, with its response fields."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from model_runtime.request import Delta, InvalidRequest
from model_runtime.settings import Settings
from serve_app.config.fields import mistyped
from serve_app.dialects.logprobs import llama_logprobs
from serve_app.generation.catalog import ModelText
from serve_app.generation.chat.conversation import read_conversation
from serve_app.generation.draft import Draft, Plan, settle, unused_fields
from serve_app.generation.generation import Json, Writer, generate
from serve_app.generation.prompts import encode_mixed, read_prompts
from serve_app.http.body import MAX_BODY_BYTES, Fields
from serve_app.http.encoding import encode_json, encode_large
from serve_app.http.exchange import Exchange

_STOP_TYPES = {"eos": "eos", "stop": "word"}


async def completion(exchange: Exchange) -> None:
    await generate(exchange, exchange.body.take("model", str), _read_completion)


def _read_completion(draft: Draft) -> Writer:
    body = draft.body
    body.refuse("image_data", "this server handles text only")
    body.refuse("lora", "name the adapter in `model`")
    stream, wanted = body.take("stream", bool, False), body.take("response_fields", list, [])
    if not all(isinstance(path, str) for path in wanted) or len(wanted) > 64:
        raise mistyped("response_fields", "a list of at most 64 strings", wanted)
    return _CompletionWriter(draft, draft.plan(read_prompts(draft, "prompt")), stream, wanted)


class _CompletionWriter(Writer):
    def __init__(self, draft: Draft, plan: Plan, stream: bool, wanted: list[str]) -> None:
        super().__init__(draft, plan, stream)
        self._wanted = wanted
        self._prompt_texts = [self.codec.decode(prompt.tokens) for prompt in plan.prompts]
        self._num_tokens = [0] * self.num_choices

    def events(self, delta: Delta) -> list[Json]:
        """Clients stop reading at `stop: true`, and some take no text from that event, so it holds none."""
        events = [self._progress(delta)] if delta.text or delta.tokens else []
        if delta.finish:
            events.append(self._result(self._progress(Delta(delta.choice))))
        return events

    def whole(self, choices: list[Delta]) -> Any:
        results = [self._result(self._progress(choice)) for choice in choices]
        return results if len(results) > 1 else results[0]

    def _progress(self, delta: Delta) -> Json:
        self._num_tokens[delta.choice] += len(delta.tokens)
        progress = {
            "index": delta.choice,
            "content": delta.text,
            "tokens": delta.tokens if self.stream or self.settings.return_tokens else (),
            "stop": False,
            "tokens_predicted": self._num_tokens[delta.choice],
            "tokens_evaluated": len(self.plan.prompts[delta.choice // self.settings.n].tokens),
        }
        if self.settings.top_logprobs is not None:
            progress["completion_probabilities"] = llama_logprobs(
                self.codec.vocabulary.token_bytes, delta.logprobs, self.settings.post_sampling_probs
            )
        return progress

    def _result(self, progress: Json) -> Json:
        choice = progress["index"]
        finish, prompt = self.finishes[choice], choice // self.settings.n
        request = self.plan.requests[prompt]
        in_force = {
            "seed": request.seed,
            "max_tokens": request.max_tokens,
            "n_predict": request.max_tokens,
            "n_ctx": request.context.n_ctx,
            "n_keep": request.context.n_keep,
            "n_discard": request.context.n_discard,
            "stream": self.stream,
        }
        result = progress | {
            "id": self.id,
            "stop": True,
            "model": self.plan.model,
            "prompt": self._prompt_texts[prompt],
            # Biases and grammars can be large, so only the first choice repeats them.
            "generation_settings": (_described(self.settings) if choice == 0 else {}) | in_force,
            "stop_type": _STOP_TYPES.get(finish.reason, "limit"),
            "stopping_word": finish.stop_text or "",
            "tokens_cached": finish.cached_tokens,
            "truncated": bool(
                finish.shifts or finish.reason == "context_full" or self.plan.prompts[prompt].truncated_tokens
            ),
            **self.report(choice),
        }
        return _selected(result, self._wanted) if self._wanted else result


def _selected(result: Json, paths: list[str]) -> Json:
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


def _described(settings: Settings) -> Json:
    """The settings as fields that a request could send back."""
    described = {name: getattr(settings, name) for name in Settings.__slots__ if name != "grammar"}
    described["n_probs"] = described.pop("top_logprobs") or 0
    if settings.grammar:
        kind = settings.grammar.kind
        described[kind if kind in ("json_schema", "regex") else "grammar"] = settings.grammar.source
    return described


async def tokenize(exchange: Exchange) -> None:
    await _answer_with_text_model(exchange, _tokenize)


async def detokenize(exchange: Exchange) -> None:
    await _answer_with_text_model(exchange, _detokenize)


async def apply_template(exchange: Exchange) -> None:
    await _answer_with_text_model(exchange, _apply_template, takes_any_field=True)


async def _answer_with_text_model(
    exchange: Exchange, answer: Callable[[Fields, ModelText], Json], takes_any_field: bool = False
) -> None:
    _, text = await exchange.find_text_model(exchange.body.take("model", str))

    def work() -> bytes:
        payload = answer(exchange.body, text)
        unused_fields(exchange.body, exchange.server.config.strict_fields and not takes_any_field)
        return encode_large(payload)

    await exchange.respond(await exchange.off_loop(work))


def _tokenize(body: Fields, text: ModelText) -> Json:
    content, add_special = body.require("content", object), body.take("add_special", bool, False)
    if body.take("parse_special", bool, True):
        tokens = [
            token for piece in encode_mixed(text.codec, content, "content", add_special) for token in piece
        ]
    elif isinstance(content, str):
        tokens = text.codec.encode("", add_special=add_special) + text.template.controls.encode_as_text(
            content
        )
    else:
        raise mistyped("content", "text if `parse_special` is false", content)
    if not body.take("with_pieces", bool, False):
        return {"tokens": tokens}
    token_bytes = text.codec.vocabulary.token_bytes
    entries = {token: {"id": token, "piece": _piece(token_bytes[token])} for token in set(tokens)}
    return {"tokens": [entries[token] for token in tokens]}


def _piece(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def _detokenize(body: Fields, text: ModelText) -> Json:
    tokens = body.require("tokens", list)
    text.codec.check_ids(tokens, "tokens")
    if sum(len(text.codec.vocabulary.token_bytes[token]) for token in tokens) > 2 * MAX_BODY_BYTES:
        raise InvalidRequest(f"`tokens` spell over {2 * MAX_BODY_BYTES // 2**20} MiB of text.", "tokens")
    return {"content": text.codec.decode(tokens)}


def _apply_template(body: Fields, text: ModelText) -> Json:
    conversation = read_conversation(body, text.template, grammar=None)
    return {"prompt": conversation.template.controls.restore(conversation.render(conversation.messages))}


async def props(exchange: Exchange) -> None:
    target, text = await exchange.find_text_model(exchange.request.query_params.get("model"))
    config, pretrained = target.model.config, text.codec.vocabulary.pretrained
    settings = settle(config.defaults, {}, text)
    n_ctx = min(await target.model.service.window(), settings.n_ctx or 2**31)
    replicas = await exchange.server.monitor.replicas(exchange.caller)
    parameters = _described(settings) | {"n_predict": config.default_max_tokens, "cache_salt": ""}
    payload = {
        "default_generation_settings": {"n_ctx": n_ctx, "params": parameters},
        "total_slots": sum(replica.num_slots for replica in replicas if replica.model == config.name),
        "model_alias": target.name,
        "model_path": config.name,  # the real one is the operator's business
        "chat_template": text.template.source,
        "bos_token": pretrained.bos_token or "",
        "eos_token": pretrained.eos_token or "",
        "modalities": {"vision": False, "audio": False},
        "build_info": f"slotwise {version('slotwise')}",
    }
    await exchange.respond(encode_json(payload))


async def slots(exchange: Exchange) -> None:
    """The caller's running choices, then the idle slots. Those of other tenants are left out."""
    rows: list[Json] = []
    for replica in await exchange.server.monitor.replicas(exchange.caller):
        where = {"model": replica.model, "replica": replica.replica}
        rows += [where | {"is_processing": True, **asdict(slot)} for slot in replica.slots]
        rows += [where | {"is_processing": False, "state": "idle"}] * (replica.num_slots - replica.busy_slots)
    await exchange.respond(encode_json([{"id": number, **row} for number, row in enumerate(rows)]))
