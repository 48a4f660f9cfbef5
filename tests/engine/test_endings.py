"""Every request ends, with the right reason, and gives back all that it held."""

import json
import math
import time
from dataclasses import replace
from pathlib import Path

import pytest

from model_runtime.engine.kv.block_table import window_blocks
from model_runtime.engine.loop_guard import CHECK_INTERVAL, ends_in_cycle
from model_runtime.errors import InvalidRequest
from slotwise_kernels.sampling import Drawn
from tests.engine.fakes import EOS, encode, expected, fake_rig, noise, recite
from tests.engine.rig import make_request
from tests.resources import real_text


def cycle(period):
    tokens = noise(period, seed=period)
    return lambda state, position: tokens[position % period]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("fields", "reason", "text", "count"),
    [
        ({}, "eos", "héllo wörld", 14),
        ({"max_tokens": 2}, "max_tokens", "h\ufffd", 2),
        ({"max_tokens": 0}, "max_tokens", "", 0),
        ({"stop": ("o w",)}, "stop", "héll", 8),
        ({"stop": ("llama",), "max_tokens": 5}, "max_tokens", "héll", 5),
        ({"n_ctx": 10, "context_shift": False}, "context_full", "héll", 5),
        ({"n_ctx": 8, "max_shifts": 0}, "max_shifts", "hél", 4),
        ({"n_ctx": 8, "max_shifts": 3}, "max_shifts", "héllo ", 7),
    ],
)
def test_reasons(fields, reason, text, count, overlaps):
    rig = fake_rig(model=recite(encode("héllo wörld")), overlaps=overlaps)
    answer = rig.generate(noise(5), **{"max_tokens": 50, "ignore_eos": False} | fields)
    finish = answer.finish
    assert (finish.reason, answer.text, finish.output_tokens, len(answer.tokens)) == (
        reason,
        text,
        count,
        count,
    )
    assert finish.shifts == finish.dropped_tokens == fields.get("max_shifts", 0)
    assert finish.stop_text == ("o w" if reason == "stop" else None)
    assert not answer.late


def test_cancelling_frees_the_slot_at_once_and_bills_only_work_done():
    rig = fake_rig(slots=1, step_tokens=16)
    running, waiting, following = (rig.submit(noise(100, seed), n=n) for seed, n in enumerate([1, 3, 1]))
    rig.step(2)
    rig.cancel(running)
    rig.cancel(waiting)
    assert (running.finish.reason, running.finish.work.prompt_tokens) == ("cancelled", 32)
    assert [(c.finish.reason, c.finish.work.prompt_tokens) for c in waiting.choices.values()] == [
        ("cancelled", 0)
    ] * 3
    assert rig.drain() == 7 + 7 and following.finish.reason == "max_tokens"


def test_deadlines_end_running_and_waiting_requests(monkeypatch):
    rig, now = fake_rig(slots=1), time.time()
    running, waiting = (rig.submit(noise(9), max_tokens=999, deadline=now + 1000) for _ in range(2))
    patient = rig.submit(noise(9), deadline=now + 3000)
    rig.step(5)
    monkeypatch.setattr(time, "time", lambda: now + 2000)
    rig.drain()
    outcomes = [(answer.finish.reason, len(answer.tokens)) for answer in (running, waiting, patient)]
    assert outcomes == [("timeout", 5), ("timeout", 0), ("max_tokens", 8)]


@pytest.mark.parametrize(
    ("fields", "reason", "count"),
    [
        ({"n_ctx": 64, "max_tokens": 900}, "shift_loop", 128),
        ({"max_tokens": -1}, "repetition", 512),
        ({"max_tokens": 900}, "max_tokens", 900),
        ({"max_tokens": 3000}, "shift_loop", 1024),
        ({"n_ctx": 64, "max_tokens": 900, "loop_guard": False}, "max_tokens", 900),
        ({"n_ctx": 64, "max_tokens": 900, "ignore_eos": True}, "max_tokens", 900),
        ({"n_ctx": 64, "max_tokens": 900, "ignore_eos": True, "loop_guard": True}, "shift_loop", 128),
    ],
)
def test_loop_guard(fields, reason, count):
    rig = fake_rig(window=1024, model=cycle(7), reads=False, checked=False)
    finish = rig.generate(noise(5), **{"ignore_eos": False} | fields).finish
    assert (finish.reason, finish.output_tokens) == (reason, count)


def first_cycle(tokens, n_ctx):
    counts = range(CHECK_INTERVAL, len(tokens), CHECK_INTERVAL)
    return next((count for count in counts if ends_in_cycle(tokens[:count], count, n_ctx)), None)


@pytest.mark.parametrize("period", [1, 2, 33, 128, 129, 700, 1024])
def test_a_cycle_of_any_length_is_found_within_nine_rounds(period):
    # Mostly one token, so that every short passage also occurs elsewhere in the cycle.
    tokens = noise(77) + ([5] * (period - 1) + [6]) * (9 + 1024 // period)
    assert 77 + 4 * min(period, 128) <= first_cycle(tokens, 2048) <= 77 + max(9 * period, 544)


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{number}. The same item\n" for number in range(200)),
        "".join(f"| {row} | yes | yes | no | 0.0 | 0.0 |\n" for row in range(100)),
        json.dumps([[int(row == column) for column in range(20)] for row in range(20)]),
        Path(json.decoder.__file__).read_text()[:5000],
        real_text()[:5000],
    ],
    ids=["list", "table", "matrix", "code", "prose"],
)
def test_ordinary_repetitive_text_is_no_cycle(text):
    assert first_cycle(encode(text), 64) is None


@pytest.mark.parametrize(
    ("window", "prompts", "fields", "steps"),
    [
        pytest.param(4096, [4090], {"n_keep": 4092, "max_tokens": 300}, 316, id="keeps nearly all"),
        pytest.param(10, [6], {"max_tokens": -1}, 4096, id="tiny window, no cap"),
        pytest.param(256, [256, 256], {"max_tokens": 20}, 20, id="cached prompt fills the window"),
        pytest.param(256, [256, 256], {"context_shift": False}, 1, id="and may not shift"),
        pytest.param(8192, [4800, 6000], {"grp_attn_n": 4, "grp_attn_w": 1024}, 26, id="Self-Extend"),
    ],
)
def test_requests_that_have_hung_other_servers(window, prompts, fields, steps):
    """In the smallest pool that is allowed, and with no step that makes no progress."""
    rig = fake_rig(window=window, blocks=window_blocks(window), step_tokens=256, reads=False, checked=False)
    for length in prompts:
        answer = rig.submit(noise(length), **fields)
        rig.drain(max_steps=steps)
        finish = answer.finish
        assert finish.reason in ("max_tokens", "context_full")
        assert all(0 <= seconds < math.inf for seconds in (finish.queue_s, finish.prompt_s, finish.output_s))
    assert finish.cached_tokens == (min(prompts[0], prompts[-1] - 16) if len(prompts) > 1 else 0)


@pytest.mark.parametrize("overlaps", [False, True])
def test_more_tokens_in_parallel_than_the_pool_holds(overlaps):
    rig = fake_rig(window=128, slots=8, blocks=16, overlaps=overlaps)
    answers = [rig.submit(noise(20, seed), max_tokens=150) for seed in range(8)]
    rig.drain(max_steps=8 * 150)
    assert 0 < rig.core.slots.preemptions <= 3 * len(answers)
    for answer in answers:
        assert answer.scored == expected(answer.request, 150)[1]
        assert (answer.finish.work.prompt_tokens, answer.finish.work.output_tokens) == (20, 150)


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ([], {}, "prompt"),
        ([5, 258], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([5] * 65, {"n_ctx": 64}, "prompt"),
        ([5], {"n_ctx": 64, "adapter": "unknown"}, "model"),
        ([5], {"n_ctx": 101}, "grp_attn_n"),
        ([5], {"grp_attn_n": 2, "grp_attn_w": 90}, "grp_attn_n"),
    ],
)
def test_what_could_never_run_is_refused_on_arrival(prompt, fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        fake_rig(window=128, trained_tokens=100).submit(prompt, **fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(("overlaps", "healthy_steps"), [(False, 0), (True, 0), (True, 1)])
@pytest.mark.parametrize("fault", ["draw", "next_draw", "accept", "choice", "sink"])
def test_a_fault_in_one_request_harms_no_other(fault, overlaps, healthy_steps, monkeypatch):
    rig = fake_rig(overlaps=overlaps)
    victim, bystander = rig.submit(noise(9), seed=13, n=2), rig.submit(noise(9))
    job = next(iter(rig.core.jobs.open))
    compute = rig.core.decoder.compute
    rig.step(healthy_steps)

    def broken(*arguments):
        raise RuntimeError("broken")

    def compute_nan(chunks, draws, earlier):
        pairs = zip(draws, compute(chunks, draws, earlier), strict=True)
        return [Drawn(-1, error="NaN") if draw.seed == 13 else drawn for draw, drawn in pairs]

    target = {
        "draw": (rig.core.decoder, "compute", compute_nan),
        "choice": (job.sampler, "choice", broken),
        "sink": (job, "sink", broken),
    }
    monkeypatch.setattr(*target.get(fault, (job.newest.sampler, fault, broken)))
    rig.drain()
    assert bystander.scored == expected(bystander.request, 8)[1]
    assert fault == "sink" or (victim.done and victim.finish.reason == "error" and victim.finish.error)


def test_resuming_at_any_point_gives_one_unbroken_text():
    rig = fake_rig(model=recite(encode("ab 世界 STOx ok STOP never")))
    request = make_request(noise(5), 128, max_tokens=99, stop=("STOP",), n_ctx=12)
    for steps in range(22):
        first = rig.submit_request(request)
        rig.step(steps)
        resume, text = first.resume(), first.text
        rig.cancel(first)
        second = rig.submit_request(replace(request, resume=(resume,)))
        rig.drain()
        assert (text + second.text, second.finish.output_tokens) == ("ab 世界 STOx ok ", 22)
        assert second.finish.work.output_tokens == 22 - steps
        assert second.finish.work.prompt_tokens == (0 if steps else 5)


def test_resuming_a_complete_choice_only_ends_it():
    rig = fake_rig(model=recite(encode("hi")))
    first = rig.generate(noise(5), ignore_eos=False)
    assert first.tokens[-1] == EOS
    second = rig.submit_request(replace(first.request, resume=(replace(first.resume(), characters_sent=1),)))
    assert (rig.drain(), second.text, second.tokens, second.finish.reason) == (0, "i", [], "eos")
