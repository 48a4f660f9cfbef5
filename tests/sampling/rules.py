"""What every backend's sampler must do, against results that are worked out here or by llama.cpp."""

import math
from dataclasses import replace

import numpy as np
import pytest

from model_runtime.sampling.state import scoring_draw
from slotwise_kernels.philox import uniform
from slotwise_kernels.sampling import LOWEST_LOGPROB, NO_TOKEN_LEFT, NOT_FINITE
from tests.sampling.support import (
    EVERY_STAGE_ON,
    ORDERS,
    assert_agrees,
    assert_matches_llama_cpp,
    distributions,
    first_draw,
    make_logits,
    random_cases,
    softmax,
)


def logits_of(*probabilities):
    return np.log(np.array([probabilities], np.float32))


def zipf(size, exponent):
    return logits_of(*np.arange(1, size + 1) ** -exponent)


def kept(sample_for, logits, **settings):
    size = logits.shape[1]
    (probabilities,) = distributions(sample_for(size), logits, [first_draw(size, **settings)])
    return np.flatnonzero(probabilities).tolist()


class SamplerRules:
    """A subclass has the fixture `sample_for`, which gives the sample function for a vocabulary size."""

    @pytest.mark.parametrize("fifth", range(5))
    def test_matches_llama_cpp(self, sample_for, fifth):
        assert_matches_llama_cpp(sample_for, slice(fifth, None, 5))

    # Sorted, the second differences are .18, .06, .01 and .01: running shares of .69, .92, .96 and 1.
    @pytest.mark.parametrize(
        ("z", "min_keep", "count"),
        [(0.2, 0, 1), (0.9, 0, 1), (0.94, 0, 2), (0.98, 0, 3), (0.2, 3, 3), (0.9, 4, 6)],
    )
    def test_tail_free_cuts_where_the_curvature_passes_z(self, sample_for, z, min_keep, count):
        logits = logits_of(0.08, 0.5, 0.03, 0.22, 0.05, 0.12)
        assert kept(sample_for, logits, tfs_z=z, min_keep=min_keep) == sorted([1, 3, 5, 0, 4, 2][:count])

    def test_tail_free_takes_no_curvature_as_uniform(self, sample_for):
        assert kept(sample_for, np.zeros((1, 12), np.float32), tfs_z=0.55) == [0, 1, 2, 3, 4]

    @pytest.mark.parametrize(("exponent", "tau"), [(1.3, 2.0), (0.7, 2.5), (1.0, 4.0), (2.0, 5.0)])
    def test_mirostat_1_takes_k_from_the_exponent_of_a_zipf_distribution(self, sample_for, exponent, tau):
        excess = exponent - 1 or 1e-7
        k = int((excess * 2 ** (2 * tau) / (1 - 300**-excess)) ** (1 / exponent))
        assert 1 < k < 300
        assert kept(sample_for, zipf(300, exponent), mirostat=1, mirostat_tau=tau) == list(range(k))

    @pytest.mark.parametrize(("tau", "count"), [(0.25, 1), (1.1, 2), (1.6, 3), (5, 5)])
    def test_mirostat_2_keeps_surprises_up_to_mu_and_moves_it(self, sample_for, tau, count):
        probabilities = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16)
        draw = first_draw(5, mirostat=2, mirostat_tau=tau, mirostat_eta=0.25, top_k=1)
        (drawn,) = sample_for(5)(logits_of(*probabilities), [draw])
        surprise = -math.log2(probabilities[drawn.token] / sum(probabilities[:count]))
        assert drawn.token < drawn.candidates == count
        assert drawn.mirostat_mu == pytest.approx(2 * tau - 0.25 * (surprise - tau), abs=1e-6)

    @pytest.mark.parametrize(
        ("breakers", "penalised"), [((), {4: 2**3}), (("\n",), {4: 2**1}), (("c",), {}), (("d",), {})]
    )
    def test_dry_stops_at_breakers_and_spares_them(self, sample_for, breakers, penalised):
        texts = ["", "a", "b", "c", "d", ".\n"]
        draw = first_draw(
            texts, prompt=[1, 5, 2, 3, 4, 1, 5, 2, 3], dry_multiplier=1, dry_base=2, dry_allowed_length=1,
            dry_sequence_breakers=breakers,
        )  # fmt: skip
        (found,) = distributions(sample_for(6), np.zeros((1, 6), np.float32), [draw])
        assert found == pytest.approx(softmax(np.array([-penalised.get(token, 0) for token in range(6)])))

    @pytest.mark.parametrize(
        ("settings", "expected"),
        [
            ({"top_k": 3}, [1, 2, 4]),
            ({"top_p": 0.5}, [1, 2, 4]),
            ({"temperature": 0}, [1]),
            ({"temperature": 0, "samplers": ""}, [1]),
            ({"temperature": 1e-40}, [1]),
            ({"temperature": 1e300, "top_k": 2}, [1, 2]),
            ({"xtc_probability": 1, "xtc_threshold": 0.1}, [0, 3, 6]),
            ({"min_p": 1, "min_keep": 6}, [0, 1, 2, 4, 5, 6]),
        ],
    )
    def test_ties_go_to_the_lower_token(self, sample_for, settings, expected):
        assert kept(sample_for, np.array([[-2, 1, 1, -2, 1, 1, 1]], np.float32), **settings) == expected

    def test_masks_and_biases_come_before_the_chain(self, sample_for):
        draw = first_draw(6, ignore_eos=True, logit_bias=((1, -100), (5, 3.5), (2, 50)), top_k=2)
        draw.mask = bytes([0b111011, 0, 0, 0])
        (found,) = distributions(sample_for(6), np.array([[9, 8, 7, 3, 2, 0]], np.float32), [draw])
        assert found == pytest.approx(softmax(np.array([-np.inf, -np.inf, -np.inf, 3, -np.inf, 3.5])))

    def test_the_draw_inverts_the_distribution_function_in_token_order(self, sample_for):
        logits = np.tile(make_logits("tied", 700), (8, 1))
        draws = [replace(first_draw(700, seed=2**64 - 1 - row), choice=row, position=7) for row in range(8)]
        chances = [uniform(draw.seed, draw.choice, 7, 0) for draw in draws]
        expected = np.searchsorted(softmax(logits[0]).cumsum(), chances).tolist()
        assert [drawn.token for drawn in sample_for(700)(logits, draws)] == expected

    def test_log_probabilities_are_the_models_own(self, sample_for):
        logits = np.tile(make_logits("peaked", 333), (3, 1))
        logits[:, 7] = -np.inf
        with np.errstate(divide="ignore"):
            expected = np.log(softmax(logits[0]))
        best = np.argsort(-expected)[:5].tolist()
        draw = first_draw(333, top_logprobs=5, temperature=0.3, top_k=2, logit_bias=((best[0], -100),))
        drawn, scored, impossible = sample_for(333)(logits, [draw, scoring_draw(9, 5), scoring_draw(7, 0)])
        assert drawn.token in best[1:3] and scored.token == 9
        for result in (drawn, scored):
            assert result.logprob == pytest.approx(expected[result.token], abs=1e-5)
            assert list(result.top) == [(token, pytest.approx(expected[token], abs=1e-5)) for token in best]
        assert (impossible.logprob, impossible.top) == (LOWEST_LOGPROB, ())

    def test_a_bad_row_fails_alone(self, sample_for):
        logits = np.tile(make_logits("peaked", 50), (6, 1))
        logits[1, 49], logits[2, 3], logits[3, 0] = np.nan, np.inf, np.nan
        draws = [first_draw(50, top_p=0.9, ignore_eos=True) for _ in logits]
        draws[4].mask = bytes([1, 0, 0, 0, 0, 0, 0b11111100, 255])  # just the end of text, and no token
        before = logits.copy()
        results = sample_for(50)(logits, draws)
        assert [drawn.error for drawn in results] == [None, *[NOT_FINITE] * 3, NO_TOKEN_LEFT, None]
        assert results[0] == results[5]
        np.testing.assert_array_equal(logits, before)

    def test_orders_that_leave_stages_out_work(self, sample_for):
        logits = np.tile(make_logits("peaked", 200), (len(ORDERS), 1))
        prompt = np.argsort(-logits[0])[[0, 1, 2, 0, 1]].tolist()
        draws = [first_draw(200, prompt=prompt, samplers=order, **EVERY_STAGE_ON) for order in ORDERS]
        assert not any(drawn.error for drawn in assert_agrees(sample_for(200), logits, draws))

    def test_a_row_does_not_depend_on_its_neighbours(self, sample_for):
        logits, draws = random_cases(20, 61, seed=5)
        together = sample_for(61)(logits, draws)
        assert sample_for(61)(logits[::-1].copy(), draws[::-1])[::-1] == together
        assert sample_for(61)(logits[11:12], draws[11:12]) == together[11:12]

    def check_random_chains(self, sample, size, count):
        logits, draws = random_cases(count, size, seed=size)
        for row, drawn in zip(logits, assert_agrees(sample, logits, draws), strict=True):
            assert drawn.error is None and row[drawn.token] > -np.inf
            assert np.isfinite([drawn.logprob, drawn.mirostat_mu or 0, *dict(drawn.top).values()]).all()
