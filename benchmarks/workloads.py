"""What `make bench` sends, and a client light enough to share the servers' cores."""

import http.client
import itertools
import json
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

WINDOW = 2048
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Stream:
    sent_at: float
    arrivals: list[float]  # of each event with text; a server may put several tokens in one
    prompt_tokens: int
    output_tokens: int
    text: str = ""
    cached_tokens: int = 0

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


def _after_the_first(streams: Sequence[Stream]) -> float:
    (stream,) = streams
    return (stream.output_tokens - 1) / (stream.arrivals[-1] - stream.arrivals[0])


def _wall_s(streams: Sequence[Stream]) -> float:
    return max(stream.arrivals[-1] for stream in streams) - min(stream.sent_at for stream in streams)


def _all_output(streams: Sequence[Stream]) -> float:
    return sum(stream.output_tokens for stream in streams) / _wall_s(streams)


def _prompt(streams: Sequence[Stream]) -> float:
    return sum(stream.prompt_tokens for stream in streams) / _wall_s(streams)


@dataclass(frozen=True)
class Workload:
    streams: int
    prompt_tokens: int
    output_tokens: int
    tokens_per_s: Callable[[Sequence[Stream]], float]
    fields: dict[str, Any] = field(default_factory=dict)
    window: int = WINDOW

    def prompts(self, seed: object) -> list[list[int]]:
        """Random ids, which no cache has seen; they avoid the control tokens at a vocabulary's ends."""
        rng = random.Random(repr(seed))
        return [rng.choices(range(1000, 30000), k=self.prompt_tokens) for _ in range(self.streams)]

    def bodies(self, seed: object) -> list[dict[str, Any]]:
        shared = {"max_tokens": self.output_tokens, **SAMPLING, **self.fields}
        return [{"prompt": prompt, "seed": prompt[0], **shared} for prompt in self.prompts(seed)]

    def run(self, url: str, bodies: Sequence[dict[str, Any]]) -> list[Stream]:
        with ThreadPoolExecutor(len(bodies)) as pool:
            streams = list(pool.map(lambda body: stream_from(url, body), bodies))
        for stream in streams:
            counts = (stream.prompt_tokens, stream.output_tokens)
            if counts != (self.prompt_tokens, self.output_tokens):
                raise RuntimeError(
                    f"{url} reports {counts[0]} prompt and {counts[1]} output tokens for {self}"
                )
        return streams


WORKLOADS = {
    "one": Workload(1, 128, 256, _after_the_first),
    "sixteen": Workload(16, 128, 128, _all_output),
    "prefill": Workload(1, 1024, 1, _prompt),
    "shift": Workload(1, 1900, 400, _after_the_first),
    "long": Workload(1, 6000, 1, _prompt, window=8192),
}
WARM_UP = Workload(1, 32, 8, _all_output)


def stream_from(url: str, body: dict[str, Any]) -> Stream:
    """One streamed completion, or chat if the body has messages."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=1800)
    payload = json.dumps({"stream": True, "stream_options": {"include_usage": True}, **body})
    sent_at = time.perf_counter()
    connection.request("POST", route, payload, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status == 501:
        raise NotImplementedError(response.reason)
    if response.status != 200:
        raise RuntimeError(f"{url} answered {response.status}: {response.read().decode()}")
    # Parsing waits until the end, so that it takes nothing from the server.
    lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    connection.close()

    arrivals, texts, usage = [], [], None
    for arrived_at, line in lines:
        event = json.loads(line[6:])
        if "error" in event:
            raise RuntimeError(f"{url} failed: {event['error']}")
        usage = event.get("usage") or usage
        for choice in event.get("choices", ()):
            texts.append(choice.get("text") or choice.get("delta", {}).get("content") or "")
            if texts[-1] or choice.get("finish_reason"):
                arrivals.append(arrived_at)
    if usage is None:
        raise RuntimeError(f"{url} sent no usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Stream(
        sent_at, arrivals, usage["prompt_tokens"], usage["completion_tokens"], "".join(texts), cached
    )
