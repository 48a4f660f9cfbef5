"""A request draws no token beyond its allowance, and reports its share of the steps' time."""

import pytest

from tests.engine.fakes import expected, fake_rig, noise, stammer

each_mode = pytest.mark.parametrize(
    "mode", [{"speculation": False}, {"speculation": True}, {"overlaps": True, "speculation": False}], ids=str
)


def drawn(answer):
    return sum(len(choice.tokens) for choice in answer.choices.values())


def run_until_idle(rig):
    for _ in range(500):
        if not rig.step():
            return
    raise AssertionError("the engine never rests")


@each_mode
@pytest.mark.parametrize("n", [1, 3, 7])
def test_a_request_draws_exactly_its_allowance_and_ends_when_that_is_closed(mode, n):
    rig = fake_rig(model=stammer, **mode)
    answer = rig.submit(noise(20), max_tokens=100, n=n, allowance=0)
    allowed = 0
    for more in (0, 1, 2, 30, 1, 17):
        rig.core.jobs.allow(answer.request.request_id, more, close=False)
        allowed += more
        run_until_idle(rig)
        assert drawn(answer) == allowed and not answer.done
    rig.core.jobs.allow(answer.request.request_id, 5, close=True)
    rig.drain()
    assert drawn(answer) == allowed + 5
    assert bool(rig.core.speculator and rig.core.speculator.accepted) == mode["speculation"] or n > 1
    for index, choice in answer.choices.items():
        assert choice.finish.reason == "budget"
        assert choice.scored == expected(answer.request, len(choice.tokens), index, stammer)[1]


@each_mode
def test_others_go_on_beside_a_spent_request_and_closing_ends_it_at_once(mode):
    rig = fake_rig(**mode)
    spent = rig.submit(noise(20), max_tokens=50, allowance=3)
    other = rig.submit(noise(20, 1), max_tokens=30)
    run_until_idle(rig)
    assert (drawn(spent), other.finish.reason) == (3, "max_tokens")
    rig.core.jobs.allow(spent.request.request_id, 0, close=True)
    assert spent.finish.reason == "budget"


def test_an_answer_that_just_fits_its_allowance_keeps_its_own_reason():
    rig = fake_rig()
    answer = rig.submit(noise(20), max_tokens=5, allowance=5)
    rig.core.jobs.allow(answer.request.request_id, 0, close=True)
    rig.drain()
    assert answer.finish.reason == "max_tokens"


def test_a_prompt_is_never_charged_beyond_its_allowance():
    rig, prompt = fake_rig(), noise(70)
    cold = rig.submit(prompt, max_tokens=2, prompt_allowance=69)
    assert (cold.finish.reason, cold.finish.work.prompt_tokens) == ("budget", 0)
    rig.submit(prompt, max_tokens=2)
    rig.drain()
    warm = rig.submit(prompt, max_tokens=2, prompt_allowance=69)
    rig.drain()
    assert warm.finish.reason == "max_tokens"
    assert 0 < warm.finish.work.prompt_tokens == 70 - warm.finish.cached_tokens < 70


@each_mode
def test_device_seconds_add_up_to_the_time_of_all_steps_and_follow_the_work(mode):
    rig = fake_rig(model=stammer, **mode)
    long, short = rig.submit(noise(100), tenant="a", n=2), rig.submit(noise(10, 1), tenant="b")
    cancelled = rig.submit(noise(10, 2), tenant="b", max_tokens=100)
    rig.run_until(lambda: len(cancelled.tokens) > 2)
    rig.cancel(cancelled)
    rig.drain()
    seconds = [sum(c.finish.device_seconds for c in a.choices.values()) for a in (long, short, cancelled)]
    assert sum(seconds) == pytest.approx(rig.core.decoder.now) == pytest.approx(rig.core.busy_s)
    assert seconds[0] > 3 * seconds[1] and seconds[2] > 0
