"""The rotary, cache and attention kernels against the reference."""

from dataclasses import replace

import pytest
import torch

from slotwise_kernels.batch import BLOCK_TOKENS
from slotwise_kernels.gpu.ops import GpuOps
from slotwise_kernels.layers.ops import Heads, Rotary, Scoring
from slotwise_kernels.layers.step_tensors import step_tensors
from slotwise_kernels.reference import ops as reference
from tests.gpu.helpers import (
    assert_close,
    attention_kind,
    chunk_at,
    gpu_step,
    moved,
    random_norm,
    shuffled_blocks,
    small_spec,
    splits_by_token,
)

BLOCKS = 96
ops = GpuOps()


def rotary_of(spec):
    kind = spec.kinds[0]
    return Rotary(0, torch.tensor(kind.frequencies, dtype=torch.float64), kind.amplitude, kind.window > 0)


def random_cache(spec, chunks):
    """Random keys and values wherever a chunk has a past that it may see, and NaN everywhere else."""
    cache = torch.full((2, BLOCKS, spec.num_kv_heads, BLOCK_TOKENS, spec.head_dim), torch.nan)
    for chunk in chunks:
        kept = range(chunk.n_keep if chunk.dropped else 0)
        for position in (*kept, *range(len(kept) + chunk.dropped, chunk.start)):
            block = chunk.blocks[chunk.table_index(position // BLOCK_TOKENS)]
            cache[:, block, :, position % BLOCK_TOKENS].normal_()
    return cache


def check(device, spec, chunks, dtype=torch.float32, norms=(None, None), **packing):
    """Compare the cache and the attention's result, and return the step."""
    step, expected_step = gpu_step(chunks, spec, dtype, device, **packing), step_tensors(chunks, spec.kinds)
    tokens, rotary = len(expected_step.token_ids), rotary_of(spec)
    widths = [heads * spec.head_dim for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
    qkv, scoring = torch.randn(step.shape.tokens, sum(widths)).to(dtype), Scoring(spec.attention_scale)
    expected_cache = random_cache(spec, chunks).to(dtype)
    cache = expected_cache.to(device, copy=True)

    queries = reference.rotate_and_store(
        Heads(*qkv[:tokens].split(widths, 1)), expected_cache, expected_step, rotary, *norms
    )
    expected = reference.attend(queries, expected_cache, expected_step, rotary, scoring)
    rotary, norms = moved(rotary, device), [moved(norm, device) for norm in norms]
    queries = ops.rotate_and_store(Heads(*qkv.to(device).split(widths, 1)), cache, step, rotary, *norms)
    actual = ops.attend(queries, cache, step, rotary, scoring)

    assert_close(cache.nan_to_num(99), expected_cache.nan_to_num(99), dtype)
    assert_close(actual[:tokens], expected, dtype)
    assert not actual[tokens:].any()
    return step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(3, 1, 64), (2, 1, 128), (1, 1, 256)])
def test_prompts_and_single_tokens_share_a_step(device, heads, kv_heads, head_dim, dtype):
    free = shuffled_blocks(BLOCKS)
    chunks = [chunk_at(free, start, length) for start, length in [(0, 1), (13, 35), (63, 1), (64, 2)]]
    step = check(device, small_spec(heads, kv_heads, head_dim), chunks, dtype)
    assert [int(each.items[0]) > 0 for each in step.work[0].passes] == [True] * (
        1 + (dtype == torch.bfloat16)
    )


@pytest.mark.parametrize(("heads", "kv_heads"), [(7, 1), (20, 1), (3, 3)])
def test_any_number_of_query_heads_share_a_key(device, heads, kv_heads):
    free = shuffled_blocks(BLOCKS)
    check(device, small_spec(heads, kv_heads), [chunk_at(free, 20, 3), chunk_at(free, 5, 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_context_is_split_and_merged(device, dtype):
    free = shuffled_blocks(BLOCKS)
    chunks = [chunk_at(free, 3, 1), chunk_at(free, 700, 1), chunk_at(free, 254, 3)]
    step = check(device, small_spec(2, 1), chunks, dtype)
    assert splits_by_token(step) == {1: 6, 2: 3, 3: 3, 4: 3}


def test_a_prompt_with_a_long_past_is_split_and_merged(device):
    free = shuffled_blocks(BLOCKS)
    step = check(device, small_spec(2, 1), [chunk_at(free, 130, 1), chunk_at(free, 1100, 17)], torch.bfloat16)
    assert step.shape.prefill and splits_by_token(step) == dict.fromkeys(range(18), 2)


def test_programs_take_several_items_when_there_are_more_than_the_grid(device, monkeypatch):
    monkeypatch.setattr("slotwise_kernels.gpu.layout._USUAL_DECODE_CHUNKS", 2)
    free = shuffled_blocks(BLOCKS)
    chunks = [chunk_at(free, start, 1) for start in range(5)]
    [only] = check(device, small_spec(4, 2), chunks, deterministic=True).work[0].passes
    assert only.grid_items < only.items[0]


def test_padding_writes_nothing_and_yields_zeros(device):
    free = shuffled_blocks(BLOCKS)
    step = check(device, small_spec(2, 1), [chunk_at(free, 140, 2), chunk_at(free, 0, 1)], buckets=(2, 8))
    assert step.shape.tokens == 8


@pytest.mark.parametrize(
    ("window", "group", "neighbours"), [(0, 1, 0), (0, 4, 8), (0, 2, 64), (1, 1, 0), (20, 4, 8), (45, 1, 0)]
)
def test_shift_window_and_self_extend_compose(device, window, group, neighbours):
    free, extend = shuffled_blocks(BLOCKS), {"group": group, "neighbours": neighbours}
    chunks = [
        chunk_at(free, 11, 3, n_keep=3, dropped=4, **extend),  # all within one block
        chunk_at(free, 150, 9, n_keep=21, dropped=100, **extend),
        chunk_at(free, 70, 2, n_keep=21, **extend),  # before its first shift
    ]
    check(device, small_spec(2, 1, kind=attention_kind(16, window=window)), chunks)


def test_splits_cover_all_four_regions(device):
    chunk = chunk_at(shuffled_blocks(BLOCKS), 915, 5, n_keep=150, dropped=640, group=4, neighbours=128)
    step = check(device, small_spec(2, 1), [chunk])
    regions = step.regions[0].view(-1, 4, 4)
    assert splits_by_token(step) and (regions[..., 1] > regions[..., 0]).any(0).all()


@pytest.mark.parametrize("dropped", [1_000_000, 2_000_000_000])
def test_angles_stay_exact_at_large_positions(device, dropped):
    free = shuffled_blocks(BLOCKS)
    chunks = [
        chunk_at(free, dropped + 40, 3, n_keep=5, dropped=dropped),
        chunk_at(free, dropped + 40, 3, n_keep=5, dropped=dropped, group=4, neighbours=16),
    ]
    check(device, small_spec(2, 1), chunks)


@pytest.mark.parametrize(("head_dim", "pairs", "centered"), [(80, 16, True), (40, 5, False), (32, 0, False)])
def test_partial_rotary_with_amplitude_and_head_norms(device, head_dim, pairs, centered):
    free = shuffled_blocks(BLOCKS)
    spec = small_spec(2, 1, head_dim, attention_kind(pairs, amplitude=1.3))
    chunks = [chunk_at(free, 30, 4), chunk_at(free, 50, 2, n_keep=4, dropped=20, group=2, neighbours=8)]
    check(device, spec, chunks, norms=(random_norm(head_dim, centered), random_norm(head_dim, centered)))


def test_offsets_into_a_large_pool_have_64_bits(device):
    """Its pages are never touched, so on the host the pool takes address space and no memory."""
    spec, dtype = small_spec(2, 1, 64), torch.bfloat16
    first = 2**31 // (BLOCK_TOKENS * 64)
    low = chunk_at([2, 0], 0, 20)
    high = replace(low, blocks=[first + block for block in low.blocks])
    cache = torch.empty(2, first + 3, 1, BLOCK_TOKENS, 64, dtype=dtype, device=device)
    qkv, rotary = (
        Heads(*torch.randn(20, 256).to(device, dtype).split([128, 64, 64], 1)),
        moved(rotary_of(spec), device),
    )

    def attend(chunk):
        step = gpu_step([chunk], spec, dtype, device)
        return ops.attend(
            ops.rotate_and_store(qkv, cache, step, rotary, None, None), cache, step, rotary, Scoring(0.1)
        )

    assert torch.equal(attend(high), attend(low))
    assert torch.equal(cache[:, high.blocks[0]], cache[:, low.blocks[0]])
