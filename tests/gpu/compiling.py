"""Compiles, for a GPU that need not be there, what the decoder launches: `python -m tests.gpu.compiling 90`.

The variants are exactly those of a real start, with the target's tiles. Prints one line of JSON for each.
With `--quantized` it compiles only the published formats, in every tile, and a model with the FP8 cache.
"""

import itertools
import json
import random
import re
import sys
from dataclasses import replace

import torch

from benchmarks.gpu_check.compiling import compile_instead_of_launching, stack_bytes
from benchmarks.gpu_check.quantized import FORMATS, random_quantized
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu import decoder as gpu
from slotwise_kernels.gpu.device import HostDevice
from slotwise_kernels.gpu.matmul import pack, product, product_by_head
from slotwise_kernels.gpu.tiles import ProductTile, Tiles, tuned_tiles
from slotwise_kernels.layers.ops import Matrix
from slotwise_kernels.layers.spec import Adapter, Experts, PictureSpec
from slotwise_kernels.sampling import Draw
from tests.gpu.helpers import RandomWeights, narrow_spec, small_spec
from tests.gpu.loop_variables import refuse_lost_assignments

_MIXTURE = Experts(2, 2, 128, renormalize=True)
# Between them: every tile of the table, and every head size and width of norm in each type.
MODELS = [
    # weights, head size, hidden size, experts, deterministic
    ("bf16", 64, 576, None, False),
    ("bf16", 64, 576, None, True),
    ("bf16", 128, 4096, _MIXTURE, False),
    ("bf16", 128, 4096, _MIXTURE, True),
    ("int8", 256, 5376, _MIXTURE, False),
    ("int8", 256, 5376, _MIXTURE, True),
    ("int8", 80, 2560, None, False),
    ("fp32", 64, 576, _MIXTURE, False),
    ("fp32", 128, 4096, None, True),
    ("fp32", 256, 5376, None, False),
]
# Shapes of `gpu_check`, which between them have every other kernel and option: name, weights, deterministic.
FAMILIES = [
    ("qwen3.5-moe", "bf16", False),
    ("gemma-2", "bf16", False),
    ("gemma-4", "bf16", False),
    ("gpt-oss", "bf16", False),
    ("deepseek-v3", "bf16", False),
    ("deepseek-v3", "int8", True),
    ("ministral-3", "bf16", False),
]
STEP_TOKENS, STEP_OUTPUTS = 96, 40
VOCAB_SIZE = 2064  # the sampler treats all multiples of 16 alike
CHUNK_LENGTHS = [[1], [1], [1] * 3, [1] * 17, [2, 5, 1], [1] * STEP_OUTPUTS, [33], [1, 64, 31], [32] * 3]


def random_step(lengths, rng):
    chunks = []
    for length in lengths:
        start, dropped = rng.choice([(0, 0), (15, 0), (3000, 0), (500, 256)])
        group, adapter = rng.choice([1, 4]), rng.choice([None, None, "adapter"])
        blocks = [0] * ((start + length) // 16 + 1)
        chunks.append(
            Chunk([-1] * length, start, blocks, rng.randrange(2), 4, dropped, 0, group, 64, adapter)
        )
    return chunks, [Draw(0, 0, 0)] * sum(chunk.num_outputs for chunk in chunks)


def models():
    if "--quantized" in sys.argv:
        sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 256, "intermediate_size": 32}
        yield small_spec(8, 2, 128, **sizes), "fp8", False
        return
    for weights, head_dim, hidden_size, experts, deterministic in MODELS:
        sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": hidden_size, "intermediate_size": 32}
        yield small_spec(8, 2, head_dim, experts=experts, **sizes), weights, deterministic
    for name, weights, deterministic in FAMILIES:
        spec = narrow_spec(name, VOCAB_SIZE)
        if name == "qwen3.5-moe":
            axes = tuple(pair % 3 for pair in range(len(spec.kinds[0].frequencies)))
            spec = replace(spec, pictures=PictureSpec(axes=axes))
        yield spec, weights, deterministic


def main(capability):
    refuse_lost_assignments()
    launched, reported = compile_instead_of_launching(capability), set()
    HostDevice.tuned_tiles = lambda device: tuned_tiles("any", divmod(capability, 10))
    gpu.find_device = lambda fraction: HostDevice()
    # No kernel runs, so there is nothing to compare, and what they would write must pass for indices.
    torch.Tensor.new_empty = torch.Tensor.new_zeros
    gpu.refuse_mismatch, gpu.check_graphs = lambda dtype: None, lambda *arguments: None
    rng = random.Random(0)
    for spec, weights, deterministic in models():
        options = DecoderOptions(
            weights, STEP_TOKENS, STEP_OUTPUTS, deterministic=deterministic, small_cache=weights == "fp8"
        )
        launched.clear()
        decoder = gpu.GpuDecoder(spec, RandomWeights(spec), options)
        at_start = set(launched)
        decoder.allocate(1, num_states=1)
        decoder.add_adapter("adapter", Adapter({"layers.0.o": (torch.ones(3, 4), torch.ones(4, 3))}))
        for lengths in CHUNK_LENGTHS:
            decoder.launch(*random_step(lengths, rng))
        for key, kernel in launched.items():
            if key not in reported or key not in at_start:
                print(json.dumps(describe(kernel) | {"at_start": key in at_start}), flush=True)
        reported.update(launched)

    launched.clear()
    compile_quantized(Tiles(tuned=HostDevice().tuned_tiles()))
    for kernel in launched.values():
        print(json.dumps(describe(kernel) | {"at_start": True}))

    # No default splits a product, but a sweep may choose a tile that does.
    launched.clear()
    splitting = Tiles(tuned={"product bf16 few": ProductTile(16, 64, 128, 4, 4, programs=256)})
    x = torch.ones(1, 1024, dtype=torch.bfloat16)
    product(x, Matrix(x.repeat(64, 1)), x.dtype, splitting)
    for kernel in launched.values():
        print(json.dumps(describe(kernel) | {"at_start": True}))


def compile_quantized(tiles):
    """By default some formats, each in one of the tiles."""
    sizes = itertools.cycle((1, 40, 300))
    for name in FORMATS if "--quantized" in sys.argv else ("Q4_K", "Q6_K", "AWQ", "W8A8", "FP8", "MXFP4"):
        matrix = pack(random_quantized(name, 256, 512), None, "published", torch.device("cpu"))
        stack = matrix.with_tensors(
            {field: torch.stack([each] * 2) for field, each in matrix.tensors().items()}
        )
        for rows in (1, 40, 300) if "--quantized" in sys.argv else [next(sizes)]:
            x = torch.ones(rows, 512, dtype=torch.bfloat16)
            product(x, matrix, x.dtype, tiles)
            if name in ("GPTQ-4-ordered", "MXFP4", "FP8"):
                product_by_head(x[:, None].repeat(1, 2, 1), stack, tiles)


def describe(kernel):
    source = kernel.src
    return {
        "name": kernel.name,
        "types": list(source.signature.values()),
        "constants": {source.fn.arg_names[index]: value for (index,), value in source.constants.items()},
        "warps": kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "cubin_bytes": len(kernel.asm["cubin"]),
        "stack_bytes": stack_bytes(kernel),
        "tensor_cores": bool(re.search(r"\b(wg)?mma\.", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    main(int(sys.argv[1]))
