"""A step's way to the device: buckets, block tables, the layout, and attention's work items."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from slotwise_kernels.batch import BLOCK_TOKENS, Chunk
from slotwise_kernels.gpu import layout
from slotwise_kernels.gpu import step as packing
from slotwise_kernels.gpu.layout import StepLayout
from slotwise_kernels.gpu.step import StepContents, StepPacker, bucket_sizes
from slotwise_kernels.gpu.tiles import Tiles
from slotwise_kernels.layers.step_tensors import step_tensors
from tests.gpu.helpers import (
    attention_kind,
    chunk_at,
    gpu_step,
    listed,
    shuffled_blocks,
    small_spec,
    splits_by_token,
)

MAX_SPLITS = layout.MAX_SPLITS.value


@pytest.mark.parametrize("most", [1, 3, 16, 100, 512, 2048, 9000])
def test_buckets_rise_to_the_largest_step_with_little_padding(most):
    sizes = bucket_sizes(most)
    assert sizes == tuple(sorted(set(sizes))) and sizes[-1] == most and len(sizes) < 64
    for tokens in range(1, most + 1):
        assert min(size for size in sizes if size >= tokens) - tokens < min(tokens, max(32, tokens / 8))


@pytest.mark.parametrize("one_tile", [False, True])
def test_every_step_without_adapters_or_self_extend_has_a_shape_captured_at_the_start(one_tile):
    rng, packer = random.Random(0), StepPacker(bucket_sizes(2048), StepContents(one_tile))
    captured = set(packer.plain_shapes())
    for _ in range(500):
        lengths = [1] * rng.choice([0, 1, 7, 256]) + [round(2 ** rng.uniform(0, 9)) for _ in range(3)]
        assert packer.pack([Chunk([0] * n, 0, [0]) for n in lengths], {}).shape in captured


def test_the_layout_is_the_one_that_batch_defines(device):
    rng, kinds = random.Random(0), (attention_kind(16), attention_kind(16, window=20))
    [full] = small_spec().layers
    spec = replace(small_spec(), kinds=kinds, layers=(full, replace(full, mixer=replace(full.mixer, kind=1))))
    for _ in range(4):
        free, chunks = shuffled_blocks(400), []
        for length in rng.sample([1, 1, 2, 17, 140], 4):
            n_keep, dropped = rng.choice([0, 3, 16, 21]), rng.choice([0, 4, 100, 2_000_000_000])
            group, neighbours = rng.choice([(1, 0), (4, 8), (2, 64)])
            start = rng.randrange(200) + (n_keep + dropped if dropped else 0)
            chunk = chunk_at(free, start, length, n_keep, dropped, group=group, neighbours=neighbours)
            chunk.sliding_blocks = rng.sample(range(400), len(chunk.blocks) + rng.randrange(2))
            token_ids = rng.choices(range(96), k=length)
            chunks.append(replace(chunk, token_ids=token_ids, num_outputs=rng.randint(0, length)))
        step = gpu_step(chunks, spec, torch.bfloat16, device, buckets=(200,))
        wanted = step_tensors(chunks, kinds, device)
        tokens, outputs = len(wanted.token_ids), len(wanted.output_rows)

        assert step.token_ids[:tokens].tolist() == wanted.token_ids.tolist()
        assert step.slots.tolist() == [pool + [-1] * (200 - tokens) for pool in wanted.slots.tolist()]
        assert step.output_rows.tolist() == wanted.output_rows.tolist() + [0] * (tokens - outputs)
        assert step.key_positions[:, :tokens].tolist() == wanted.key_positions.tolist()
        assert step.regions[:, :tokens].tolist() == wanted.regions.tolist()
        padding = step.regions[:, tokens:]
        assert (padding[..., 1] <= padding[..., 0]).all()


@pytest.mark.parametrize("entries", [packing.TABLE_ENTRIES, 400])
def test_the_device_follows_tables_that_grow_are_replaced_and_are_reclaimed(device, monkeypatch, entries):
    monkeypatch.setattr(packing, "TABLE_ENTRIES", entries)
    rng, packer = random.Random(0), StepPacker((2,), StepContents())
    expander = StepLayout(small_spec(), torch.bfloat16, Tiles(), 2, device)
    on_device, ids = expander.new_tables(entries), iter(range(1, 100))
    tables = {next(ids): [7] for _ in range(3)}
    for _ in range(12):
        if rng.random() < 0.4:
            del tables[rng.choice(list(tables))]
            tables[next(ids)] = [rng.randrange(1000)]
        chunks = []
        for table_id in rng.sample(list(tables), 2):
            blocks = tables[table_id]
            blocks += rng.sample(range(1000), rng.choice([0, 1, 70]) if len(blocks) < 40 else 1)
            chunks.append(Chunk([0], len(blocks) * BLOCK_TOKENS - 1, blocks, table_id=table_id))
        packed = packer.pack(chunks, {})
        assert packed.table_entries <= entries
        step = expander.expand(
            packed.shape, torch.tensor(packed.data, dtype=torch.int32).to(device), on_device
        )
        starts = {item[0] // 2: item[2] for item in listed(step.work[0].passes[0].items, layout.ITEM_WORDS)}
        for index, chunk in enumerate(chunks):
            assert on_device[0, starts[index] :][: len(chunk.blocks)].tolist() == chunk.blocks


def test_a_decoding_step_sends_as_much_at_any_context():
    def words(blocks):
        packer, chunk = StepPacker((1,), StepContents()), Chunk([0], 0, list(range(blocks)), 1, table_id=1)
        first, same = (len(packer.pack([chunk], {}).data) for _ in range(2))
        chunk.blocks.append(0)
        return first - blocks, same, len(packer.pack([chunk], {}).data) - 1

    assert len({*words(1), *words(8000)}) == 1


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (32, 32), (28, 4), (20, 1)])
def test_items_cover_each_row_once_for_each_split(device, heads, kv_heads):
    rng, sharing = random.Random(0), heads // kv_heads
    for count in (1, 2, 5, 12):
        lengths = rng.choices([1, 1, 1, 1, 2, 5, 16, 17, 70], k=count)
        chunks = [Chunk([0] * length, int(2 ** rng.uniform(0, 17)), [0]) for length in lengths]
        chunks = [replace(c, n_keep=0, gap_blocks=c.start // BLOCK_TOKENS, blocks=[0] * 6) for c in chunks]
        step = gpu_step(
            chunks, small_spec(heads, kv_heads), torch.bfloat16, device, buckets=bucket_sizes(900)
        )
        merges = {
            token: (first, splits) for token, first, splits in listed(step.work[0].merges, layout.MERGE_WORDS)
        }

        covered = Counter()
        for tile, items, _ in step.work[0].passes:
            for first, end, *_, split, splits, partial in listed(items, layout.ITEM_WORDS):
                assert 0 < end - first <= tile.rows and splits <= MAX_SPLITS
                covered.update((row, split, splits) for row in range(first, end))
                if splits > 1:
                    token = first // sharing
                    assert partial + token * splits == merges[token][0] + split
        splits_of = [merges.get(token, (0, 1))[1] for token in range(step.shape.tokens)]
        assert covered == Counter(
            (token * sharing + head, split, splits)
            for token, splits in enumerate(splits_of)
            for head in range(sharing)
            for split in range(splits)
        )
        partials = [first + split for first, splits in merges.values() for split in range(splits)]
        assert len(set(partials)) == len(partials) and max(partials, default=-1) < step.work[0].partials


def test_one_long_context_among_many_short_ones_gets_the_splits_and_goes_first(device):
    starts = [100] * 129 + [100_000]  # more chunks than the kernel measures at a time
    chunks = [Chunk([0], start, range(start // BLOCK_TOKENS + 1)) for start in starts]
    step = gpu_step(chunks, small_spec(32, 8), torch.bfloat16, device)
    [(token, splits)] = splits_by_token(step).items()
    assert token == 129 and splits >= MAX_SPLITS // 2
    first_rows = [item[0] for item in listed(step.work[0].passes[0].items, layout.ITEM_WORDS)]
    assert first_rows == [129 * 4] * splits + list(range(0, 129 * 4, 4))


def test_deterministic_steps_have_one_tile_and_no_splits(device):
    chunks = [Chunk([0] * length, 5000, range(400)) for length in (1, 100)]
    steps = [gpu_step([chunk], small_spec(), torch.bfloat16, device, deterministic=True) for chunk in chunks]
    assert len({each.tile for step in steps for each in step.work[0].passes}) == 1
    assert not any(step.work[0].partials or splits_by_token(step) for step in steps)
