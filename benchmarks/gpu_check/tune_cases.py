"""For each entry of the tile table: the tiles to try, and the work to time them on."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_check.models import LLAMA, MIXTURE, QWEN, TINY, TINY_MIXTURE, random_checkpoint
from slotwise_kernels.batch import BLOCK_TOKENS, MAX_REGIONS, Chunk
from slotwise_kernels.gpu.attention import attend
from slotwise_kernels.gpu.experts import mix
from slotwise_kernels.gpu.language import ceil_div
from slotwise_kernels.gpu.layout import StepLayout
from slotwise_kernels.gpu.matmul import INT8_GROUP
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.gpu.step import StepPacker
from slotwise_kernels.gpu.tiles import DEFAULTS, AttentionTile, ProductTile, Tiles
from slotwise_kernels.layers.ops import Matrix, Mixture, Rotary, Scoring
from slotwise_kernels.layers.spec import DecoderSpec, KeysValues

Tile = tuple[int, ...]
Launch = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable[[Tiles], list[Launch]]  # alike, but for their inputs, so that the cache is no help
    least_bytes: float
    flops: float


_UNCACHED_VALUES = 10**8  # of weights: twice an L2 cache, even in int8
_ROWS = {"few": (1, 16), "some": (64,), "many": (256, 2048), "fixed": (1, 64, 2048)}
_EXPERT_TOKENS = {"few": (1, 64), "some": (512, 1024), "many": (2048, 4096), "fixed": (1, 64, 2048)}
# Each chunk's start and length.
_DECODING = {
    "1 x 300": [(300, 1)],
    "1 x 8,000": [(8000, 1)],
    "64 x 300": [(300, 1)] * 64,
    "48 x 100 to 4,000": [(round(100 * 40 ** (stream / 47)), 1) for stream in range(48)],
}
_PREFILLING = {"2,048 new": [(0, 2048)], "512 after 3,000": [(3000, 512)]}
_CHUNKS = {"decode": _DECODING, "prefill": _PREFILLING, "fixed": _DECODING | _PREFILLING}


def candidates(key: str) -> list[Tile]:
    """The default comes first."""
    kernel, variety, size = key.split()
    tiles = (
        _attention_tiles(int(variety), size)
        if kernel == "attention"
        else _product_tiles(kernel, variety, size)
    )
    return list(dict.fromkeys([DEFAULTS[key], *tiles]))


def _product_tiles(kernel: str, weights: str, size: str) -> list[Tile]:
    # Rows, outputs and warps; then inputs and stages.
    shapes = {
        "few": [(16, 32, 2), (16, 64, 4), (16, 128, 4)],
        "some": [(32, 64, 4), (64, 64, 4), (64, 128, 4), (64, 128, 8)],
        "many": [(64, 64, 4), (64, 128, 8), (128, 64, 4), (128, 128, 8), (128, 256, 8), (256, 128, 8)],
        "fixed": [(64, 64, 4), (64, 128, 8), (128, 64, 4), (128, 128, 8)],
    }[size]
    depths = {"few": [(128, 4), (128, 7), (256, 3)], "many": [(64, 3), (64, 4)]}.get(
        size, [(64, 4), (64, 6), (128, 4), (128, 6)]
    )
    if weights == "int8":
        depths = [(INT8_GROUP, stages) for stages in (3, 4, 6)]
    programs = (0, 128, 256, 512, 1024) if kernel == "product" and size in ("few", "some") else (0,)
    return [
        ProductTile(rows, outputs, inputs, warps, stages, count)
        for (rows, outputs, warps), (inputs, stages), count in itertools.product(shapes, depths, programs)
    ]


def _attention_tiles(dims: int, size: str) -> list[Tile]:
    # Rows and warps; then the programs that splitting may add.
    shapes, programs = {
        "decode": ([(16, 2), (16, 4)], (256, 512, 1024)),
        "prefill": ([(64, 4), (128, 8)], (128, 256)),
        "fixed": ([(64, 4)], (0,)),
    }[size]
    if dims == 256 and size != "decode":  # taller tiles, or fewer warps, run out of registers
        shapes = [(64, 8)]
    if dims == 512:
        shapes = [(16, 8), (32, 8)]
    key_counts = {64: (64, 128), 128: (32, 64, 128), 256: (32, 64), 512: (16, 32)}[dims]
    return [
        AttentionTile(rows, keys, warps, stages, count)
        for (rows, warps), keys, stages, count in itertools.product(shapes, key_counts, (3, 5), programs)
    ]


def cases(key: str, device: torch.device, tiny: bool) -> list[Case]:
    """Llama-3-8B's layer, also with other head sizes; Qwen3-0.6B's products; Qwen3-30B-A3B's experts."""
    kernel, variety, size = key.split()
    if kernel == "experts":
        spec = random_checkpoint(TINY_MIXTURE if tiny else MIXTURE).spec
        return _expert_cases(spec, variety, (1,) if tiny else _EXPERT_TOKENS[size], device)
    spec = random_checkpoint(TINY if tiny else LLAMA).spec
    if kernel == "product":
        found = _product_cases(spec, variety, (1,) if tiny else _ROWS[size], device)
        if size in ("few", "some") and not tiny:
            found += _product_cases(random_checkpoint(QWEN).spec, variety, _ROWS[size][:1], device)
        return found
    steps = {"1 x 20": [(20, 1)]} if tiny else _CHUNKS[size]
    layer = spec.layers[0]
    spec = replace(spec, layers=(replace(layer, cache=KeysValues(spec.num_kv_heads, int(variety))),))
    return [_attention_case(spec, name, spans, device) for name, spans in steps.items()]


def _matrix(weights: str, shape: Sequence[int], device: torch.device) -> Matrix:
    *stack, outputs, inputs = shape
    if weights == "bf16":
        return Matrix(torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(inputs**-0.5))
    scales = torch.rand(*stack, ceil_div(inputs, INT8_GROUP), outputs, device=device) / (40 * inputs**0.5)
    return Matrix(torch.randint(-127, 128, shape, dtype=torch.int8, device=device), None, scales)


def _product_cases(spec: DecoderSpec, weights: str, rows: Sequence[int], device: torch.device) -> list[Case]:
    hidden, inner, attended = spec.hidden_size, spec.intermediate_size, spec.num_heads * spec.head_dim
    qkv = attended + 2 * spec.num_kv_heads * spec.head_dim
    shapes = [(qkv, hidden), (hidden, attended), (2 * inner, hidden), (hidden, inner)]
    values = sum(outputs * inputs for outputs, inputs in shapes)
    copies = min(ceil_div(_UNCACHED_VALUES, values), 8)
    layers = [[_matrix(weights, shape, device) for shape in shapes] for _ in range(copies)]

    def run(inputs: list[Tensor], matrices: list[Matrix], tiles: Tiles) -> Tensor:
        return [GpuOps(tiles).linear(x, matrix) for x, matrix in zip(inputs, matrices, strict=True)][-1]

    def case(count: int) -> Case:
        inputs = [torch.randn(count, width, dtype=torch.bfloat16, device=device) for _, width in shapes]
        return Case(
            f"{count:,} x {hidden:,}",
            lambda tiles: [partial(run, inputs, matrices, tiles) for matrices in layers],
            values * layers[0][0].weight.itemsize,
            2 * count * values,
        )

    return [case(count) for count in rows]


def _expert_cases(spec: DecoderSpec, weights: str, tokens: Sequence[int], device: torch.device) -> list[Case]:
    experts, hidden = spec.experts, spec.hidden_size
    assert experts is not None
    gate_up = _matrix(weights, (experts.total, 2 * experts.intermediate_size, hidden), device)
    down = _matrix(weights, (experts.total, hidden, experts.intermediate_size), device)
    mixture = Mixture(_matrix("bf16", (experts.total, hidden), device), gate_up, down, experts)
    expert_values = 3 * hidden * experts.intermediate_size

    def case(count: int) -> Case:
        x = torch.randn(count, hidden, dtype=torch.bfloat16, device=device)
        routings = [torch.randn(count, experts.total, device=device) for _ in range(3)]
        used = experts.total * (1 - (1 - experts.active / experts.total) ** count)
        return Case(
            f"{count:,} tokens",
            lambda tiles: [partial(mix, x, logits, mixture, "silu", tiles) for logits in routings],
            used * expert_values * down.weight.itemsize,
            2 * count * experts.active * expert_values,
        )

    return [case(count) for count in tokens]


def _attention_case(spec: DecoderSpec, name: str, spans: list[tuple[int, int]], device: torch.device) -> Case:
    counts = [ceil_div(start + length, BLOCK_TOKENS) for start, length in spans]
    blocks = iter(random.Random(0).sample(range(sum(counts)), sum(counts)))
    chunks = [
        Chunk([0] * length, start, list(itertools.islice(blocks, count)))
        for (start, length), count in zip(spans, counts, strict=True)
    ]
    tokens, values = (
        sum(length for _, length in spans),
        partial(torch.randn, dtype=torch.bfloat16, device=device),
    )
    caches = [values(2, sum(counts), spec.num_kv_heads, BLOCK_TOKENS, spec.head_dim) for _ in range(4)]
    queries = values(tokens, MAX_REGIONS, spec.num_heads, spec.head_dim)
    rotary = Rotary(0, torch.ones(spec.head_dim // 2, dtype=torch.float64, device=device), 1.0)

    def prepare(tiles: Tiles) -> list[Launch]:
        layout = StepLayout(spec, queries.dtype, tiles, tokens, device)
        packed = StepPacker([tokens], layout.contents).pack(chunks, {})
        data = torch.tensor(packed.data, dtype=torch.int32, device=device)
        step = layout.expand(packed.shape, data, layout.new_tables(packed.table_entries))
        return [
            partial(attend, queries, cache, step, rotary, Scoring(spec.head_dim**-0.5)) for cache in caches
        ]

    pairs = sum(length * (2 * start + length + 1) / 2 for start, length in spans)
    return Case(name, prepare, caches[0].nbytes, 4 * pairs * spec.num_heads * spec.head_dim)
