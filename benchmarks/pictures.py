"""A picture's first token and the rate after it, beside transformers; and what it does to another stream.

python -m benchmarks.pictures
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image

from benchmarks.contenders import serving, slotwise_command
from benchmarks.workloads import SAMPLING, Stream, stream_from
from tests.vision.models import image_part
from tests.vision.test_real_model import QUESTION, SMOL_VLM, drawn, transformers_inputs

_OUTPUT_TOKENS = 64
_COLOURS = ("red", "green", "blue")  # a new picture in each round, which no cache has


def ours(url: str, image: Image.Image) -> Stream:
    messages = [{"role": "user", "content": [image_part(image), {"type": "text", "text": QUESTION}]}]
    return stream_from(url, {"messages": messages, "max_tokens": _OUTPUT_TOKENS, **SAMPLING})


def theirs(model: Any, image: Image.Image) -> Stream:
    """Its time to the first token has the processor's, but not that of loading the processor."""

    class Clock:
        def put(self, tokens: object) -> None:
            times.append(time.perf_counter())

        def end(self) -> None:
            del times[0]  # the prompt

    times: list[float] = []
    began = time.perf_counter()
    inputs = transformers_inputs(image)
    model.generate(**inputs, min_new_tokens=_OUTPUT_TOKENS, max_new_tokens=_OUTPUT_TOKENS, streamer=Clock())
    return Stream(began, times, inputs["input_ids"].shape[1], len(times))


def report(name: str, streams: list[Stream]) -> None:
    first = statistics.median(each.arrivals[0] - each.sent_at for each in streams)
    rate = statistics.median(
        (each.output_tokens - 1) / (each.arrivals[-1] - each.arrivals[0]) for each in streams
    )
    print(f"| {name} | {streams[0].prompt_tokens:,} | {first:.2f} s | {rate:.0f} |", flush=True)


def main() -> int:
    import torch
    import transformers

    from model_runtime.models.checkpoint import resolve

    images = [drawn("ellipse", colour) for colour in _COLOURS]
    print("| | Prompt tokens | First token | Tokens a second after it |\n|---|---|---|---|")
    transformers_inputs(images[0])
    for dtype in (torch.float32, torch.bfloat16):
        model = transformers.AutoModelForImageTextToText.from_pretrained(resolve(SMOL_VLM), dtype=dtype)
        report(f"transformers, {dtype}", [theirs(model, image) for image in images])
    with serving(slotwise_command(SMOL_VLM, "--no-speculation")) as server, ThreadPoolExecutor() as pool:
        report("Slotwise", [ours(server.url, image) for image in images])
        body = {"prompt": "Once upon a time", "max_tokens": 400, **SAMPLING}
        alone, beside = stream_from(server.url, body), pool.submit(stream_from, server.url, body)
        ours(server.url, drawn("rectangle", "black"))
        for name, stream in ("alone", alone), ("beside a picture", beside.result()):
            print(f"The longest gap of a text stream {name}: {max(stream.gaps_s) * 1000:.0f} ms")
    return 0


if __name__ == "__main__":
    sys.exit(main())
