"""The Triton sampler. The interpreter is slow, so without a GPU some tests take fewer draws."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from model_runtime.sampling.self_check.backends import sample_function
from model_runtime.sampling.self_check.guard import SamplerGuard
from slotwise_kernels.gpu.language import INTERPRETED, kernel
from slotwise_kernels.gpu.sampler import cuts as sampler_cuts
from slotwise_kernels.gpu.sampler import fused as gpu
from slotwise_kernels.gpu.sampler import kernel as sampler_kernel
from slotwise_kernels.gpu.sampler.stages import pick
from slotwise_kernels.sampling import Chain, Draw, Edits, Kind, Stage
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

    @pytest.mark.parametrize(
        ("size", "count"),
        [(37, 20), (4208, 20), (9001, 10)] if INTERPRETED else [(37, 1000), (9001, 1000), (128_256, 100)],
    )
    def test_any_chain_with_extreme_values_agrees_with_the_reference(self, size, count):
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


@pytest.mark.parametrize("size", [128_256, 151_936])
def test_filters_agree_with_the_reference_on_a_real_vocabulary(size):
    logits = np.stack([make_logits("bf16", size), make_logits("peaked", size), normal_logits(size)])
    draws = [first_draw(size, temperature=0.8, top_k=top_k, top_p=0.95) for top_k in (40, 0, 0)]
    assert_agrees(sample_function("gpu", size), logits, draws)


def normal_logits(size):
    return np.random.default_rng(0).normal(0, 1, size).astype(np.float32)


TOP_P, PENALTIES = Stage(Kind.TOP_P, 0.8), Stage(Kind.PENALTIES, 1.0, 3.0, 0.0)
LONG = 17_008  # over two tiles, and aligned, so that the row is read in place
LONG_CHAINS = {
    "greedy": Chain((Stage(Kind.TOP_K, 1),)),
    "few": Chain((Stage(Kind.TOP_K, 40), TOP_P)),
    "many": Chain((Stage(Kind.TOP_K, 9000), TOP_P)),
    "min_keep over top_p": Chain((Stage(Kind.TOP_P, 0.01),), min_keep=3000),
    "min_keep over min_p": Chain((Stage(Kind.MIN_P, 0.9),), min_keep=3000),
    "typical": Chain((Stage(Kind.TYP_P, 0.7), TOP_P)),
    "edits across the floor": Chain((Stage(Kind.MIN_P, 0.005), PENALTIES, TOP_P)),
    "edits once compacted": Chain((Stage(Kind.MIN_P, 0.1), PENALTIES)),
    "xtc": Chain((TOP_P, Stage(Kind.XTC, 1.0, 5e-4, 1)), top_logprobs=3, post_sampling=True),
    "mirostat": Chain((TOP_P, Stage(Kind.MIROSTAT_1, 5.0, 0.1)), top_logprobs=3),
}


@pytest.mark.parametrize("name", LONG_CHAINS)
def test_cuts_of_a_long_list_agree_with_the_reference_and_leave_the_logits(name, device):
    logits = np.stack([normal_logits(LONG), make_logits("bf16", LONG), make_logits("tied", LONG)])
    tokens = np.arange(0, LONG, 7, dtype=np.int32)
    seen = Edits(tokens, np.where(tokens % 2, 1, -1).astype(np.float32))
    mu = 10.0 if name == "mirostat" else None
    draws = [
        Draw(row, 0, 0, LONG_CHAINS[name], seen=seen if "edits" in name else None, mirostat_mu=mu)
        for row in range(3)
    ]
    given = torch.tensor(logits, device=device)
    assert_agrees(lambda *_: gpu.GpuSampler(LONG, 3, device).launch(given, draws).result(), logits, draws)
    np.testing.assert_array_equal(given.cpu(), logits)


@pytest.fixture
def searches(monkeypatch):
    """In the interpreter, the length of the list that each call of `mark` and of `_bisect` gets."""
    lengths = {"mark": [], "_bisect": []}

    def noting_length(function, noted, row, *arguments):
        noted.append(row.length.handle.data.item())
        return function(row, *arguments)

    if INTERPRETED:
        for name, noted in lengths.items():
            monkeypatch.setattr(
                sampler_cuts, name, partial(noting_length, getattr(sampler_cuts, name), noted)
            )
    return lengths


@pytest.mark.skipif(not INTERPRETED, reason="a compiled kernel has its parts built in")
@pytest.mark.parametrize("stage", [Stage(Kind.TOP_P, 0.95), Stage(Kind.TOP_K, 40), Stage(Kind.TOP_K, 5000)])
def test_one_pass_narrows_a_real_vocabulary_to_a_tile(stage, searches):
    size = 128_256
    zipf = -1.3 * np.log1p(np.arange(size, dtype=np.float32))  # low ids are likelier, as in a tokenizer
    logits = np.stack([normal_logits(size), 4 * normal_logits(size), zipf + normal_logits(size)])
    assert_agrees(sample_function("gpu", size), logits, [Draw(0, 0, 0, Chain((stage,)))] * 3)
    assert searches["mark"] == [size] * 3
    assert max(searches["_bisect"]) < 8192


@pytest.mark.parametrize("shift", [-6, -0.2, 0.2, 6])
def test_a_sample_that_misleads_changes_no_result(shift, searches):
    """A small shift needs a wider bracket, and a large one the search of the whole list."""
    size = 4 * sampler_cuts.SAMPLE.value
    logits = normal_logits(size)
    logits.reshape(-1, 16)[:, :4] += shift  # just the entries that are sampled
    draws = [Draw(0, 0, 0, Chain((stage,))) for stage in (TOP_P, Stage(Kind.TOP_K, 6000))]
    assert_agrees(sample_function("gpu", size), np.stack([logits, logits]), draws)
    if INTERPRETED:
        assert len(searches["mark"]) > 2
        assert (size in searches["_bisect"]) == (abs(shift) > 1)


def test_a_row_gives_the_same_result_wherever_it_lies(device):
    logits, draws = random_cases(4, 64, seed=2)
    sampler, results = gpu.GpuSampler(64, 4, device), []
    for offset, stride in [(0, 64), (1, 64), (0, 67), (0, 64)]:
        rows = torch.full((300,), torch.nan, device=device).as_strided((4, 64), (stride, 1), offset)
        results.append(sampler.launch(rows.copy_(torch.from_numpy(logits)), draws).result())
    assert_agrees(lambda *_: results[0], logits, draws)
    assert results == results[:1] * 4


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


def test_a_launch_that_is_never_read_keeps_its_table_until_it_has_run(device):
    """On a GPU the host runs ahead of the kernel, and would overwrite a buffer that it reused too soon."""
    size, count = (64, 4) if INTERPRETED else (128_256, 200)
    logits = torch.from_numpy(normal_logits(size))[None].to(device)
    sampler, chain = gpu.GpuSampler(size, 1, device), Chain((Stage(Kind.TYP_P, 0.9),))
    batches = [[Draw(seed, 0, 0, chain)] for seed in range(count)]
    expected = [sampler.launch(logits, draws).result()[0].token for draws in batches]
    assert torch.cat([sampler.launch(logits, draws).tokens for draws in batches]).tolist() == expected


def test_a_batch_may_outgrow_the_buffers_of_earlier_ones():
    size, sample = LONG, sample_function("gpu", LONG)
    logits, tokens = normal_logits(size)[None], np.arange(size, dtype=np.int32)
    for bias in (None, Edits(tokens, -2 * logits[0]), None):
        assert_agrees(sample, logits, [Draw(0, 0, 0, bias=bias)])


@kernel()
def _pick_from_half_the_mass(row, chance: tl.tensor):
    return pick(row, chance * 0.5)


def test_the_self_check_passes_this_kernel_and_catches_a_broken_one(monkeypatch):
    guard = SamplerGuard()
    guard.check_at_start(sample_function("gpu", 200), 200)
    assert guard.faults == 0
    if INTERPRETED:  # a compiled kernel has its parts built in
        monkeypatch.setattr(sampler_kernel, "pick", _pick_from_half_the_mass)
        guard.check_at_start(sample_function("gpu", 200), 200)
        assert guard.faults
