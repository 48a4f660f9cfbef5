"""One rank's part of a checkpoint's tensors, and of an adapter's."""

import math
from dataclasses import replace

from model_runtime.models.weights import CheckpointWeights
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Quantized, Stored, as_floats, widen_to_int8
from slotwise_kernels.layers.spec import Adapter, DecoderSpec, Weights
from slotwise_kernels.layers.splitting import Cut, cuts

_SMALLEST_GROUP = 16  # see `Factor`


class RankWeights:
    """Implements `spec.Weights` for the spec `part`. It holds at most one whole tensor at a time."""

    def __init__(self, weights: Weights, whole: DecoderSpec, part: DecoderSpec, rank: int) -> None:
        self._weights, self._rank, self._cuts = weights, rank, cuts(whole, part, rank)
        self.fingerprint = f"{weights.fingerprint}, rank {rank} of {part.ranks}"
        own, total = (sum(map(math.prod, spec.shapes().values())) for spec in (part, whole))
        self.stored_bytes = weights.stored_bytes * own // total

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        cut = self._cuts.get(name.removesuffix(".bias"))
        if cut is None:
            return self._weights[name]
        if name.endswith(".bias") and cut.axis:  # the ranks' products are summed, so only one adds it
            return self._weights[name] * (self._rank == 0)
        read = self._read_slice(name, cut)
        return _take(self._weights[name], cut) if read is None else as_floats(read)

    def stored(self, name: str) -> Stored:
        if name.endswith(".bias"):
            return self[name]
        if (cut := self._cuts.get(name)) is None:
            return self._weights.stored(name)
        if (read := self._read_slice(name, cut)) is not None:
            return read
        matrix = self._weights.stored(name)
        if not isinstance(matrix, Quantized):
            return _take(matrix, cut)
        return _columns(matrix, *cut.spans) if cut.axis else matrix.map_rows(lambda rows: _take(rows, cut))

    def _read_slice(self, name: str, cut: Cut) -> Stored | None:
        if isinstance(self._weights, CheckpointWeights) and len(cut.spans) == 1:
            return self._weights.read_slice(name, cut.axis, *cut.spans)
        return None


def cut_adapter(adapter: Adapter, rank_cuts: dict[str, Cut]) -> Adapter:
    matrices = {}
    for name, (a, b) in adapter.matrices.items():
        if cut := rank_cuts.get(name):
            by_head = a.ndim == 3
            a, b = _take(a, cut) if cut.axis or by_head else a, b if cut.axis else _take(b, cut)
        matrices[name] = a, b
    return Adapter(matrices)


def _take(tensor: Tensor, cut: Cut) -> Tensor:
    """A copy, which does not keep the whole tensor in memory."""
    return torch.cat([tensor[:, span] if cut.axis else tensor[span] for span in cut.spans], cut.axis)


def _columns(matrix: Quantized, span: slice) -> Quantized:
    """Codes and scales stay as they are, unless the span cuts groups too finely or they are scattered."""
    inputs, width = matrix.shape[1], span.stop - span.start
    groups = [math.gcd(each.group, width) if each.group < inputs else width for each in matrix.factors]
    if matrix.order is not None or any(group % _SMALLEST_GROUP and group != width for group in groups):
        return widen_to_int8(matrix.values()[:, span])
    factors = tuple(
        each._replace(
            group=group,
            values=each.values[:, torch.arange(span.start, span.stop, group) // min(each.group, inputs)],
        )
        for each, group in zip(matrix.factors, groups, strict=True)
    )
    return replace(matrix, codes=matrix.codes[:, span].contiguous(), factors=factors)
