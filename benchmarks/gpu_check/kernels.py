"""Stage 1: every kernel against its PyTorch reference, at real widths and in steps of every size."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.gpu_check.checks import Check, Options, Row, error_row, passed_if
from benchmarks.gpu_check.models import LLAMA, MIXTURE, QWEN, SHAPES, TINY_MIXTURE, random_checkpoint
from benchmarks.gpu_check.quantized import FORMATS, QuantizedWeights, taking_turns
from model_runtime.sampling.self_check.agreement import disagreement
from model_runtime.sampling.self_check.backends import sample_function
from model_runtime.sampling.self_check.probes import probes
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk
from slotwise_kernels.gpu.device import find_device
from slotwise_kernels.gpu.language import INTERPRETED
from slotwise_kernels.gpu.layout import GpuStep
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.self_check import PAST_BLOCKS, Rehearsal
from slotwise_kernels.gpu.tiles import Tiles
from slotwise_kernels.layers.model import TorchModel

# bfloat16 rounds a value by up to 2**-8 of it. The interpreter truncates, which doubles that.
_TOLERANCE = {"bf16": 3e-2 if INTERPRETED else 1e-2, "fp32": 1e-4}
LONG_CONTEXT = 6000
_STEP = {"max_step_tokens": 2048, "max_step_outputs": 320}
VARIANTS = {
    "bf16": DecoderOptions("bf16", **_STEP),
    "int8": DecoderOptions("int8", **_STEP),
    "deterministic": DecoderOptions("bf16", deterministic=True, **_STEP),
}
_QUANTIZED = {
    "fp8": DecoderOptions("fp8", **_STEP),
    "int4": DecoderOptions("int4", **_STEP),
    "fp8-cache": DecoderOptions("bf16", small_cache=True, **_STEP),
}


def checks(options: Options) -> Iterator[Check]:
    if options.tiny:
        yield Check(
            f"{TINY_MIXTURE}/bf16",
            partial(kernels_against_reference, TINY_MIXTURE, 1, DecoderOptions("bf16", 1, 1), 30),
        )
        yield Check("sampler/64", partial(_sampler, 64, 2))
        return
    for model in (LLAMA, QWEN, MIXTURE):
        for name, variant in VARIANTS.items():
            yield Check(
                f"{model}/{name}", partial(kernels_against_reference, model, 1, variant, LONG_CONTEXT)
            )
    yield Check(
        f"{QWEN}/fp32",
        partial(kernels_against_reference, QWEN, 1, DecoderOptions("fp32", **_STEP), LONG_CONTEXT),
    )
    for model, (name, variant) in itertools.product((LLAMA, MIXTURE), _QUANTIZED.items()):
        yield Check(f"{model}/{name}", partial(kernels_against_reference, model, 1, variant, LONG_CONTEXT))
    published = DecoderOptions("published", **_STEP)
    for model, name in (*((QWEN, name) for name in FORMATS), (MIXTURE, "GPTQ-4-ordered"), (MIXTURE, "MXFP4")):
        yield Check(f"{model}/{name}", partial(kernels_against_reference, model, 1, published, 100, name))
    for vocab_size in sorted({SHAPES[model]["vocab_size"] for model in (LLAMA, QWEN)}):
        yield Check(f"sampler/{vocab_size}", partial(_sampler, vocab_size, None))


def kernels_against_reference(
    name: str, layers: int | None, options: DecoderOptions, context: int, stored_as: str | None = None
) -> Iterator[Row]:
    """The steps that a server checks itself with, at a longer context, and a full batch of decoding."""
    checkpoint, device = random_checkpoint(name, layers), find_device(1.0)
    ops = GpuOps(Tiles(options.deterministic, device.tuned_tiles()))
    weights = (
        QuantizedWeights(checkpoint.weights, taking_turns(stored_as)) if stored_as else checkpoint.weights
    )
    model = TorchModel[GpuStep](checkpoint.spec, weights, ops, options.weights, device.torch_device)
    rehearsal, errors = Rehearsal(model, ops, options, device), defaultdict(list)
    for chunks in (*rehearsal.steps(context), _streams(options.max_step_outputs, context)):
        rehearsal.run(chunks, lambda kernel, error: errors[kernel].append(error))
    tolerance = _TOLERANCE["fp32" if options.weights == "fp32" else "bf16"]
    for kernel, found in errors.items():
        # Between an expert's two products, a tiny difference can change how an activation is rounded to FP8.
        allowed = 4 * tolerance if kernel == "experts" and options.weights == "fp8" else tolerance
        yield error_row(kernel, max(found), allowed, note=f"the worst row in {len(found)} comparisons")


def _streams(count: int, longest: int) -> list[Chunk]:
    chance, chunks = random.Random(0), []
    for stream in range(count):
        start = round(longest ** chance.random())
        past = chance.choices(range(PAST_BLOCKS), k=start // BLOCK_TOKENS)
        chunks.append(Chunk([stream], start, [*past, PAST_BLOCKS + stream], num_outputs=1))
        chunks[-1].state_source, chunks[-1].state_targets = stream, [(0, stream)]
    return chunks


def _sampler(vocab_size: int, most_rows: int | None) -> Iterator[Row]:
    """Chains that cover every stage, on the probes' logits and on flatter and sharper ones."""
    sample, (logits, draws) = sample_function("gpu", vocab_size), probes(vocab_size)
    logits, draws = logits[:most_rows], draws[:most_rows]
    faults, factors = [], (1.0,) if most_rows else (0.25, 1.0, 2.0)
    for factor in factors:
        scaled = logits * np.float32(factor)
        for row, draw, drawn in zip(scaled, draws, sample(scaled, draws), strict=True):
            faults += filter(None, [disagreement(row, draw, drawn)])
    note = faults[0] if faults else f"of {len(factors) * len(draws)}"
    yield Row("sampler", passed_if(not faults), len(faults), "wrong draws", target="0", note=note)
