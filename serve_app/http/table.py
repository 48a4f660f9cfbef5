"""Every route of the API. The router and the OpenAPI document both derive from this table."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from serve_app.dialects.llama import routes as llama
from serve_app.dialects.openai import chat, completions, embeddings
from serve_app.dialects.triton import routes as triton
from serve_app.http import operations
from serve_app.http.encoding import encode_json
from serve_app.http.exchange import Access, Exchange


@dataclass(frozen=True, slots=True)
class Operation:
    method: Literal["GET", "POST"]
    path: str
    handle: Callable[[Exchange], Awaitable[None]]
    summary: str
    schemas: str = ""  # the document's NAMERequest and NAMEResponse describe it
    access: Access = "tenant"
    id_prefix: str = "req"


async def _openapi(exchange: Exchange) -> None:
    await exchange.respond(_document())


@cache
def _document() -> bytes:
    from serve_app.http.openapi import build_document

    return encode_json(build_document(OPERATIONS))


_MODEL = "/v2/models/{name:path}"  # a Hub id holds a slash

# fmt: off
OPERATIONS = (
    Operation("POST", "/v1/chat/completions", chat.chat_completions, "Answer a conversation", "Chat",
              id_prefix="chatcmpl"),
    Operation("POST", "/v1/completions", completions.completions, "Continue prompts", "Completion",
              id_prefix="cmpl"),
    Operation("POST", "/v1/embeddings", embeddings.embeddings, "Embed texts", "Embedding"),
    Operation("GET", "/v1/models", operations.list_models, "List the caller's models and adapters", "Models"),
    Operation("GET", "/v1/models/{id:path}", operations.get_model, "Describe one of them", "Model"),

    Operation("POST", "/completion", llama.completion, "Continue, as llama.cpp does", "LlamaCompletion"),
    Operation("POST", "/tokenize", llama.tokenize, "Turn text into token ids", "Tokenize"),
    Operation("POST", "/detokenize", llama.detokenize, "Turn token ids into text", "Detokenize"),
    Operation("POST", "/apply-template", llama.apply_template, "Show a conversation's prompt", "Template"),
    Operation("GET", "/props", llama.props, "A model's window, defaults and chat template"),
    Operation("GET", "/slots", llama.slots, "The caller's running choices, and the idle slots", "Slots"),

    Operation("POST", f"{_MODEL}/generate", triton.generate_whole, "Continue, as Triton does", "Triton"),
    Operation("POST", f"{_MODEL}/generate_stream", triton.generate_stream, "The same, streamed", "Triton"),

    Operation("GET", "/health", operations.health, "503 until a model can answer", "Health", access="open"),
    Operation("GET", "/livez", operations.livez, "200 while this ingress runs", access="open"),
    Operation("GET", "/metrics", operations.metrics, "Prometheus metrics of the service", access="metrics"),
    Operation("GET", "/status", operations.status, "Each replica's slots, queue and KV blocks"),
    Operation("GET", "/openapi.json", _openapi, "This document"),
)
# fmt: on
