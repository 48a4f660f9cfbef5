"""What goes into a step: prompt chunks by time, and drafts while they pay.

Times are those of the fake decoder's own clock.
"""

import pytest

from tests.engine.fakes import babble, expected, fake_rig, noise, recite, small_cpu_cost, stammer


@pytest.mark.parametrize(
    ("slowdown", "streams", "chunk"), [(1, 15, 64), (3, 4, 64), (12, 4, 10), (12, 15, 4)]
)
def test_a_long_prompt_keeps_the_gaps_of_others_under_300_ms(slowdown, streams, chunk):
    def cost(tokens):
        return slowdown * small_cpu_cost(tokens)

    rig = fake_rig(
        window=2048, slots=16, blocks=1024, step_tokens=256, step_cost=cost, reads=False, checked=False
    )
    answers = [rig.submit(noise(3, seed), max_tokens=1000) for seed in range(streams)]
    rig.run_until(lambda: all(len(answer.tokens) > 5 for answer in answers))
    first_step, long = rig.steps, rig.submit(noise(1500))
    taken = rig.run_until(lambda: long.tokens)
    assert max(map(cost, rig.core.decoder.step_tokens[first_step:])) < 0.3
    assert taken <= 1500 / chunk + 2


def test_a_prompt_alone_gets_the_whole_budget():
    rig = fake_rig(window=1024, step_tokens=256, step_cost=lambda tokens: tokens, reads=False)
    rig.generate(noise(600), max_tokens=2)
    assert rig.core.decoder.step_tokens == [256, 256, 88, 1]


def test_a_short_prompt_does_not_wait_for_its_tenants_long_one():
    rig = fake_rig(window=2048, reads=False)
    long, short = rig.submit(noise(2000)), rig.submit(noise(20, seed=1))
    assert rig.run_until(lambda: short.tokens) <= 3
    assert rig.run_until(lambda: long.tokens) <= 2000 / 60


def seconds_to_answer(streams, prompt, **options):
    rig = fake_rig(window=1024, slots=16, blocks=1024, reads=False, checked=False, **options)
    answers = [rig.submit(prompt, max_tokens=400, seed=seed) for seed in range(streams)]
    rig.run_until(lambda: all(answer.tokens for answer in answers))
    started = rig.core.decoder.now
    rig.drain()
    return rig.core.decoder.now - started, [answer.scored for answer in answers]


def speedup(streams, prompt, **options):
    plain_s, plain = seconds_to_answer(streams, prompt, speculation=False, **options)
    drafted_s, drafted = seconds_to_answer(streams, prompt, **options)
    assert drafted == plain
    return plain_s / drafted_s


FILE = noise(400, seed=1)
EDITED = FILE[:200] + noise(6, seed=2) + FILE[200:]


@pytest.mark.parametrize("overlaps", [False, True])
def test_copying_from_the_prompt_is_at_least_twice_as_fast(overlaps):
    assert speedup(1, FILE, model=recite(EDITED), overlaps=overlaps) > 2


def three_tokens(state, position):
    """Every n-gram has been seen before, and predicts nothing."""
    return 2 + state % 3


@pytest.mark.parametrize("streams", [1, 16])
@pytest.mark.parametrize("model", [babble, three_tokens, stammer])
def test_speculation_never_costs_two_percent(model, streams):
    assert speedup(streams, noise(100), model=model) > 0.98


def test_good_guesses_are_left_out_where_rows_cost_more_than_they_earn():
    assert speedup(1, FILE, model=recite(EDITED), step_cost=lambda tokens: 0.001 * tokens**1.5) > 0.9


def test_a_few_drafts_do_not_cost_a_large_batch_its_fast_path():
    def with_a_graph_for_16_rows(tokens):
        return 0.01 if tokens <= 16 else 0.02

    def seldom_repeats(state, position):
        return 2 + position % 5 if position % 50 < 12 and state % 4 else babble(state, position)

    assert speedup(16, noise(9), model=seldom_repeats, step_cost=with_a_graph_for_16_rows) > 0.97


def test_drafts_change_nothing_across_shifts_in_a_full_pool():
    rig = fake_rig(window=64, blocks=12, model=stammer)
    answers = [rig.submit(noise(20, seed), max_tokens=300, n_keep=19, n_discard=13) for seed in range(3)]
    rig.drain()
    assert 100 < rig.core.speculator.accepted < rig.core.speculator.drafted
    assert all(answer.scored == expected(answer.request, 300, model=stammer)[1] for answer in answers)
