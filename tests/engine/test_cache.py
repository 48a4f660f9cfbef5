"""What is shared, what never is, and what a shift does to the blocks."""

import pytest

from tests.engine.fakes import expected, fake_rig, noise, recite


@pytest.mark.parametrize(
    ("prompt", "fields", "cached"),
    [
        (noise(64), {}, 48),  # its last token is evaluated, and never written into a shared block
        (noise(70), {}, 64),
        (noise(40) + noise(30, seed=1), {}, 32),
        (noise(70), {"n_ctx": 70, "n_keep": 20}, 64),
        (noise(70), {"tenant": "other"}, 0),
        (noise(70), {"cache_salt": "\ud800"}, 0),
        (noise(70), {"tenant": "defaul", "cache_salt": "t"}, 0),
        (noise(70), {"grp_attn_n": 2}, 0),
        (noise(70), {"cache_prompt": False}, 0),
        (noise(70), {"prompt_logprobs": True}, 0),
    ],
)
def test_cache_hits(prompt, fields, cached):
    rig = fake_rig()
    rig.generate(noise(64), max_tokens=0)
    answer = rig.generate(prompt, **fields)
    assert answer.finish.cached_tokens == cached
    assert sum(rig.core.decoder.step_tokens) == 64 + len(prompt) - cached + 7
    assert answer.scored == expected(answer.request, 8)[1]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("max_tokens", "cached"), [(35, 64), (34, 48)])  # the last token has no key yet
def test_a_chats_next_turn_finds_the_answer_cached_too(max_tokens, cached, overlaps):
    rig = fake_rig(overlaps=overlaps)
    first = rig.generate(noise(30), max_tokens=max_tokens)
    second = rig.generate(noise(30) + first.tokens + noise(9))
    assert (second.finish.cached_tokens, second.scored) == (cached, expected(second.request, 8)[1])


@pytest.mark.parametrize("other", [{"n_ctx": 41}, {"n_keep": 5}, {"n_discard": 5}])
def test_the_same_tokens_under_another_shift_share_no_block_after_it(other):
    model, context = recite(noise(99)), {"n_ctx": 40, "n_keep": 4, "n_discard": 4}
    rig = fake_rig(model=model, speculation=False)
    answers = [
        rig.submit(noise(30, seed=1), max_tokens=90, **fields) for fields in (context, context | other)
    ]
    rig.step(80)
    rig.preempt_all()
    rig.drain()
    assert all(answer.scored == expected(answer.request, 90, model=model)[1] for answer in answers)


def test_what_follows_a_shift_is_not_mistaken_for_a_plain_prompt():
    rig = fake_rig()
    shifted = rig.submit(noise(30), max_tokens=90, n_ctx=40, n_keep=30)
    rig.step(80)
    rig.preempt_all()  # which publishes its blocks
    rig.cancel(shifted)
    plain = rig.generate(noise(30) + shifted.tokens)
    assert plain.finish.cached_tokens == 32
    assert plain.scored == expected(plain.request, 8)[1]


def test_a_burst_with_a_common_prefix_computes_it_once():
    rig = fake_rig(window=512, slots=8, reads=False)
    answers = [rig.submit(noise(256) + noise(8, seed + 1)) for seed in range(8)]
    rig.drain()
    assert [answer.finish.cached_tokens for answer in answers] == [0] + [256] * 7


def test_choices_share_their_prompt_even_without_the_cache():
    rig = fake_rig(slots=8)
    answer = rig.submit(noise(100), n=8, cache_prompt=False)
    rig.run_until(lambda: len(rig.core.slots.running) == 8, max_steps=3)
    assert rig.core.pool.num_blocks - rig.core.pool.num_available == 6 + 8
    rig.drain()
    for index, choice in answer.choices.items():
        assert choice.scored == expected(answer.request, 8, index)[1]
        assert (choice.finish.cached_tokens, choice.finish.work.prompt_tokens) == (0, 0 if index else 100)


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    rig = fake_rig(blocks=10)
    for seed in (1, 2, 1, 3):
        rig.generate(noise(65 if seed < 3 else 50, seed), max_tokens=1)
    assert [rig.generate(noise(65, seed), max_tokens=1).finish.cached_tokens for seed in (1, 2)] == [64, 32]


def test_a_shift_evaluates_nothing_again_and_leaves_other_prompts_cached():
    rig = fake_rig(blocks=16, speculation=False)
    rig.generate(noise(65, seed=1), max_tokens=1)
    answer = rig.generate(noise(60), n_ctx=64, n_keep=21, n_discard=7, max_tokens=1000)
    assert answer.scored == expected(answer.request, 1000)[1]
    assert (answer.finish.shifts, answer.finish.dropped_tokens) == (143, 1001)
    assert sum(rig.core.decoder.step_tokens) == 65 + 60 + 999
    assert rig.generate(noise(65, seed=1)).finish.cached_tokens == 64


@pytest.mark.parametrize("evict", [False, True])
def test_a_preempted_sequence_replays_only_what_the_cache_lost(evict):
    rig = fake_rig(speculation=False)
    answer = rig.submit(noise(60), n_ctx=64, max_tokens=210)
    rig.step(200)
    rig.preempt_all()
    if evict:
        rig.evict_cache()
    rig.drain()
    assert sum(rig.core.decoder.step_tokens[200:]) == 10 + (259 if evict else 259 % 16)
    assert answer.scored == expected(answer.request, 210)[1]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_prompt_log_probabilities_come_once_whatever_happens(max_tokens):
    rig = fake_rig()
    rig.generate(noise(100))
    answer = rig.submit(noise(100), prompt_logprobs=True, max_tokens=max_tokens, n=2)
    rig.step(2)
    rig.preempt_all()
    rig.drain()
    scores, output = expected(answer.request, max_tokens)
    assert [(entry.token, entry.logprob) for entry in answer.prompt_logprobs] == scores
    assert answer.scored == output and not answer.choices[1].prompt_logprobs
