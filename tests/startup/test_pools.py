"""How free memory is divided among blocks, sliding blocks and recurrent states."""

import pytest

from model_runtime.errors import StartError
from model_runtime.options import RuntimeOptions
from model_runtime.startup.pools import CacheShape, Pools, choose_pools

MB = 2**20
GEMMA = CacheShape(6 * MB, sliding_block_bytes=5 * MB, sliding_window=1024)
HYBRID = CacheShape(MB, state_bytes=100 * MB)


def choose(shape, free_mb, window=8192, wanted_slots=16, on_gpu=False, **options):
    options = RuntimeOptions(model="", **options)
    return choose_pools(options, shape, window, wanted_slots, 256, free_mb * MB, on_gpu)


@pytest.mark.parametrize(
    ("ctx_size", "free_mb", "on_gpu", "window", "blocks"),
    [
        (None, 99_000, False, 8192, 16 * 514),
        (None, 99_000, True, 8192, 94_050),
        (None, 2000, False, 8192, 1000),
        (None, 500, False, 3968, 250),
        (8192, 600, False, 8192, 514),
    ],
)
def test_the_pool_follows_free_memory(ctx_size, free_mb, on_gpu, window, blocks):
    assert choose(CacheShape(MB), free_mb, on_gpu=on_gpu, ctx_size=ctx_size) == Pools(window, 16, blocks)


def test_a_window_that_was_asked_for_is_never_lowered():
    with pytest.raises(StartError, match=r"500 MB are free for .* \(514 MB\); lower --ctx-size$"):
        choose(CacheShape(MB), 500, ctx_size=8192)


@pytest.mark.parametrize(("slots", "gain"), [(16, 3.4), (256, 2.2)])
def test_sliding_layers_let_the_same_memory_hold_more_tokens(slots, gain):
    sliding, full = (choose(s, 20_000, 32_768, slots, on_gpu=True) for s in (GEMMA, CacheShape(6 * MB)))
    assert sliding.size_bytes(GEMMA) <= 19_000 * MB
    assert sliding.blocks > gain * full.blocks


def test_the_sliding_pool_shrinks_before_the_window_is_lowered():
    pools = choose(GEMMA, 6000, 32_768)
    assert pools.window == 32_768 > 4 * choose(CacheShape(6 * MB), 6000, 32_768).window
    assert pools.size_bytes(GEMMA) <= 3000 * MB


@pytest.mark.parametrize("options", [{"window": 1024}, {"kv_tokens": 9000}])
def test_sliding_layers_get_no_pool_that_would_save_nothing(options):
    assert choose(GEMMA, 99_000, **options).sliding_blocks == 0


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_model_whose_layers_all_slide_pays_only_for_their_windows(on_gpu):
    shape = CacheShape(MB, MB, 1024)
    pools = choose(shape, 1000, 131_072, on_gpu=on_gpu)
    assert pools.window == 131_072 and pools.size_bytes(shape) == pools.sliding_blocks * MB < 1000 * MB


@pytest.mark.parametrize(("free_mb", "slots", "states"), [(99_000, 16, 64), (12_000, 16, 30), (4000, 6, 10)])
def test_states_come_first_and_bound_the_slots(free_mb, slots, states):
    pools = choose(HYBRID, free_mb)
    assert (pools.slots, pools.states) == (slots, states)
    assert pools.size_bytes(HYBRID) <= free_mb * MB / 2


def test_slots_that_were_asked_for_are_never_lowered():
    assert choose(HYBRID, 4000, slots=16).slots == 16
    with pytest.raises(StartError, match=r"25 recurrent states .* lower --ctx-size or --slots"):
        choose(HYBRID, 2000, slots=16)
