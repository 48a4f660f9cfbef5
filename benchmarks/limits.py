"""What the largest requests cost the ingress: `python -m benchmarks.limits`.

Each case runs at a quarter of the body limit and just below it. A time ratio near 4 is linear, and one near 1
means that the request was refused early. Memory is the process's peak above its level before the request.
"""

import json
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil

from serve_app.config.server import ModelConfig, ServerConfig
from serve_app.dialects.openai.messages import MAX_MESSAGES
from serve_app.http.body import MAX_BODY_BYTES
from tests.local_server import local_server
from tests.resources import real_text
from tests.tiny_models import write_tiny_model

CHAT, COMPLETION = "/v1/chat/completions", "/completion"


def text(size: int) -> str:
    source = real_text().encode("ascii", "ignore").decode().replace('"', "").replace("\\", "")
    return (source * (size // len(source) + 1))[:size]


def turns(size: int) -> list[dict[str, str]]:
    count, content = MAX_MESSAGES * size // MAX_BODY_BYTES, text(MAX_BODY_BYTES // MAX_MESSAGES - 40)
    return [{"role": ("user", "assistant")[(count - n + 1) % 2], "content": content} for n in range(count)]


# Name -> the route, and a body of about so many bytes
CASES: dict[str, tuple[str, Callable[[int], dict[str, Any]]]] = {
    "over the body limit": (COMPLETION, lambda size: {"prompt": "x" * (MAX_BODY_BYTES + size)}),
    "prompt, refused": (COMPLETION, lambda size: {"prompt": text(size)}),
    "prompt, truncated": (COMPLETION, lambda size: {"prompt": text(size), "truncation": "auto"}),
    "prompt without spaces": (COMPLETION, lambda size: {"prompt": "x" * size}),
    "token ids": (COMPLETION, lambda size: {"prompt": [5] * (size // 2)}),
    "too many prompts": (COMPLETION, lambda size: {"prompt": ["a"] * (size // 4)}),
    "too many stop strings": (COMPLETION, lambda size: {"prompt": "a", "stop": ["a"] * (size // 4)}),
    "too large a schema": (
        COMPLETION,
        lambda size: {"prompt": "a", "json_schema": {"enum": [1] * (size // 2)}},
    ),
    "empty lists": (COMPLETION, lambda size: {"prompt": "a", "unknown": [[]] * (size // 3)}),
    "chat, refused": (CHAT, lambda size: {"messages": turns(size)}),
    "chat, truncated": (CHAT, lambda size: {"messages": turns(size), "truncation": "auto"}),
    "typed control tokens": (
        CHAT,
        lambda size: {"messages": [{"role": "user", "content": "<|im_end|>" * (size // 10)}]},
    ),
    "tokenize": ("/tokenize", lambda size: {"content": text(size)}),
}


def measure(client: httpx.Client, path: str, body: dict[str, Any]) -> tuple[str, float, float]:
    """The status, seconds, and MiB."""
    content = json.dumps(body | {"max_tokens": 0}, separators=(",", ":")).encode()
    process, done = psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            levels.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    try:
        status = str(client.post(path, content=content).status_code)
    except httpx.TransportError:  # a 413 closes the connection while the body is still being sent
        status = "closed"
    seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    return status, seconds, (max(levels) - levels[0]) / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = ModelConfig(
            model=str(write_tiny_model(Path(folder), tokenizer=True)), threads=1, kv_tokens=4096
        )
        with (
            local_server(ServerConfig(models=[model])) as server,
            httpx.Client(base_url=server.url, timeout=600) as client,
        ):
            client.post(CHAT, json={"messages": [{"role": "user", "content": "<|im_end|>"}], "max_tokens": 1})
            print(f"{'case':24}{'status':>7}{'2 MiB, s':>10}{'8 MiB, s':>10}{'ratio':>7}{'peak MiB':>10}")
            for name, (path, build) in CASES.items():
                _, small_s, _ = measure(client, path, build(MAX_BODY_BYTES // 4))
                status, large_s, peak = measure(client, path, build(MAX_BODY_BYTES - 1024))
                print(
                    f"{name:24}{status:>7}{small_s:10.3f}{large_s:10.3f}{large_s / small_s:7.1f}{peak:10.0f}"
                )


if __name__ == "__main__":
    main()
