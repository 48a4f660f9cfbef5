"""The host's plan for a step: buckets, work items and splits."""

import random
from collections import Counter

import pytest
import torch

from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu.step import ITEM_FIELDS, MAX_SPLITS, StepPacker, bucket_sizes
from tests.gpu.helpers import small_spec


@pytest.mark.parametrize("most", [1, 3, 16, 100, 512])
def test_buckets_rise_to_the_largest_step_with_little_padding(most):
    sizes = bucket_sizes(most)
    assert sizes == tuple(sorted(set(sizes))) and sizes[-1] == most
    for tokens in range(1, most + 1):
        assert min(size for size in sizes if size >= tokens) - tokens < min(tokens, 32)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (32, 32), (28, 4), (4, 1), (20, 1)])
def test_items_cover_each_row_once_for_each_split_within_the_buckets_shape(heads, kv_heads):
    rng, sharing = random.Random(0), heads // kv_heads
    packer = StepPacker(small_spec(heads, kv_heads), torch.bfloat16, bucket_sizes(64))
    shapes = {}
    for _ in range(25):
        lengths = rng.choices([1, 1, 1, 1, 2, 5, 16, 32, 70], k=rng.choice([1, 2, 5, 30]))
        chunks = [Chunk([0] * length, int(2 ** rng.uniform(0, 17)), range(8200)) for length in lengths]
        packed = packer.pack(chunks, {})
        step = packer.unpack(packed.shape, torch.from_numpy(packed.data))
        token_splits = step.token_splits.view(-1, 2).tolist()

        covered = Counter()
        for first, end, *_, split, splits in step.items.view(-1, ITEM_FIELDS).tolist():
            assert end - first <= packed.shape.item_rows and splits <= MAX_SPLITS
            covered.update((row, split, splits) for row in range(first, end))
        assert covered == Counter(
            (token * sharing + head, split, splits)
            for token, (_, splits) in enumerate(token_splits)
            for head in range(sharing)
            for split in range(splits)
        )
        partials = [first + split for first, splits in token_splits if splits > 1 for split in range(splits)]
        assert len(set(partials)) == len(partials) and max(partials, default=-1) < packed.shape.partials
        assert packed.padded == (sum(lengths) <= 64 and max(lengths) <= 32)
        if packed.padded:
            assert shapes.setdefault(packed.shape.tokens, packed.shape) == packed.shape


def test_one_long_context_among_short_ones_gets_the_splits():
    packer = StepPacker(small_spec(32, 8), torch.bfloat16)
    packed = packer.pack([Chunk([0], start, range(8200)) for start in [100_000] + [300] * 63], {})
    step = packer.unpack(packed.shape, torch.from_numpy(packed.data))
    assert step.token_splits[1::2].tolist() == [MAX_SPLITS] + [1] * 63


def test_deterministic_steps_have_one_tile_and_no_splits():
    packer = StepPacker(small_spec(), torch.bfloat16, bucket_sizes(8), deterministic=True)
    shapes = [packer.pack([Chunk([0] * length, 5000, range(400))], {}).shape for length in (1, 100)]
    assert {(shape.item_rows, shape.partials) for shape in shapes} == {(64, 0)}
