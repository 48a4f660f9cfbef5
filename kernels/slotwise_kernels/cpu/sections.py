"""What a model packs: for each operation, the named sections of bytes that it reads."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from slotwise_kernels.cpu.formats import GROUP, INT4_GROUP, PANEL, round_up
from slotwise_kernels.cpu.outliers import find_outliers, outliers_name, split_weights
from slotwise_kernels.cpu.packing import (
    Bytes,
    Section,
    as_bytes,
    float_format,
    head_format,
    interleaved,
    outliers_format,
    pack_panels,
    padded,
    unquantized_format,
)
from slotwise_kernels.cpu.published_layout import Layout, pack_quantized
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers import forward as f
from slotwise_kernels.layers.quantized import (
    Quantized,
    Stored,
    alike,
    as_floats,
    join,
    runs_of,
    widen_to_int8,
)
from slotwise_kernels.layers.spec import DecoderSpec, DeltaNet, Experts, Mlp, WeightFormat, Weights
from slotwise_kernels.progress import Progress

_Tensors = Mapping[str, Stored]
_OPERATIONS_AHEAD = 6  # for each thread: about a layer
_SLAB_VALUES = 1 << 18  # converted at a time: fits the cache, and bounds temporary memory


def _slabs(matrix: Tensor) -> Iterator[Tensor]:
    yield from matrix.split(round_up(_SLAB_VALUES // matrix.shape[1] + 1, PANEL))


def _matrix(matrix: Tensor, dtype: WeightFormat) -> Iterator[Bytes]:
    for slab in _slabs(matrix):
        yield pack_panels(padded(slab, PANEL, GROUP), unquantized_format(dtype))


def text_section(name: str, text: str) -> Section:
    return name, iter([np.frombuffer(text.encode() + b"\0", np.uint8)])


def _matrices(name: str, matrices: Iterable[Stored], dtype: WeightFormat) -> Iterator[Section]:
    """One matrix, or one for each expert. Quantized ones come with their layout, and any order of inputs."""
    if dtype == "published":
        matrices = alike(list(matrices))
        if quantized := [matrix for matrix in matrices if isinstance(matrix, Quantized)]:
            layout = Layout.of(quantized[0])
            yield text_section(f"{name}.layout", layout.text())
            if orders := [matrix.order.int() for matrix in quantized if matrix.order is not None]:
                yield f"{name}.order", (as_bytes(order).numpy() for order in orders)
            yield name, (slab for matrix in quantized for slab in pack_quantized(matrix, layout))
            return
    yield name, (slab for matrix in matrices for slab in _matrix(as_floats(matrix), dtype))


def _read(weights: Weights, name: str, dtype: WeightFormat) -> Stored:
    if dtype != "published":
        return weights[name]
    matrix = weights.stored(name)
    is_fp8 = isinstance(matrix, Quantized) and matrix.floating and matrix.bits == 8
    return widen_to_int8(matrix) if is_fp8 else matrix


def _with_biases(weights: Weights, names: Iterable[str], dtype: WeightFormat) -> dict[str, Stored]:
    each = (name + suffix for name in names for suffix in ("", ".bias"))
    return {name: _read(weights, name, dtype) for name in each if name in weights}


def _vector(vector: Tensor) -> Iterator[Bytes]:
    yield as_bytes(padded(vector.float().reshape(1, -1), 1, GROUP)).numpy().ravel()


def _table(table: Tensor, dtype: WeightFormat) -> Iterator[Bytes]:
    for slab in _slabs(table):
        yield (
            as_bytes(padded(slab, 1, GROUP).to(torch.float32 if dtype == "fp32" else torch.bfloat16))
            .numpy()
            .ravel()
        )


def _fused(tensors: _Tensors, names: Sequence[str], activated: bool) -> Stored:
    parts = [tensors[name] for name in names]
    return join(parts, interleaved) if activated else join(parts)


def _fused_bias(tensors: _Tensors, names: Sequence[str], activated: bool) -> Bytes:
    """One float32 for each output of the packed matrix."""
    parts = [
        as_floats(tensors.get(f"{name}.bias", torch.zeros(len(tensors[name])))).float() for name in names
    ]
    column = interleaved([part[:, None] for part in parts]) if activated else torch.cat(parts)[:, None]
    return as_bytes(padded(column, PANEL, 1)).numpy().ravel()


def _product(
    name: str, owners: Iterable[tuple[_Tensors, Sequence[str]]], dtype: WeightFormat, activated: bool = False
) -> Iterator[Section]:
    """`owners` has the tensors and the names of the fused parts of one matrix, or those of each expert's."""
    biases: list[Bytes] = []

    def fused() -> Iterator[Stored]:
        for tensors, parts in owners:
            if any(f"{part}.bias" in tensors for part in parts):
                biases.append(_fused_bias(tensors, parts, activated))
            yield _fused(tensors, parts, activated)

    yield from _matrices(name, fused(), dtype)
    if biases:
        yield f"{name}.bias", iter(biases)


def _projection(weights: Weights, names: Sequence[str], dtype: WeightFormat) -> Iterator[Section]:
    """Neighbours of one kind are fused, under the name of the first."""
    tensors = _with_biases(weights, names, dtype)
    for run in runs_of([tensors[name] for name in names]):
        yield from _product(names[run.start], [(tensors, names[run])], dtype)


def _experts(weights: Weights, layer: str, experts: Experts, dtype: WeightFormat) -> Iterator[Section]:
    for name, parts in ("up", experts.expert.inputs), ("down", ["down"]):
        each = ([f"{layer}.experts.{expert}.{part}" for part in parts] for expert in range(experts.total))
        owners = ((_with_biases(weights, names, dtype), names) for names in each)
        yield from _product(f"{layer}.experts.{name}", owners, dtype, activated=name == "up")


def _mlp(tensors: _Tensors, name: str, mlp: Mlp, dtype: WeightFormat) -> Iterator[Section]:
    yield from _product(f"{name}.up", [(tensors, [f"{name}.{part}" for part in mlp.inputs])], dtype, True)
    yield from _product(f"{name}.down", [(tensors, [f"{name}.down"])], dtype)


def _dense_mlp(weights: Weights, layer: str, mlp: Mlp, dtype: WeightFormat) -> Iterator[Section]:
    tensors = _with_biases(weights, [f"{layer}.{part}" for part in (*mlp.inputs, "down")], dtype)
    # In a parallel layer without a norm of its own, the MLP reads what attention does.
    norms = (weights[name] for name in (f"{layer}.mlp_norm", f"{layer}.attn_norm") if name in weights)
    quantized = dtype in ("int4", "int8") or any(isinstance(each, Quantized) for each in tensors.values())
    if quantized and (neurons := find_outliers(tensors, layer, mlp, next(norms, torch.ones(1)))) is not None:
        tensors, small = split_weights(tensors, layer, neurons), outliers_name(layer)
        yield small, iter([as_bytes(neurons).numpy()])
        yield from _mlp(tensors, small, mlp, outliers_format(dtype))
    yield from _mlp(tensors, layer, mlp, dtype)


def _embedding(weights: Weights, name: str, dtype: WeightFormat) -> Iterator[Section]:
    """A quantized table lies in panels, where a tied head reads it too."""
    if isinstance(table := _read(weights, name, dtype), Quantized):
        yield from _matrices(name, [table], dtype)
    else:
        yield name, _table(table, float_format(dtype))


def _vectors(weights: Weights, *names: str | None) -> Iterator[Section]:
    for name in filter(None, names):
        yield name, _vector(weights[name])
        if f"{name}.bias" in weights:
            yield f"{name}.bias", _vector(weights[f"{name}.bias"])


def _convolution(conv: Tensor, net: DeltaNet) -> Iterator[Bytes]:
    """[channels, conv_width] -> [key head][conv_width][that head's channels]; see `delta_net`."""
    keys = net.num_key_heads * net.key_dim
    parts = zip(conv.tensor_split([keys, 2 * keys]), (net.key_dim, net.key_dim, net.value_dim), strict=True)
    heads = [
        torch.nn.functional.pad(part.unflatten(0, (-1, size)), (0, 0, 0, -size % PANEL))
        .reshape(net.num_key_heads, -1, net.conv_width)
        for part, size in parts
    ]  # fmt: skip
    return _vector(torch.cat(heads, dim=1).transpose(1, 2))


def _sections(weights: Weights, operation: f.Operation, dtype: WeightFormat) -> Iterator[Section]:
    """What one operation reads. Fused matrices go by the name of the first, and an MLP's inputs by `up`."""
    match operation:
        case f.Embed(target, table) if target.name != f.STATES:  # a draft head reads its table twice
            yield from _embedding(weights, table, dtype)
        case f.Normalize(norm=norm):
            yield from _vectors(weights, norm)
        case f.AddBranch(post_norm, norm, scale):
            yield from _vectors(weights, post_norm, norm, scale)
        case f.Project(matrices=matrices):
            yield from _projection(weights, list(matrices), dtype)
        case f.ProjectHeads(matrix=name):
            yield name, (slab for head in weights[name] for slab in _matrix(head, dtype))
        case f.Attend(q_norm=q_norm, k_norm=k_norm, sinks=sinks):
            yield from _vectors(weights, q_norm, k_norm, sinks)
        case f.Recur(number, net):
            yield f"layers.{number}.conv", _convolution(weights[f"layers.{number}.conv"], net)
            yield from _vectors(weights, f"layers.{number}.decay_rate", f"layers.{number}.decay_bias")
        case f.FeedForward(number, mlp):
            yield from _dense_mlp(weights, f"layers.{number}", mlp, dtype)
        case f.Mix(number, experts):
            layer = f"layers.{number}"
            # Rounding would change which experts are chosen.
            yield from _projection(weights, [f"{layer}.router"], "fp32")
            if experts.choice_bias:
                yield from _vectors(weights, f"{layer}.choice_bias")
            if experts.scaled:
                yield from _vectors(weights, f"{layer}.expert_scales")
            yield from _experts(weights, layer, experts, dtype)


def _ahead(work: Iterable[Iterator[Section]], threads: int) -> Iterator[Iterator[Section]]:
    """The same sections, made on several threads. Published weights take many small steps to repack."""

    def finish(sections: Iterator[Section]) -> Iterator[Section]:
        return iter([(name, iter(list(pieces))) for name, pieces in sections])

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            running: deque[Future[Iterator[Section]]] = deque()
            for sections in work:
                running.append(pool.submit(finish, sections))
                if len(running) > threads * _OPERATIONS_AHEAD:
                    yield running.popleft().result()
            yield from (future.result() for future in running)
    finally:
        torch.set_num_threads(before)


def pack_model(
    spec: DecoderSpec, weights: Weights, dtype: WeightFormat, progress: Progress, threads: int = 1
) -> Iterator[Section]:
    """All of a model's sections, in the order in which a step reads them."""
    operations, packed = f.forward_pass(spec), set()
    work: Iterator[Iterator[Section]] = (_sections(weights, operation, dtype) for operation in operations)
    if dtype == "published":  # each thread holds a layer, and so there is at most one for eight layers
        work = _ahead(work, max(1, min(threads, spec.num_layers // 8)))
    for operation, sections in zip(operations, work, strict=True):
        if isinstance(operation, f.Attend | f.Recur):
            progress("packing", operation.layer, spec.num_layers + 1)
        for section in sections:
            packed.add(section[0])
            yield section
    progress("packing", spec.num_layers, spec.num_layers + 1)
    if spec.role != "encoder" and not (spec.tied_head and "embed.layout" in packed):
        head = _read(weights, "embed" if spec.tied_head else "head", dtype)
        yield from _matrices("head", [head], head_format(dtype))
    if "head.bias" in weights:
        yield "head.bias", _vector(weights["head.bias"])
    progress("packing", spec.num_layers + 1, spec.num_layers + 1)


def packed_bytes(spec: DecoderSpec, dtype: WeightFormat) -> int:
    """About what `pack_model` will yield, padding aside. For "published", see `Weights.stored_bytes`."""
    per_weight = {"fp32": 4, "bf16": 2, "int8": 1 + 2 / GROUP, "int4": 0.5 + 2 / INT4_GROUP}
    sizes = {name: math.prod(shape) for name, shape in spec.shapes().items() if name != "head"}
    tables = sizes["embed"] + sizes.get("input_embed", 0)
    return int(
        (sum(sizes.values()) - tables) * per_weight[dtype]
        + tables * per_weight[float_format(dtype)]
        + sizes["embed"] * per_weight[head_format(dtype)]
    )
