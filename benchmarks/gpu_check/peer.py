"""transformers' `generate` on the same weights and with the same sampling, for comparison."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_check.checks import Row
from benchmarks.gpu_check.client import TEMPERATURE, TOP_P
from benchmarks.gpu_check.closed_loop import decode_row
from benchmarks.gpu_check.costs import Costs
from benchmarks.gpu_check.timing import DEVICE

# cuDNN's attention is left out: it builds a plan for each new context length, and so in every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Clock:
    """A streamer for `generate`, which gives it the prompts and then each step's tokens, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode(model: Any, costs: Costs, streams: int, prompt_tokens: int, output_tokens: int) -> Row:
    prompts = torch.randint(costs.spec.vocab_size, (streams, prompt_tokens), device=DEVICE)
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    for length in (2, output_tokens):  # the first run warms up
        clock = _Clock()
        with sdpa_kernel(_BACKENDS):
            model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                pad_token_id=0,
                min_new_tokens=length,
                max_new_tokens=length,
                streamer=clock,
                **sampling,
            )
    return decode_row(costs, prompt_tokens, clock.times[0], [clock.times[1:]] * streams)
