"""`slotwise replay`: a dumped draw, stage by stage, in every backend that this machine has."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from model_runtime.sampling.self_check.agreement import disagreement
from model_runtime.sampling.self_check.backends import SampleFunction, sample_function
from model_runtime.sampling.self_check.dumps import Fault, load_fault
from slotwise_kernels.sampling import Chain, Draw, Drawn, Stage


def replay_file(path: str | Path) -> str:
    """The report. Raises BadDump, a ValueError."""
    fault = load_fault(Path(path))
    draw, logits = fault.draw, fault.logits
    stages = draw.chain.stages
    columns = [["after", "masks and biases", *map(_name, stages)]]
    verdicts = [["in service", _outcome(fault.drawn), fault.reason]]
    for name, sample in _backends(len(logits)).items():
        *partial, drawn = _by_stage(sample, fault)
        columns.append([name, *map(_kept, partial)])
        verdicts.append([name, _outcome(drawn), disagreement(logits, draw, drawn) or "right"])
    return "\n".join(
        [
            f"{len(logits)} logits, seed {draw.seed}, choice {draw.choice}, position {draw.position}",
            "",
            "Candidates kept, with the likeliest (token:probability)",
            *_table([list(row) for row in zip(*columns, strict=True)]),
            "",
            "The draw",
            *_table(verdicts),
        ]
    )


def _backends(vocab_size: int) -> dict[str, SampleFunction]:
    backends = {"reference": sample_function("reference", vocab_size)}
    if importlib.util.find_spec("numba"):
        backends["cpu"] = sample_function("cpu", vocab_size)
    if importlib.util.find_spec("triton"):
        if not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"
        name = "gpu (interpreted)" if os.environ.get("TRITON_INTERPRET") == "1" else "gpu"
        backends[name] = sample_function("gpu", vocab_size)
    return backends


def _by_stage(sample: SampleFunction, fault: Fault) -> list[Drawn]:
    """The results of each beginning of the chain, and last of the draw itself."""
    stages, min_keep = fault.draw.chain.stages, fault.draw.chain.min_keep
    draws: list[Draw] = [
        replace(
            fault.draw,
            chain=Chain(stages[:count], min_keep, 3, post_sampling=True),
            scored_token=None,
            mirostat_mu=fault.draw.mirostat_mu if count == len(stages) else None,
        )
        for count in range(len(stages) + 1)
    ]
    return sample(np.tile(fault.logits, (len(draws) + 1, 1)), [*draws, fault.draw])


def _name(stage: Stage) -> str:
    values = list(stage[1:])
    while len(values) > 1 and not values[-1]:
        values.pop()
    return " ".join([stage.kind.name.lower(), *(f"{value:g}" for value in values)])


def _kept(drawn: Drawn) -> str:
    likeliest = " ".join(f"{token}:{np.exp(logprob):.3f}" for token, logprob in drawn.top)
    return "none" if drawn.error else f"{drawn.candidates} ({likeliest})"


def _outcome(drawn: Drawn) -> str:
    return drawn.error or f"token {drawn.token}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
