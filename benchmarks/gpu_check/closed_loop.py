"""Speed with a fixed set of requests, all sent at once: decoding and prefill."""

import itertools
import statistics
from collections.abc import Sequence

from benchmarks.gpu_check.checks import Row
from benchmarks.gpu_check.client import Answer, generate, make_request, random_prompt
from benchmarks.gpu_check.costs import Costs
from benchmarks.gpu_check.timing import cublas_flops
from model_runtime.engine.engine import Engine
from slotwise_kernels.gpu.language import INTERPRETED

_WARM_UP_TOKENS = 4


def decode(engine: Engine, costs: Costs, streams: int, prompt_tokens: int, output_tokens: int) -> Row:
    answers = _run(engine, costs, streams, prompt_tokens, output_tokens)
    return decode_row(costs, prompt_tokens, answers[0].sent_at, [answer.token_times for answer in answers])


def decode_row(costs: Costs, prompt_tokens: int, sent_at: float, token_times: Sequence[list[float]]) -> Row:
    """The rate while all streams decode, after the last prompt and before the first stream ends.

    A stream's final token is left out: it comes early, since no further step is launched before it is sent.
    """
    streams, output_tokens = len(token_times), len(token_times[0])
    start, end = max(times[0] for times in token_times), min(times[-2] for times in token_times)
    gaps = [b - a for times in token_times for a, b in itertools.pairwise(times) if start < b <= end]
    step_s = statistics.fmean(gaps)
    floor_s, limit = costs.decode_floor(streams, prompt_tokens + output_tokens / 2)
    overall = streams * output_tokens / (max(times[-1] for times in token_times) - sent_at)
    name, value, unit = f"{streams} streams", streams / step_s, "output tokens/s"
    if streams == 1:
        name, value, unit = "1 stream", step_s * 1e3, "ms a token"
    return Row(
        name,
        value=value,
        unit=unit,
        share=floor_s / step_s,
        limit=limit,
        note=f"{prompt_tokens} tokens in and {output_tokens} out; {overall:,.0f} tokens/s with prefill",
        details={"step_s": step_s, "median_step_s": statistics.median(gaps), "floor_s": floor_s},
    )


def prefill(engine: Engine, costs: Costs, prompts: int, prompt_tokens: int) -> Row:
    answers = _run(engine, costs, prompts, prompt_tokens, 1)
    seconds = max(answer.token_times[0] for answer in answers) - answers[0].sent_at
    flops = prompts * costs.flops(0, prompt_tokens, outputs=1) / seconds
    return Row(
        f"{prompts} prompts of {prompt_tokens:,}",
        value=prompts * prompt_tokens / seconds,
        unit="prompt tokens/s",
        share=flops / cublas_flops(),
        limit="cuBLAS",
        note=f"{flops / 1e12:,.0f} TFLOP/s, until the last first token",
    )


def _run(engine: Engine, costs: Costs, count: int, prompt_tokens: int, output_tokens: int) -> list[Answer]:
    prompts = [random_prompt(prompt_tokens, costs.spec.vocab_size, seed) for seed in range(count)]

    def run(prompts: list[list[int]], length: int) -> list[Answer]:
        return generate(
            engine, [make_request(engine, prompt, length, seed) for seed, prompt in enumerate(prompts)]
        )

    if not INTERPRETED:
        run(prompts[:2], min(output_tokens, _WARM_UP_TOKENS))
    return run(prompts, output_tokens)
