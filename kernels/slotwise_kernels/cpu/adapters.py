"""LoRA adapters in the layout that the fused products read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.cpu.formats import FORMAT_CODES, GROUP, PANEL
from slotwise_kernels.cpu.packing import interleaved, pack_panels, padded
from slotwise_kernels.cpu.program import LoraTarget
from slotwise_kernels.cpu.records import LORA, address_of
from slotwise_kernels.deferred import torch
from slotwise_kernels.layers.spec import Adapter, WeightFormat


class PackedAdapter:
    """One LORA record for each product of the program that an adapter can add to."""

    def __init__(self, adapter: Adapter, targets: list[LoraTarget], dtype: WeightFormat) -> None:
        self._arrays: list[NDArray[Any]] = []
        self._records = np.zeros(len(targets), LORA)
        for index, target in enumerate(targets):
            if any(name in adapter.matrices for name in target.parts):
                self._records[index] = self._pack(adapter, target, dtype)
        self.address = address_of(self._records)
        self.size_bytes = sum(array.nbytes for array in self._arrays)
        self.widest_rank = PANEL * int(self._records["down_panels"].max())
        self.most_heads = 1 + max(target.head or 0 for target in targets)

    def _pack(self, adapter: Adapter, target: LoraTarget, dtype: WeightFormat) -> tuple[int, ...]:
        pairs = [adapter.matrices.get(name) for name in target.parts]
        if target.head is not None:
            pairs = [pair and (pair[0][target.head], pair[1][target.head]) for pair in pairs]
        down = padded(torch.cat([padded(pair[0].float(), PANEL, 1) for pair in pairs if pair]), 1, GROUP)
        blocks = [
            padded(pair[1].float(), 1, PANEL) if pair else torch.zeros(outputs, 0)
            for pair, outputs in zip(pairs, target.parts.values(), strict=True)
        ]
        up = torch.block_diag(*blocks)
        up = interleaved(up.split(list(target.parts.values()))) if target.activated else padded(up, PANEL, 1)

        # `up` is block diagonal, so each panel keeps only the range of ranks in which it is not zero.
        panels = up.reshape(-1, PANEL, len(down))
        used = (panels.reshape(len(panels), PANEL, -1, PANEL) != 0).any(3).any(1).numpy()  # [panel, 16 ranks]
        first, end = used.argmax(1), used.shape[1] - used[:, ::-1].argmax(1)
        rank = PANEL * int(np.where(used.any(1), end - first, 1).max())
        starts = np.minimum(PANEL * first, len(down) - rank)
        ranks = torch.from_numpy(starts[:, None, None] + np.arange(rank))
        narrow = panels.gather(2, ranks.expand(-1, PANEL, -1)).flatten(0, 1)

        arrays = pack_panels(down, dtype), pack_panels(narrow, dtype), np.where(used.any(1), starts, -1)
        self._arrays += arrays
        down_at, up_at, offsets_at = (address_of(array) for array in arrays)
        return down_at, len(down) // PANEL, up_at, rank, offsets_at, FORMAT_CODES[dtype]


@dataclass(frozen=True, slots=True)
class PreparedAdapter(Adapter):
    """An adapter whose matrices have been moved to `packed`."""

    packed: PackedAdapter
