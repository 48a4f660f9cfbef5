"""The reference and CPU samplers. tests/gpu/test_sampler.py holds Triton's to the same rules."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from model_runtime.sampling.self_check.backends import sample_function
from slotwise_kernels.cpu.sampler.fused import CpuSampler
from slotwise_kernels.philox import philox
from slotwise_kernels.sampling import Draw
from tests.sampling.rules import SamplerRules
from tests.sampling.support import (
    HIGH_POSITION,
    LOW_POSITION,
    first_draw,
    make_logits,
    random_cases,
    reference_distribution,
)


class TestSamplers(SamplerRules):
    @pytest.fixture(params=["reference", "cpu"])
    def sample_for(self, request):
        return partial(sample_function, request.param)

    @pytest.mark.parametrize(("size", "count"), [(2, 100), (37, 400), (3001, 300), (49_157, 25)])
    def test_any_chain_with_extreme_values_agrees_with_the_reference(self, size, count):
        self.check_random_chains(sample_function("cpu", size), size, count)

    @pytest.mark.slow
    @pytest.mark.parametrize(("size", "count"), [(96, 8000), (5000, 3000), (151_936, 150)])
    def test_many_more_chains_agree_with_the_reference(self, size, count):
        self.check_random_chains(sample_function("cpu", size), size, count)


def test_philox_gives_its_published_answers():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits_of_pi = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert philox(*digits_of_pi) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_the_neutral_order_is_that_of_transformers():
    logits = make_logits("peaked", 2000)
    prompt = np.argsort(-logits)[:9:2].tolist()
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.2),
            transformers.TemperatureLogitsWarper(2.0),
            transformers.TopKLogitsWarper(300),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.01),
        ]
    )
    expected = processors(torch.tensor([prompt]), torch.tensor(logits[None])).softmax(-1)[0].numpy()
    draw = first_draw(
        2000, prompt=prompt, repeat_penalty=1.2, temperature=2, top_k=300, top_p=0.9, min_p=0.01
    )
    assert reference_distribution(logits, draw) == pytest.approx(expected, abs=1e-6)


def test_the_cpu_sampler_reads_strided_logits_that_are_written_after_prepare():
    logits, draws = random_cases(9, 101, seed=3)
    sampler = CpuSampler(101, threads=3)
    padded = np.full((9, 128), np.nan, np.float32)
    argument = sampler.prepare(padded[:, :101], draws)
    padded[:, :101] = logits
    for row in range(9):
        sampler._run(argument, row, row % 3)
    assert sampler.collect() == CpuSampler(101, threads=1).sample(logits, draws)
    assert sampler.sample(logits[:0], []) == []


def test_a_uniform_next_to_0_or_1_takes_no_token_that_was_cut():
    logits = make_logits("bf16", 151_936)
    logits[:300] = logits[-300:] = -np.inf
    draws = [Draw(0, 0, position) for position in (LOW_POSITION, HIGH_POSITION)]
    for kernels in ("reference", "cpu"):
        low, high = sample_function(kernels, 151_936)(np.stack([logits, logits]), draws)
        assert 300 <= low.token < 310 and 151_626 <= high.token < 151_636
