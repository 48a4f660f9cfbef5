"""A step's chunks as tensors: what the PyTorch layers and the attention kernels read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slotwise_kernels.batch import Chunk, cache_slots, join_pictures, lay_out, output_rows, state_slots
from slotwise_kernels.layers.ops import PictureTensors
from slotwise_kernels.layers.spec import Adapter, AttentionKind


@dataclass(frozen=True, slots=True)
class StepTensors:
    """All int64. A padding token has slot -1 and empty regions; a padding chunk has no tokens."""

    token_ids: Tensor  # [tokens]
    slots: Tensor  # [2 (full layers, sliding layers), tokens]: see `batch.cache_slots`
    key_positions: Tensor  # [kinds, tokens]: see `batch.Layout`
    regions: Tensor  # [kinds, tokens, MAX_REGIONS, 4]
    output_rows: Tensor  # [outputs]
    first_rows: Tensor  # [chunks + 1]: chunk c has tokens first_rows[c] to first_rows[c + 1]
    tables: Tensor  # [2, chunks, most blocks]: see `batch.Chunk`, as for the next four
    kept_blocks: Tensor  # [chunks]
    gap_blocks: Tensor  # [chunks]
    groups: Tensor  # [chunks]
    state_sources: Tensor  # [chunks]
    state_slots: Tensor  # [tokens]: see `batch.state_slots`
    adapter_rows: tuple[tuple[Adapter, Tensor], ...] = ()  # each adapter in use, with its tokens
    pictures: PictureTensors | None = None


def step_tensors(
    chunks: Sequence[Chunk],
    kinds: Sequence[AttentionKind],
    device: torch.device | str = "cpu",
    adapters: Mapping[str, Adapter] | None = None,
) -> StepTensors:
    def tensor(values: object) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(device)

    layouts = [lay_out(chunks, kind.window) for kind in kinds]
    first_rows = np.cumsum([0, *(len(chunk.token_ids) for chunk in chunks)])
    pools = (False, True)
    longest = max(len(chunk.table(sliding)) for chunk in chunks for sliding in pools)
    tables = np.zeros((len(pools), len(chunks), longest), np.int64)
    adapter_rows: dict[str, list[int]] = {}
    for index, chunk in enumerate(chunks):
        for sliding in pools:
            tables[int(sliding), index, : len(chunk.table(sliding))] = chunk.table(sliding)
        if chunk.adapter is not None:
            adapter_rows.setdefault(chunk.adapter, []).extend(range(*first_rows[index : index + 2]))
    pictures = None
    if joined := join_pictures(chunks):
        embeddings = None if joined.embeddings is None else torch.from_numpy(joined.embeddings).to(device)
        pictures = PictureTensors(tensor(joined.table), embeddings)
    return StepTensors(
        pictures=pictures,
        token_ids=tensor([token for chunk in chunks for token in chunk.token_ids]),
        slots=tensor([cache_slots(chunks, sliding) for sliding in pools]),
        key_positions=tensor([layout.key_positions for layout in layouts]),
        regions=tensor([layout.regions for layout in layouts]),
        output_rows=tensor(output_rows(chunks)),
        first_rows=tensor(first_rows),
        tables=tensor(tables),
        kept_blocks=tensor([chunk.kept_blocks for chunk in chunks]),
        gap_blocks=tensor([chunk.gap_blocks for chunk in chunks]),
        groups=tensor([chunk.group for chunk in chunks]),
        state_sources=tensor([chunk.state_source for chunk in chunks]),
        state_slots=tensor(state_slots(chunks)),
        adapter_rows=tuple(((adapters or {})[name], tensor(rows)) for name, rows in adapter_rows.items()),
    )
