"""Requests, logits and checks that the tests of every backend's sampler share."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from model_runtime.context import ContextPolicy
from model_runtime.request import GenerationRequest
from model_runtime.sampling.chain import parse_samplers
from model_runtime.sampling.self_check.agreement import disagreement
from model_runtime.sampling.state import SamplerFactory
from model_runtime.settings import NEUTRAL_ORDER, Settings
from slotwise_kernels.reference.sampler import model_candidates, run_chain
from slotwise_kernels.sampling import Drawn
from tests.resources import shared

VOCABULARIES = (49_152, 128_256, 151_936)
TEMPERATURES = (0.2, 1, 3, 100)
SHAPES = ("flat", "peaked", "tied", "bf16")
SIGNIFICANCE = 1e-5
# With seed 0 and choice 0, their uniforms lie within 5e-8 of 0 and of 1: closer than float32 resolves.
LOW_POSITION, HIGH_POSITION = 14_883_995, 38_471_471
ORDERS = (
    "min_p;temperature", "top_k", "top_k;tfs_z", "top_k;tfs_z;typical_p;top_p;min_p;temperature",
    "top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature", "dry", "mt", "mtd", "dt",
)  # fmt: skip
EVERY_STAGE_ON = {
    "repeat_penalty": 1.1, "frequency_penalty": 0.1, "dry_multiplier": 0.8, "top_n_sigma": 3.0,
    "temperature": 1.3, "dynatemp_range": 0.3, "top_k": 40, "tfs_z": 0.97, "typical_p": 0.95, "top_p": 0.95,
    "min_p": 0.01, "xtc_probability": 0.5,
}  # fmt: skip

_HUGE = 1.7e308
_VALUES = {
    "temperature": (0, 1e-40, 1e-9, 0.3, 0.8, 1.5, 100, 1e20, _HUGE),
    "dynatemp_range": (0.5, 3, _HUGE),
    "dynatemp_exponent": (0, 0.01, 2, _HUGE),
    "top_k": (-1, 1, 2, 5, 17, 40, 200, 10**30),
    "top_p": (0, 1e-300, 0.5, 0.9, 0.99, 1 - 1e-16),
    "min_p": (5e-324, 0.01, 0.2, 1),
    "typical_p": (0, 0.2, 0.9, 1 - 1e-16),
    "tfs_z": (0, 0.5, 0.95, 1 - 1e-16),
    "top_n_sigma": (-1, 1e-30, 1, 3, _HUGE),
    "xtc_probability": (0.5, 1),
    "xtc_threshold": (0, 0.001, 0.02, 0.5),
    "min_keep": (2, 7, 10**12),
    "repeat_penalty": (1e-6, 0.7, 1.3, _HUGE),
    "frequency_penalty": (-_HUGE, -0.5, 0.4, _HUGE),
    "presence_penalty": (-_HUGE, 0.7, _HUGE),
    "repeat_last_n": (-1, 0, 5, 10**30),
    "dry_multiplier": (1e-300, 0.8, _HUGE),
    "dry_base": (1, 3, _HUGE),
    "dry_allowed_length": (0, 1, 10**30),
    "dry_penalty_last_n": (0, 9, 10**30),
    "mirostat": (0, 0, 0, 0, 1, 2),
    "mirostat_tau": (0, 2, _HUGE),
    "mirostat_eta": (0, _HUGE),
    "top_logprobs": (0, 3, 20),
    "post_sampling_probs": (True,),
    "ignore_eos": (True,),
}


def vocabulary(texts, special_ids=()):
    """Token 0 ends the text. `texts` lists the tokens' text, or is how many there are."""
    texts = [b"x"] * texts if isinstance(texts, int) else [text.encode() for text in texts]
    return SimpleNamespace(
        size=len(texts), eos_ids=frozenset({0}), special_ids=frozenset(special_ids), token_bytes=texts
    )


def request(prompt=(1,), seed=1, n_ctx=4096, resume=(), **settings):
    if "samplers" in settings:
        settings["samplers"] = parse_samplers(settings["samplers"])
    return GenerationRequest(
        request_id="test",
        prompt=tuple(prompt),
        settings=Settings(**settings),
        context=ContextPolicy(n_ctx, 4, 2),
        seed=seed,
        max_tokens=100,
        deadline=0,
        resume=resume,
    )


def choice(texts, output=(), **fields):
    sampler = SamplerFactory(vocabulary(texts)).prepare(request(**fields)).choice(0)
    for token in output:
        sampler.accept(Drawn(token))
    return sampler


def first_draw(texts, **fields):
    return choice(texts, **fields).draws()[0]


def make_logits(shape, size, seed=0):
    rng = np.random.default_rng(seed)
    if shape == "flat":
        return np.full(size, -3.25, np.float32)
    if shape == "tied":
        return rng.integers(-3, 4, size).astype(np.float32)
    if shape == "extreme":
        return rng.choice(np.array([-np.inf, -3e38, -1e29, -1e-40, 0, 1e-30, 5, 1e29], np.float32), size)
    logits = rng.normal(0, 2, size).astype(np.float32)
    if shape == "bf16":
        return torch.from_numpy(logits + 8).bfloat16().float().numpy()
    peaks = rng.choice(size, min(size, 30), replace=False)
    logits[peaks] = 17 - 1.5 * np.log1p(np.arange(len(peaks)))
    return logits


def random_cases(count, size, seed):
    """Any subset and order of stages, with ordinary and extreme values. Returns logits and draws."""
    rng, rows, draws = random.Random(seed), [], []
    for _ in range(count):
        logits = make_logits(rng.choice((*SHAPES, "peaked", "bf16", "extreme")), size, rng.getrandbits(32))
        logits[-1] = max(logits[-1], 0)  # so that one token is always left
        likely = np.argsort(-logits, kind="stable")[:6].tolist()
        settings = {name: rng.choice(values) for name, values in _VALUES.items() if rng.random() < 0.55}
        biases = [(token, rng.choice((-100, -2.5, 3, _HUGE))) for token in likely[: rng.choice((0, 0, 3))]]
        draw = first_draw(
            size,
            prompt=rng.choices(likely, k=30),
            seed=rng.getrandbits(64),
            samplers=rng.choices(NEUTRAL_ORDER, k=rng.randrange(7)),
            logit_bias=tuple(bias for bias in biases if bias[0] != size - 1),
            **settings,
        )
        draw.choice, draw.position = rng.randrange(256), rng.randrange(2**31)
        if rng.random() < 0.2:
            allowed = rng.getrandbits(size) | 1 << (size - 1)
            draw.mask = allowed.to_bytes(4 * -(-size // 32), "little")
        rows.append(logits)
        draws.append(draw)
    return np.stack(rows), draws


def assert_agrees(sample, logits, draws):
    results = sample(logits, draws)
    for row, draw, drawn in zip(logits, draws, results, strict=True):
        assert disagreement(row, draw, drawn) is None, (draw.chain, drawn)
    return results


def distributions(sample, logits, draws):
    """The final probability of each token, for each row."""
    size = logits.shape[1]
    asking = [replace(d, chain=replace(d.chain, top_logprobs=size, post_sampling=True)) for d in draws]
    probabilities = np.zeros(logits.shape)
    for row, drawn in zip(probabilities, sample(logits, asking), strict=True):
        for token, logprob in drawn.top:
            row[token] = np.exp(logprob)
    return probabilities


def assert_matches_llama_cpp(sample_for, part=slice(None)):
    vectors = json.loads(shared("data/sampler-vectors.json").read_text())
    cases = vectors["cases"][part]
    rows = [vectors["rows"][case["row"]] for case in cases]
    logits = np.array([row["logits"] for row in rows], np.float32)
    size = logits.shape[1]
    draws = [
        first_draw(size, prompt=row["history"], **case["settings"] | {"dry_sequence_breakers": ()})
        for row, case in zip(rows, cases, strict=True)
    ]
    for case, found in zip(cases, distributions(sample_for(size), logits, draws), strict=True):
        expected = [case["probs"].get(str(token), 0) for token in range(size)]
        assert found == pytest.approx(expected, abs=1e-5), case["settings"]


def softmax(logits, temperature=1):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    return weights / weights.sum()


def reference_distribution(logits, draw):
    *_, final = run_chain(model_candidates(logits), draw)
    probabilities = np.zeros(len(logits))
    probabilities[final.tokens] = np.exp(final.logprobs())
    return probabilities


def draw_many(sample, logits, draw, count):
    draws = [replace(draw, position=position) for position in range(count)]
    return np.array([drawn.token for drawn in sample(np.broadcast_to(logits, (count, len(logits))), draws)])


def chi_square(tokens, probabilities, bins=20):
    """The lowest p-value over the rows of `tokens`, binned by id, by rank and by place in a block."""
    if not probabilities[tokens].all():
        return 0.0
    ids, p_values = np.arange(len(probabilities)), []
    for order in (ids, np.argsort(-probabilities), np.argsort(ids.astype(np.uint8), kind="stable")):
        bin_of = np.empty(len(order), int)
        middles = probabilities[order].cumsum() - probabilities[order] / 2
        bin_of[order] = np.minimum(middles * bins, bins - 1)
        shares = np.bincount(bin_of, probabilities, bins)
        # A bin with too few for the test joins the largest.
        merged = np.where(shares * tokens.shape[-1] < 5, shares.argmax(), np.arange(bins))
        expected = np.bincount(merged, shares, bins) * tokens.shape[-1]
        used = expected > 0
        for row in np.atleast_2d(tokens):
            observed = np.bincount(merged[bin_of[row]], minlength=bins)
            statistic = ((observed - expected)[used] ** 2 / expected[used]).sum()
            halves = torch.tensor([max(used.sum() - 1, 1), statistic], dtype=torch.float64) / 2
            p_values.append(float(torch.special.gammaincc(*halves)))
    return min(p_values)
