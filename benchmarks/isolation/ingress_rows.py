"""Inputs that make work for an ingress."""

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import Any

from benchmarks.isolation.load import EMBEDDER, Load, Row, Sender, plain_body, repeat

_MIB = 2**20
_SHORT = {"prompt": "a", "max_tokens": 1}
_COMPLETE, _CHAT = "/v1/completions", "/v1/chat/completions"


def _words(num_bytes: int = 8 * _MIB - 1024) -> str:
    return "word " * (num_bytes // 5)


def _keys(count: int) -> dict[str, int]:
    return {f"{number:x}": 0 for number in range(count)}


def _chat(*messages: Any, **fields: Any) -> dict[str, Any]:
    return {"messages": [*messages, {"role": "user", "content": "a"}], "max_tokens": 1, **fields}


def _raw(connections: int, make_bytes: Callable[[Sender], bytes], *, read: bool = True) -> Load:
    """Keep that many connections open, each of which sends these bytes and then waits."""

    async def load(sender: Sender) -> None:
        data = make_bytes(sender)

        async def connect() -> None:
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_connection("127.0.0.1", sender.port, limit=1024)
                sender.outcomes["connected"] += 1
                try:
                    writer.write(data)
                    while await (reader.read(65536) if read else asyncio.sleep(60)):
                        pass
                finally:
                    writer.transport.abort()
            await asyncio.sleep(1)

        await sender.keep(connections, connect)

    return load


def _head(sender: Sender, path: str, framing: str) -> bytes:
    return (
        f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {sender.key}\r\n{framing}\r\n\r\n".encode()
    )


def _unread(sender: Sender) -> bytes:
    body = json.dumps({"content": _words(_MIB), "with_pieces": True}).encode()
    return _head(sender, "/tokenize", f"Content-Length: {len(body)}") + body


def _unfinished(sender: Sender) -> bytes:
    return _head(sender, _COMPLETE, f"Content-Length: {8 * _MIB}") + b" " * (8 * _MIB - 1)


def _tiny_chunks(sender: Sender) -> bytes:
    framing = "Connection: close\r\nTransfer-Encoding: chunked"
    return _head(sender, _COMPLETE, framing) + b"1\r\n \r\n" * _MIB + b"0\r\n\r\n"


def _get(path: str, **options: Any) -> Load:
    return lambda sender: sender.keep(64, lambda: sender.send(path, **options))


def _hang_ups(path: str, make_body: Callable[[], Any], after_s: float) -> Load:
    """Send whole requests, and disconnect soon after each."""

    async def load(sender: Sender) -> None:
        body = json.dumps(make_body()).encode()

        async def hang_up() -> None:
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_connection("127.0.0.1", sender.port)
                with contextlib.closing(writer):
                    writer.write(_head(sender, path, f"Content-Length: {len(body)}") + body)
                    await writer.drain()
                    sender.outcomes["sent"] += 1
                    await asyncio.sleep(after_s)

        await sender.keep(16, hang_up)

    return load


def _calls(count: int, num_values: int) -> dict[str, Any]:
    call = {"function": {"name": "f", "arguments": json.dumps([0] * num_values, separators=(",", ":"))}}
    return _chat({"role": "assistant", "tool_calls": [call] * count})


def _embeddings(name: str, make_input: Callable[[], Any], expect: str = "200", **limits: int) -> Row:
    load = repeat("/v1/embeddings", lambda: {"model": EMBEDDER, "input": make_input()})
    return Row(name, load, expect, limits, needs_embedder=True)


_FUNCTION = {"function": {"name": "f"}}
_ALLOWED = {"type": "allowed_tools", "allowed_tools": {"tools": [_FUNCTION] * 250_000 + [{}]}}
_ECHO = {"echo": True, "logprobs": 20, "n": 48}

ROWS = [
    # Connections
    Row("unfinished-headers", _raw(2000, lambda _: b"POST /completion HTTP/1.1\r\nHost: x"), "connected"),
    Row("huge-headers", _raw(16, lambda _: b"GET /livez HTTP/1.1\r\n" + b"a:b\r\n" * _MIB), "connected"),
    Row("pipelining", _raw(16, lambda _: b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n" * 50_000), "connected"),
    Row("unfinished-bodies", _raw(64, _unfinished), "connected"),
    Row("idle-bodies", _raw(2000, lambda sender: _head(sender, _COMPLETE, "Content-Length: 9")), "connected"),
    Row("tiny-chunks", _raw(8, _tiny_chunks), "connected"),
    Row("unread-responses", _raw(64, _unread, read=False), "connected"),
    Row("hang-ups", _hang_ups(_COMPLETE, lambda: plain_body(128, 16), 0.005), "sent"),
    Row("large-hang-ups", _hang_ups("/tokenize", lambda: {"content": _words()}, 0.2), "sent"),
    # Many cheap requests
    Row("wrong-keys", _get("/v1/models", headers={"Authorization": "Bearer wrong"}), "401"),
    Row("health", _get("/health", headers={})),
    Row("status", _get("/status")),
    Row("slots", _get("/slots")),
    Row("props", _get("/props")),
    Row("models", _get("/v1/models")),
    Row("usage", _get("/v1/usage?from=1970-01&group_by=model,key,user,day")),
    Row("status-page", _get("/", headers={})),
    Row("unknown-route", _get("/" + "a" * 8000, headers={}), "404"),
    Row("invalid-requests", repeat(_COMPLETE, lambda: _SHORT | {"logit_bias": {"999999999": 1}}, 64), "400"),
    Row("openapi", _get("/openapi.json")),
    Row("small-tokenize", repeat("/tokenize", lambda: {"content": _words(1000)}, 64)),
    # Quotas
    Row(
        "bodies-over-quota",
        repeat(_COMPLETE, lambda: _SHORT | {"x": [0.5] * 2_000_000}, 12),
        "429",
        limits={"requests_per_minute": 1},
    ),
    Row(
        "prompts-over-quota",
        repeat(_COMPLETE, lambda: {"prompt": ["a"] * 200, "max_tokens": 16, "ignore_eos": True}, 1),
        "429",
        limits={"tokens_per_minute": 100},
    ),
    _embeddings("embeddings-over-quota", lambda: [_words(400)] * 200, "429", tokens_per_minute=100),
    # Parsing and validating
    Row("unknown-keys", repeat(_COMPLETE, lambda: _SHORT | _keys(700_000), 12)),
    Row("many-numbers", repeat(_COMPLETE, lambda: _SHORT | {"x": [0.5] * 2_000_000}, 12)),
    Row("many-lists", repeat(_COMPLETE, lambda: _SHORT | {"x": [[0]] * 524_000}, 12)),
    Row("many-strings", repeat(_COMPLETE, lambda: _SHORT | {"x": ["ab"] * 1_600_000}, 12)),
    Row("keys-in-a-message", repeat(_CHAT, lambda: _chat({"role": "user", "content": ""} | _keys(700_000)))),
    Row("huge-schema", repeat(_COMPLETE, lambda: _SHORT | {"json_schema": _keys(700_000)}), "400"),
    Row("huge-tools", repeat(_CHAT, lambda: _chat(tools=[_FUNCTION | _keys(700_000)])), "400"),
    Row("allowed-tools", repeat(_CHAT, lambda: _chat(tools=[_FUNCTION], tool_choice=_ALLOWED)), "400"),
    Row("long-integers", repeat(_COMPLETE, lambda: _SHORT | {"x": [10**4000] * 250}, 12)),
    Row(
        "triton-parameters",
        repeat("/v2/models/x/generate", lambda: {"n": 1, "parameters": _keys(700_000) | {"n": 2}}),
        "400",
    ),
    Row("biases-as-text", repeat(_COMPLETE, lambda: _SHORT | {"logit_bias": [[_words(250), 0]] * 3000})),
    # Templating and tokenizing
    Row(
        "many-messages",
        repeat(_CHAT, lambda: _chat(*[{"role": "user", "content": _words(400)}] * 16383, truncation="auto")),
    ),
    Row("many-parts", repeat(_CHAT, lambda: _chat({"role": "user", "content": ["a"] * 2_000_000})), "400"),
    Row("call-arguments", repeat(_CHAT, lambda: _calls(1, 3_000_000)), "400"),
    Row("many-calls", repeat(_CHAT, lambda: _calls(150_000, 1)), "400"),
    Row("template-variables", repeat(_CHAT, lambda: _chat(chat_template_kwargs={"x": _keys(700_000)}))),
    Row("empty-strings", repeat(_COMPLETE, lambda: _SHORT | {"prompt": [[99] + [""] * 4096] * 16})),
    Row(
        "control-tokens",
        repeat("/apply-template", lambda: _chat({"role": "user", "content": "<|im_end|>" * 800_000})),
    ),
    Row("truncation", repeat(_COMPLETE, lambda: _SHORT | {"prompt": _words(), "truncation": "auto"})),
    Row("tokenize", repeat("/tokenize", lambda: {"content": _words(), "with_pieces": True}, 12)),
    Row("tokenize-one-word", repeat("/tokenize", lambda: {"content": "a1" * 4_000_000}, 12)),
    Row("detokenize", repeat("/detokenize", lambda: {"tokens": [99] * 2_700_000}, 12)),
    # Responses
    Row("echoed-scores", repeat(_COMPLETE, lambda: plain_body(2000, 1) | _ECHO | {"stream": False})),
    Row("echoed-scores-streamed", repeat(_COMPLETE, lambda: plain_body(2000, 1) | _ECHO)),
    Row("many-prompts", repeat("/completion", lambda: _SHORT | {"prompt": ["a"] * 256}, 1)),
    _embeddings("many-embeddings", lambda: ["a"] * 2048),
    _embeddings("overlong-embeddings", lambda: [[99] * 1300] * 2048, "400"),
]
