"""POST /v1/embeddings"""

import base64
import struct
from typing import Any

from model_runtime.request import InvalidRequest
from serve_app.config.fields import mistyped
from serve_app.generation.draft import unused_fields
from serve_app.http.encoding import encode_large
from serve_app.http.exchange import Exchange
from serve_app.replica.service import EmbeddingRequest, Embeddings, EmbeddingService

MAX_INPUTS = 2048
MAX_INPUT_LENGTH = 256 * 1024  # characters or ids; a replica tokenizes each input in one piece


async def embeddings(exchange: Exchange) -> None:
    body, caller = exchange.body, exchange.caller
    target = await exchange.find_model(body.take("model", str), embedding=True)
    await exchange.admit()
    as_base64 = body.choose("encoding_format", "float", "base64") == "base64"
    dimensions = body.take("dimensions", int)
    if dimensions is not None and not 1 <= dimensions < 2**31:
        raise mistyped("dimensions", "at least 1, and at most the model's", dimensions)
    inputs = await exchange.off_loop(lambda: _read_inputs(body.require("input", object)))
    ignored = unused_fields(body, exchange.server.config.strict_fields)

    service: EmbeddingService = target.model.service
    result = await service.embed(
        EmbeddingRequest(
            request_id=exchange.id,
            inputs=inputs,
            share=caller.share,
            key_name=caller.key_name,
            dimensions=dimensions,
        )
    )
    await exchange.respond(await exchange.off_loop(lambda: _write(result, target.name, as_base64, ignored)))


def _read_inputs(given: Any) -> list[Any]:
    is_single = isinstance(given, str) or _is_token_list(given)
    inputs = [given] if is_single else given
    if not isinstance(inputs, list):
        raise mistyped("input", "text, token ids, or a list of either", given)
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise InvalidRequest(f"`input` must hold from 1 to {MAX_INPUTS} inputs.", "input")
    if not (all(isinstance(item, str) and item for item in inputs) or all(map(_is_token_list, inputs))):
        raise InvalidRequest("`input` must be all text or all lists of token ids, and none empty.", "input")
    if max(map(len, inputs)) > MAX_INPUT_LENGTH:
        message = f"An input is over {MAX_INPUT_LENGTH} characters or ids long."
        raise InvalidRequest(message, "input", "context_length_exceeded")
    return inputs


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(t) is int and 0 <= t < 2**31 for t in value)


def _write(result: Embeddings, model: str, as_base64: bool, ignored: list[str]) -> bytes:
    def values(vector: bytes) -> Any:
        return (
            base64.b64encode(vector).decode() if as_base64 else struct.unpack(f"<{len(vector) // 4}f", vector)
        )

    data = [{"object": "embedding", "index": i, "embedding": values(v)} for i, v in enumerate(result.vectors)]
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    return encode_large(
        {"object": "list", "model": model, "data": data, "usage": usage, "slotwise": {"ignored": ignored}}
    )
