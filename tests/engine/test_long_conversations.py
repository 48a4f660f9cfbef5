"""Prompts that are read through the shifts, and what a conversation's turns then cost."""

from array import array

import pytest

from model_runtime.engine.kv.keys import BlockKeys
from model_runtime.request import Share
from tests.engine.fakes import expected, fake_rig, noise
from tests.engine.rig import make_request

SHIFT = {"truncation": "shift", "n_keep": 20}
LAYERS = {
    "plain": ({}, {}),
    "sliding": ({"sliding_window": 30, "sliding_blocks": 60}, {"sliding_window": 30}),
    "recurrent": ({"num_states": 30}, {"recurrent": True}),
}


def computed(answer):
    return answer.finish.prompt_tokens - answer.finish.cached_tokens


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("layers", LAYERS)
def test_each_turn_computes_only_its_new_tokens_and_equals_a_cold_read(layers, overlaps):
    pools, reference = LAYERS[layers]
    rig, history = fake_rig(blocks=30, overlaps=overlaps, **pools), noise(25)
    for turn in range(40):
        new = noise(5 + turn % 23, seed=turn)
        answer = rig.generate(history := history + new, max_tokens=3 + turn % 31, **SHIFT)
        assert not turn or computed(answer) <= len(new) + 16
        history += answer.tokens
    assert answer.scored == expected(answer.request, len(answer.tokens), **reference)[1]
    rig.evict_cache()
    assert rig.generate(answer.request.prompt, max_tokens=len(answer.tokens), **SHIFT).scored == answer.scored
    assert rig.core.slots.cold_reads == 1


@pytest.mark.parametrize("layers", LAYERS)
def test_a_turn_that_drops_the_last_long_thought_goes_on_from_that_prompts_end(layers):
    rig, history = fake_rig(blocks=30, **LAYERS[layers][0]), noise(400)
    rig.generate(history, max_tokens=600, **SHIFT)  # many times the pool
    assert computed(rig.generate(history[:-3] + noise(20, seed=1), **SHIFT)) <= 20 + 2 * 16


def test_the_window_at_a_checkpoint_outlasts_the_turns_after_it():
    rig, history = fake_rig(blocks=40), noise(300)
    for turn in range(12):
        history += noise(60, seed=turn)
        history += rig.generate(history, checkpoints=(300,), **SHIFT).tokens
    assert computed(rig.generate(history[:300] + noise(9, seed=99), **SHIFT)) <= 9 + 16


def test_one_long_conversation_does_not_flush_its_tenants_other_prompts():
    rig, history = fake_rig(blocks=40), []
    rig.generate(noise(100, seed=-1))
    for turn in range(60):
        history += noise(30, seed=turn + 2)
        history += rig.generate(history, max_tokens=20, **SHIFT).tokens
    assert rig.generate(noise(100, seed=-1)).finish.cached_tokens == 96


def test_a_cold_read_fills_its_steps_across_shifts_and_scores_every_token():
    rig = fake_rig(step_tokens=64)
    answer = rig.generate(noise(640), max_tokens=1, n_discard=3, **SHIFT)
    assert rig.core.decoder.step_tokens == [64] * 10
    assert (answer.finish.shifts, answer.finish.work.prompt_tokens) == (0, 640)
    scored = rig.generate(noise(300), n_discard=3, prompt_logprobs=True, **SHIFT)
    assert [(each.token, each.logprob) for each in scored.prompt_logprobs] == expected(scored.request, 0)[0]


def test_max_shifts_counts_from_the_prompts_end():
    answer = fake_rig().generate(noise(500), max_tokens=99, n_discard=10, max_shifts=2, **SHIFT)
    assert (answer.finish.reason, answer.finish.shifts, answer.finish.dropped_tokens) == ("max_shifts", 2, 20)


def test_a_long_history_is_looked_up_by_few_of_its_blocks():
    request, cache = make_request([7] * 200_000, 128, **SHIFT), fake_rig().core.cache
    asked = []
    table = cache.table(request, array("I", request.prompt), b"")
    kept = {BlockKeys(request.context, array("I", [7] * 32), b"", Share())[number] for number in (0, 1)}
    assert table.locate(199_999, lambda pool, key: asked.append(key) or key in kept)[0] == 32
    assert len(asked) < 200_000 / 16 / 4


@pytest.mark.parametrize(("weight", "kept"), [(1, 160), (0.1, 48)])
def test_the_tenant_that_holds_most_for_its_weight_loses_first(weight, kept):
    rig = fake_rig(window=256, blocks=44)
    rig.generate(noise(161), max_tokens=1, tenant="quiet", weight=weight)
    for seed in range(1, 40):
        rig.generate(noise(100, seed), max_tokens=1, tenant="flood")
    assert rig.generate(noise(161), tenant="quiet", weight=weight).finish.cached_tokens == kept
