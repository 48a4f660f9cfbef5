"""A bot that talks to itself for far longer than its window, and what each turn costs.

python -m benchmarks.conversation [--turns 2000] [--peer "llama-server ... --cache-reuse 16"]
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx
import numpy as np

from benchmarks.contenders import serving, slotwise_command
from benchmarks.workloads import SAMPLING, WINDOW, WORKLOADS, Stream, stream_from
from tests.resources import SMOL

Messages = list[dict[str, str]]

REPLY_TOKENS = 12
SYSTEM = {"role": "system", "content": "You are one of two friends who chat about science all night."}
_ROOM_TOKENS = 96  # that a client which trims its own history leaves for the next turn
_SAVED_S = 3.0  # for a finished request's blocks to reach the folder
_TURN_TOKENS = 64  # of the text whose perplexity is measured
_SCORED_WINDOWS = 3


def turn(url: str, messages: Messages, fields: dict[str, Any]) -> Stream:
    body = {"messages": messages, "max_tokens": REPLY_TOKENS, "seed": len(messages), **SAMPLING, **fields}
    return stream_from(url, body)


def first_token_s(stream: Stream) -> float:
    return stream.arrivals[0] - stream.sent_at


def talk(url: str, turns: int, truncation: str | None) -> tuple[list[Stream], Messages]:
    """Each answer is sent back as the next question. Without `truncation` the client drops old turns."""
    messages = [SYSTEM, {"role": "user", "content": "Why is the night sky dark?"}]
    streams = []
    for number in range(turns):
        streams.append(stream := turn(url, messages, {"truncation": truncation} if truncation else {}))
        if truncation is None and stream.prompt_tokens > WINDOW - _ROOM_TOKENS:
            del messages[1:5]
        question = {"role": "user", "content": f"{number}. {stream.text}"}
        messages += [{"role": "assistant", "content": stream.text}, question]
    return streams, messages


@dataclass(frozen=True)
class Costs:
    """Of the turns after the window has first filled."""

    turns: int
    mean_tokens: float
    most_tokens: int
    p50_ms: float
    p99_ms: float

    @classmethod
    def of(cls, streams: list[Stream]) -> "Costs":
        full = next(index for index, each in enumerate(streams) if each.prompt_tokens > WINDOW - _ROOM_TOKENS)
        computed = [each.prompt_tokens - each.cached_tokens for each in streams[full:]]
        p50, p99 = np.percentile([first_token_s(each) * 1000 for each in streams[full:]], [50, 99])
        return cls(len(streams), statistics.mean(computed), max(computed), p50, p99)

    def row(self, name: str) -> str:
        tokens = f"{self.mean_tokens:.0f} | {self.most_tokens:,}"
        return f"| {name} | {self.turns:,} | {tokens} | {self.p50_ms:.0f} ms | {self.p99_ms:.0f} ms |"


def compare_turns(model: str, turns: int, other_turns: int, peer: str | None) -> Messages:
    print(
        "| Mode | Turns | Tokens computed, mean | Most | First token, p50 | p99 |\n|---|---|---|---|---|---|"
    )
    with serving(slotwise_command(model)) as server:
        streams, history = talk(server.url, turns, "shift")
        print((shift := Costs.of(streams)).row("shift"), flush=True)
        print((auto := Costs.of(talk(server.url, other_turns, "auto")[0])).row("auto"), flush=True)
    if peer:
        with serving(peer) as server:
            print(Costs.of(talk(server.url, other_turns, None)[0]).row("peer"), flush=True)
    print(f"\nThe history reached {streams[-1].prompt_tokens:,} tokens.")
    print(f"p99 is {shift.p99_ms / shift.p50_ms:.2f} times p50 (wanted: at most 1.5)")
    print(f"auto's p99 is {auto.p99_ms / shift.p99_ms:.1f} times shift's (wanted: at least 10)")
    return history


def compare_resuming(model: str, history: Messages) -> None:
    """A cold read beside ordinary prefill, and then the same turn from the folder."""
    shift, prefill = {"truncation": "shift"}, WORKLOADS["prefill"]
    with tempfile.TemporaryDirectory() as folder:
        command = slotwise_command(model, f"--kv-offload-dir {folder} --kv-tokens {2 * WINDOW}")
        with serving(command) as server:
            cold = turn(server.url, history, shift)
            rate = cold.prompt_tokens / first_token_s(cold)
            print(f"\nCold read of {cold.prompt_tokens:,} tokens: {first_token_s(cold):.2f} s")
            time.sleep(_SAVED_S)
            # These other prompts also flush the pool, whose size is two windows.
            for length in (prefill.prompt_tokens, WINDOW):
                prompts = (np.random.default_rng([length, n]).integers(1000, 30000, length) for n in range(3))
                reads = [stream_from(server.url, {"prompt": p.tolist(), "max_tokens": 1}) for p in prompts]
                ordinary = length / statistics.median(map(first_token_s, reads))
                print(f"  {rate / ordinary:.0%} of the speed of a prompt of {length:,} tokens (wanted: 80%)")
            _print_resumed("After a flood", turn(server.url, history, shift), cold, server.url)
        with serving(command) as server:
            _print_resumed("After a restart", turn(server.url, history, shift), cold, server.url)


def _print_resumed(when: str, resumed: Stream, cold: Stream, url: str) -> None:
    time.sleep(_SAVED_S)  # metrics follow within seconds
    metrics = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    loaded = sum(float(line.split()[-1]) for line in metrics if "hit_blocks" in line and '"disk"' in line)
    seconds = first_token_s(resumed)
    print(f"{when}: {seconds * 1000:.0f} ms with {loaded:.0f} blocks from the folder, ", end="")
    print(f"{first_token_s(cold) / seconds:.0f} times as fast as cold (wanted: 5)", flush=True)


def compare_perplexity(model: str) -> None:
    """The model reads real text a turn at a time, with what each mode leaves it of the turns before."""
    from benchmarks.context_quality import BLOCKS, in_force
    from model_runtime.models.checkpoint import resolve
    from model_runtime.models.tokenizer import load_tokenizer
    from model_runtime.startup.host import allowed_cores
    from model_runtime.text.vocabulary import Vocabulary
    from serve_app.generation.prompts import truncate_tokens
    from tests.decoders import Feed, log_softmax, open_decoder

    path: Path = resolve(model)
    text = " ".join(" ".join(topics[name] for name in ("compound", "specialnames")).split())
    tokens = Vocabulary(load_tokenizer(path)).encode(text)[: (1 + _SCORED_WINDOWS) * WINDOW]
    decoder, policy = open_decoder(path, "cpu", "int8", BLOCKS, threads=allowed_cores()), in_force(WINDOW)
    print(f"\nPerplexity of tokens {WINDOW:,} to {len(tokens):,}, in turns of {_TURN_TOKENS}")
    for mode in ("shift", "auto"):
        feed, free, losses = Feed([], policy), list(range(BLOCKS)), []
        for start in range(WINDOW, len(tokens), _TURN_TOKENS):
            prompt, answer = tokens[:start], tokens[start : start + _TURN_TOKENS]
            if mode == "auto" and len(prompt) > WINDOW:
                prompt = truncate_tokens(prompt, policy)
            if prompt[: feed.done] != feed.tokens:
                feed, free = Feed([], policy), list(range(BLOCKS))
            feed.tokens = (whole := prompt + answer)[:-1]
            while feed.done < len(feed.tokens):
                chunk = feed.next_chunk(_TURN_TOKENS, free)
                step = decoder.launch([chunk], [])
                for row, predicted in enumerate(range(chunk.start + 1, feed.done + 1)):
                    if predicted >= len(prompt):
                        losses.append(-log_softmax(step.logits(row))[whole[predicted]])
        print(f"  {mode}: {math.exp(statistics.fmean(losses)):.2f} over {len(losses):,} tokens", flush=True)
    decoder.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--turns", type=int, default=2000)
    parser.add_argument("--other-turns", type=int, help="for auto and the peer; by default as many")
    parser.add_argument("--resumed-turns", type=int, default=400, help="of the history that is read cold")
    parser.add_argument("--peer", help="llama-server's command, with {port}, {slots} and {context}")
    args = parser.parse_args()
    history = compare_turns(args.model, args.turns, args.other_turns or args.turns, args.peer)
    compare_resuming(args.model, history[: 2 + 2 * args.resumed_turns])
    compare_perplexity(args.model)
    return 0


if __name__ == "__main__":
    sys.exit(main())
