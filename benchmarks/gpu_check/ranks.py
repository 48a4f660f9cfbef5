"""Tensor parallelism: over NCCL with several GPUs, and with one, two ranks on it over gloo."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check.checks import Row, passed_if
from benchmarks.gpu_check.client import generate, make_request, random_core, random_prompt
from model_runtime.engine.engine import Engine
from model_runtime.models.loading import Checkpoint
from slotwise_kernels.gpu.language import INTERPRETED


def group_options(most_ranks: int) -> dict[str, Any]:
    gpus = 0 if INTERPRETED else torch.cuda.device_count()
    if gpus < 2:
        return {"tensor_parallel_size": 2, "gpu_fraction": 0.45}
    return {"tensor_parallel_size": min(2 ** (gpus.bit_length() - 1), most_ranks)}


def group_invariance(
    checkpoint: Checkpoint, options: dict[str, Any], tokens: int, others: int
) -> Iterator[Row]:
    """With `deterministic`, a stream's log probabilities are the same alone and in a batch, bit for bit."""
    with closing(Engine(random_core(checkpoint, deterministic=True, **options))) as engine:

        def probe(company: int) -> list[float]:
            prompts = [random_prompt(tokens + n, checkpoint.spec.vocab_size, n) for n in range(1 + company)]
            requests = [
                make_request(engine, each, tokens, n, top_logprobs=1) for n, each in enumerate(prompts)
            ]
            return [position.logprob for position in generate(engine, requests)[0].logprobs]

        differing = int((np.array(probe(0)) != np.array(probe(others))).sum())
    unit = f"of {tokens} log probabilities differ"
    yield Row("alone and in a batch", passed_if(not differing), differing, unit, target="none")
