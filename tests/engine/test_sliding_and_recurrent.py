"""What sliding and recurrent layers hold, and what the prefix cache can do for them."""

import pytest

from tests.engine.fakes import expected, fake_rig, noise, stammer

WIDTH = 40
POOLS = {
    "sliding": {"sliding_window": WIDTH, "sliding_blocks": 48},
    "recurrent": {"num_states": 12},
    "both": {"sliding_window": WIDTH, "sliding_blocks": 48, "num_states": 12},
}


def rig_with(kind, **options):
    return fake_rig(**{"window": 2048, "blocks": 1024, "model": stammer} | POOLS[kind] | options)


@pytest.fixture(params=POOLS)
def rig(request):
    return rig_with(request.param)


def check(rig, answer):
    config = rig.core.config
    layers = {"sliding_window": config.sliding_window, "recurrent": config.num_states > 0}
    for index, choice in answer.choices.items():
        assert (
            choice.scored == expected(answer.request, answer.request.max_tokens, index, stammer, **layers)[1]
        )
    return answer


def generate(rig, prompt, **fields):
    return check(rig, rig.generate(prompt, **fields))


def test_a_repeated_prompt_is_read_from_its_last_block_boundary(rig):
    generate(rig, noise(300), max_tokens=100)
    assert generate(rig, noise(300), seed=1).finish.cached_tokens == 288


def test_the_next_turn_goes_on_from_the_end_of_the_answer(rig):
    first = generate(rig, noise(100), max_tokens=100)
    assert generate(rig, noise(100) + first.tokens + noise(20, 1)).finish.cached_tokens == 192


def test_a_template_may_rewrite_the_end_of_the_prompt(rig):
    generate(rig, noise(98), max_tokens=100)
    assert generate(rig, noise(95) + noise(50, 1)).finish.cached_tokens == 80


def test_a_kept_system_prompt_is_shared_at_once_and_outlives_a_long_prompt(rig):
    generate(rig, noise(100) + noise(1200, 1), n_keep=100)
    assert generate(rig, noise(100) + noise(60, 2), n_keep=100).finish.cached_tokens == 96


def test_a_state_is_saved_where_two_prompts_part():
    rig = rig_with("recurrent")
    answers = [generate(rig, noise(100) + noise(200, seed)) for seed in (1, 2, 3)]
    assert [answer.finish.cached_tokens for answer in answers] == [0, 0, 96]


def test_a_long_answer_leaves_one_state_in_the_cache():
    rig = rig_with("recurrent")
    generate(rig, noise(10), max_tokens=500)
    assert rig.core.cache.states.num_cached == 1


def test_choices_share_the_prompt(rig):
    generate(rig, noise(200), n=4, max_tokens=3)
    assert sum(rig.core.decoder.step_tokens) == 200 + 3 * 8 + 4 * 2


def test_a_preempted_sequence_recomputes_less_than_a_block_even_after_shifts(rig):
    answer = rig.submit(noise(30), max_tokens=300, n_ctx=100, n_keep=20, n_discard=40)
    rig.run_until(lambda: len(answer.tokens) > 250)
    rig.preempt_all()
    rig.step()
    (sequence,) = rig.core.slots.running
    assert sequence.launched > len(sequence.tokens) - 17
    rig.drain()
    check(rig, answer)


def test_rejected_drafts_leave_nothing_behind(rig):
    generate(rig, noise(10), max_tokens=600, n_ctx=200)
    assert 10 < rig.core.speculator.accepted < rig.core.speculator.drafted - 10


@pytest.mark.parametrize(("n_keep", "kept_blocks"), [(4, 0), (150, 1)])
def test_a_sliding_layer_holds_its_window_and_the_kept_blocks_that_a_shift_brings_back(n_keep, kept_blocks):
    rig = rig_with("sliding", speculation=False)
    answer = rig.submit(noise(20), max_tokens=500, n_ctx=200, n_keep=n_keep, n_discard=15)
    pool, held = rig.core.cache.sliding, []
    while not answer.done:
        rig.step()
        held.append(pool.num_blocks - pool.num_available)
    assert max(held) == 4 + kept_blocks
    check(rig, answer)


@pytest.mark.parametrize("overlaps", [False, True])
def test_long_sequences_run_together_in_a_sliding_pool_that_could_not_hold_one_of_them(overlaps):
    rig = rig_with("sliding", overlaps=overlaps)
    answers = [rig.submit(noise(800, seed), max_tokens=60) for seed in range(4)]
    rig.run_until(lambda: len(rig.core.slots.running) == 4)
    rig.drain()
    assert rig.core.slots.preemptions == 0
    for answer in answers:
        check(rig, answer)
