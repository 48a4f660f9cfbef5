"""Shift and Self-Extend at their extremes, at the level of the kernels, against the dense reference."""

import pytest

from model_runtime.context import ContextPolicy
from tests.decoders import Feed, logprob_error, random_tokens, run_sequence, run_together
from tests.dense import dense_logits
from tests.tiny_models import write_tiny_model


@pytest.mark.parametrize(
    "policy",
    [
        ContextPolicy(n_ctx=10, n_keep=2, n_discard=1),
        pytest.param(ContextPolicy(27, 17, 2, group=2, neighbours=5), marks=pytest.mark.slow),
    ],
    ids=["shift", "with self-extend"],
)
def test_a_thousand_shifts_do_not_drift_in_a_pool_of_five_blocks(tmp_path, decoder_for, policy):
    path, tokens = write_tiny_model(tmp_path), random_tokens(policy.n_ctx + 1000 * policy.n_discard)
    assert policy.shifts(len(tokens) - 1) == 1000
    logits = run_sequence(decoder_for(path, num_blocks=5), tokens, policy, num_blocks=5)
    error = logprob_error(logits, dense_logits(path, tokens, policy))
    print(f"log probabilities differ by {error:.1e}")
    assert error < 1e-3


def test_windows_on_and_off_block_boundaries_in_full_and_sliding_layers(tmp_path, decoder_for):
    policies = [
        ContextPolicy(*numbers)
        for numbers in [
            (8, 2, 3), (10, 7, 1), (11, 0, 5), (16, 4, 6), (17, 12, 2), (32, 16, 8), (33, 15, 9),
            (48, 16, 16), (64, 17, 23), (70, 1, 33), (100, 33, 31),
            (10, 3, 2, True, 2, 3), (64, 31, 15, True, 5, 40),
        ]
    ]  # fmt: skip
    path, tokens = write_tiny_model(tmp_path, "gemma3_text"), random_tokens(140)
    feeds = [Feed(tokens, policy) for policy in policies]
    results = run_together(decoder_for(path, max_step_outputs=512), feeds, (1, 29, 16, 3))
    for policy, logits in zip(policies, results, strict=True):
        assert logprob_error(logits, dense_logits(path, tokens, policy)) < 1e-3, policy


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gemma3_text"])
@pytest.mark.parametrize("group", [1, 3])
def test_positions_past_a_million(tmp_path, decoder_for, family, group):
    policy = ContextPolicy(n_ctx=37, n_keep=5, n_discard=6, group=group, neighbours=10 * (group > 1))
    path, tokens = write_tiny_model(tmp_path, family), random_tokens(80)
    expected = dense_logits(path, tokens, policy)
    feeds = [Feed(tokens, policy, skip=skip) for skip in (1_000_002, 30_000_006)]
    for logits in run_together(decoder_for(path), feeds):
        assert logprob_error(logits, expected) < 1e-3
