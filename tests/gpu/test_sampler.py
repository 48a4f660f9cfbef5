"""The Triton sampler. The interpreter is slow, so without a GPU some tests take fewer draws."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from model_runtime.sampling.backends import sample_function
from model_runtime.sampling.guard import SamplerGuard
from slotwise_kernels.gpu import sampler as gpu
from slotwise_kernels.gpu import sampler_kernel
from slotwise_kernels.gpu.language import INTERPRETED, kernel
from slotwise_kernels.gpu.sampler_stages import pick
from slotwise_kernels.sampling import Draw
from tests.sampling.rules import SamplerRules
from tests.sampling.support import (
    HIGH_POSITION,
    LOW_POSITION,
    SHAPES,
    SIGNIFICANCE,
    TEMPERATURES,
    VOCABULARIES,
    assert_agrees,
    chi_square,
    draw_many,
    first_draw,
    make_logits,
    random_cases,
    softmax,
)


@pytest.fixture(autouse=True)
def prepare_each_module_once(monkeypatch):
    """The interpreter spends half its time preparing Triton's language anew for each device function."""
    prepare, prepared = interpreter._patch_lang, set()

    def prepare_once(function):
        if function.__name__ == "sample_rows":  # a launch, whose end undoes it
            prepared.clear()
        elif function.__module__ in prepared:
            return None
        prepared.add(function.__module__)
        return prepare(function)

    monkeypatch.setattr(interpreter, "_patch_lang", prepare_once)


class TestTritonSampler(SamplerRules):
    @pytest.fixture
    def sample_for(self):
        return partial(sample_function, "gpu")

    def test_any_chain_with_extreme_values_agrees_with_the_reference(self, monkeypatch):
        if INTERPRETED:
            monkeypatch.setattr(gpu, "MAX_BLOCK", gpu.MIN_BLOCK)  # several tiles, at little cost
        for size, count in (
            [(37, 20), (601, 20)] if INTERPRETED else [(37, 1000), (9001, 1000), (128_256, 100)]
        ):
            self.check_random_chains(sample_function("gpu", size), size, count)


@pytest.mark.parametrize("size", VOCABULARIES)
def test_draws_follow_the_softmax(size):
    """Chi-square needs a GPU. The interpreter shows instead that a few draws are the reference's."""
    sample = sample_function("gpu", size)
    for row, shape in enumerate(SHAPES):
        logits = make_logits(shape, size)
        for column, temperature in enumerate(TEMPERATURES):
            draw = first_draw(size, temperature=temperature, seed=size + 4 * row + column)
            if not INTERPRETED:
                assert (
                    chi_square(draw_many(sample, logits, draw, 1000), softmax(logits, temperature))
                    > SIGNIFICANCE
                )
            if not INTERPRETED or column == (row + VOCABULARIES.index(size)) % 4:
                assert_agrees(sample, logits[None], [draw])


def test_filters_agree_with_the_reference_on_a_real_vocabulary():
    logits = np.stack([make_logits("bf16", 128_256), make_logits("peaked", 128_256)])
    draws = [first_draw(128_256, temperature=0.8, top_k=40, top_p=0.95), first_draw(128_256, top_p=0.95)]
    assert_agrees(sample_function("gpu", 128_256), logits, draws)


def test_a_uniform_next_to_0_or_1_takes_no_token_that_was_cut():
    logits = make_logits("bf16", 9000)
    logits[:300] = logits[4096:] = -np.inf
    draws = [Draw(0, 0, LOW_POSITION), Draw(0, 0, HIGH_POSITION)]
    low, high = sample_function("gpu", 9000)(np.stack([logits, logits]), draws)
    assert (low.token, high.token) == (300, 4095)


def test_a_launch_outlives_the_next_and_leaves_its_tokens_on_the_device(device):
    logits, draws = random_cases(3, 50, seed=1)
    padded = torch.full((4, 64), torch.nan, device=device)
    padded[:3, :50] = torch.from_numpy(logits)
    sampler = gpu.GpuSampler(50, 2, device)  # fewer programs than rows
    first = sampler.launch(padded[:, :50], [*draws, Draw(0, 0, 0)])
    sampler.launch(padded[:, :50], [replace(draw, seed=5) for draw in draws[:1]])
    *good, failed = first.result()
    assert_agrees(lambda *_: good, logits, draws)
    assert failed.error and first.tokens.tolist() == [*(drawn.token for drawn in good), 0]
    assert sampler.launch(padded[:0, :50], []).result() == []


@kernel()
def _pick_from_half_the_mass(logits, length, top, scale, remaining, BLOCK: tl.constexpr):
    return pick(logits, length, top, scale, remaining * 0.5, BLOCK)


def test_the_self_check_passes_this_kernel_and_catches_a_broken_one(monkeypatch):
    guard = SamplerGuard()
    guard.check_at_start(sample_function("gpu", 200), 200)
    assert guard.faults == 0
    if INTERPRETED:  # a compiled kernel has its parts built in
        monkeypatch.setattr(sampler_kernel, "pick", _pick_from_half_the_mass)
        guard.check_at_start(sample_function("gpu", 200), 200)
        assert guard.faults
