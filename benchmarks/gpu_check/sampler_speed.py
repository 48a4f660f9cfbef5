"""The fused sampler beside top-p by sorting, as PyTorch servers commonly do it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.gpu_check.checks import Row, met_if
from benchmarks.gpu_check.client import TEMPERATURE, TOP_P
from benchmarks.gpu_check.timing import DEVICE, event_seconds, median_wall_seconds, memory_bytes_per_s
from model_runtime.sampling.chain import build_chain
from model_runtime.settings import Settings
from slotwise_kernels.gpu.sampler.fused import GpuSampler
from slotwise_kernels.sampling import Draw

TARGET_SPEEDUP = 10
_HEAD_START_S = 3e-3  # longer than the host takes to pack the draws and pin their memory


def compare(rows: int, vocab_size: int, logit_deviation: float) -> Iterator[Row]:
    sampler = GpuSampler(vocab_size, rows, DEVICE)
    chain = build_chain(Settings(temperature=TEMPERATURE, top_p=TOP_P))
    draws = [Draw(row, 0, 0, chain) for row in range(rows)]
    logits = logit_deviation * torch.randn(rows, vocab_size, device=DEVICE)
    for drawn in sampler.launch(logits, draws).result():
        if drawn.error is not None:
            raise RuntimeError(drawn.error)

    def row(name: str, fused_s: float, sorting_s: float) -> Row:
        return Row(
            name,
            met_if(sorting_s >= TARGET_SPEEDUP * fused_s),
            sorting_s / fused_s,
            "times as fast as sorting",
            share=logits.nbytes / fused_s / memory_bytes_per_s(),
            limit="memory",
            target=f"{TARGET_SPEEDUP} times",
            note=f"{fused_s * 1e3:.3f} ms against {sorting_s * 1e3:.3f} ms; {rows} rows of {vocab_size:,}",
        )

    yield row(
        "on the device",
        event_seconds(lambda: sampler.launch(logits, draws), head_start_s=_HEAD_START_S),
        event_seconds(lambda: _sample_by_sorting(logits), head_start_s=_HEAD_START_S),
    )
    yield row(
        "until the tokens are on the host",
        median_wall_seconds(lambda: sampler.launch(logits, draws).result()),
        median_wall_seconds(lambda: _sample_by_sorting(logits).tolist()),
    )


def _sample_by_sorting(logits: Tensor) -> Tensor:
    shares, tokens = (logits / TEMPERATURE).softmax(-1).sort(descending=True)
    shares.masked_fill_(shares.cumsum(-1) - shares >= TOP_P, 0)
    # The same draw as `torch.multinomial`, without its passes to check the input.
    winners = shares.div_(torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True)
    return tokens.gather(-1, winners).flatten()
