"""The draws follow the distribution, at real vocabulary sizes. Seeded, so a pass is no matter of luck."""

import numba
import numpy as np
import pytest

from model_runtime.sampling.self_check.backends import sample_function
from model_runtime.sampling.self_check.guard import SamplerGuard
from slotwise_kernels.cpu.jit import helper
from slotwise_kernels.cpu.sampler import fused as cpu
from slotwise_kernels.cpu.sampler import stages as sampler_stages
from slotwise_kernels.philox import uniform
from slotwise_kernels.reference.sampler import model_candidates, run_chain
from slotwise_kernels.sampling import Drawn
from tests.sampling.support import (
    SHAPES,
    SIGNIFICANCE,
    TEMPERATURES,
    VOCABULARIES,
    chi_square,
    choice,
    draw_many,
    first_draw,
    make_logits,
    reference_distribution,
    softmax,
)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("size", VOCABULARIES)
def test_draws_follow_the_softmax(size, temperature, shape):
    logits = make_logits(shape, size)
    seed = size + int(10 * temperature) * 7 + SHAPES.index(shape)
    draw = first_draw(size, temperature=temperature, seed=seed)
    fused = draw_many(sample_function("cpu", size), logits, draw, 1000)
    # The reference's distribution is the same for every position, so it is computed once.
    *_, final = run_chain(model_candidates(logits), draw)
    chances = np.array([uniform(seed, 0, position, 0) for position in range(1000)])
    plain = final.tokens[final.pick(chances)]
    assert (fused != plain).mean() < 0.02
    assert chi_square(np.stack([fused, plain]), softmax(logits, temperature)) > SIGNIFICANCE


@pytest.mark.parametrize(
    "settings", [{"top_p": 0.9, "temperature": 3}, {"top_k": 500}, {"min_p": 0.01}, {"typical_p": 0.5}]
)
def test_filtered_draws_follow_what_is_left(settings):
    logits, draw = make_logits("bf16", 49_152), first_draw(49_152, **settings)
    tokens = draw_many(sample_function("cpu", 49_152), logits, draw, 1000)
    assert chi_square(tokens, reference_distribution(logits, draw)) > SIGNIFICANCE


def test_xtc_fires_with_its_probability_and_apart_from_the_draw():
    logits = np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32))
    tokens = draw_many(sample_function("cpu", 4), logits, first_draw(4, xtc_probability=0.3), 5000)
    assert chi_square(tokens, 0.7 * softmax(logits) + 0.3 * np.array([0, 0, 0.75, 0.25])) > SIGNIFICANCE


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_holds_the_surprise_at_tau(version):
    logits = -1.1 * np.log(np.arange(1, 5001, dtype=np.float32))[None]
    sampler = choice(5000, mirostat=version, mirostat_tau=3, top_logprobs=0, post_sampling_probs=True)
    sample, results = sample_function("cpu", 5000), list[Drawn]()
    for _ in range(1500):
        results += sample(logits, sampler.draws())
        sampler.accept(results[-1])
    assert -np.mean([drawn.logprob for drawn in results]) / np.log(2) == pytest.approx(3, abs=0.1)


def test_a_broken_kernel_fails_the_statistics_and_the_self_check(monkeypatch):
    working = sampler_stages.pick

    @helper
    def off_by_a_bit(c, chance):
        """Right for the likeliest token, and so fine at a glance, but it loses a bit of other indices."""
        index = working(c, chance)
        return index if cpu.float32_at(c.weights)[index] == 1 else index & ~128

    monkeypatch.setattr(sampler_stages, "pick", off_by_a_bit)
    broken = numba.cfunc("void(int64, int64, int64)", error_model="numpy")(cpu._sample_row)
    monkeypatch.setattr(cpu, "compiled_sampler", lambda: broken)
    sample, logits = sample_function("cpu", 49_152), make_logits("bf16", 49_152)

    assert sample(logits[None], [first_draw(49_152, temperature=0)])[0].token == logits.argmax()
    for temperature in (1, 100):
        tokens = draw_many(sample, logits, first_draw(49_152, temperature=temperature), 1000)
        assert chi_square(tokens, softmax(logits, temperature)) < SIGNIFICANCE
    guard = SamplerGuard()
    guard.check_at_start(sample, 49_152)
    assert guard.faults
