"""Context values are clamped and reported, or refused by name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_runtime.context import ContextPolicy, resolve_context
from model_runtime.errors import InvalidRequest
from model_runtime.settings import Settings


@pytest.mark.parametrize(
    ("given_fields", "policy", "adjusted"),
    [
        ({}, (4096, 4, 511), {}),
        ({"n_keep": 4092}, (4096, 3072, 128), {"n_keep": 3072}),
        ({"n_keep": 0}, (4096, 4, 511), {"n_keep": 4}),
        ({"n_keep": -1}, (4096, 100, 499), {}),
        ({"n_keep": -1, "n_ctx": 128}, (128, 96, 4), {"n_keep": 96}),
        ({"n_ctx": 10}, (10, 4, 1), {}),
        ({"n_ctx": 9999}, (4096, 4, 511), {"n_ctx": 4096}),
        ({"n_discard": 4000}, (4096, 4, 2046), {"n_discard": 2046}),
        ({"grp_attn_n": 4}, (4096, 4, 508, True, 4, 512), {"n_discard": 508}),
        ({"grp_attn_n": 4, "n_discard": 1}, (4096, 4, 4, True, 4, 512), {"n_discard": 4}),
        ({"grp_attn_n": 7, "grp_attn_w": 10**30}, (4096, 4, 511, True, 7, 4096), {"grp_attn_w": 4096}),
        ({"grp_attn_w": 64, "context_shift": False}, (4096, 4, 511, False), {}),
    ],
)
def test_values_in_force(given_fields, policy, adjusted):
    assert resolve_context(Settings(**given_fields), 4096, 100, 4) == (ContextPolicy(*policy), adjusted)


@pytest.mark.parametrize(
    ("fields", "param"), [({"n_ctx": 7}, "n_ctx"), ({"n_ctx": 10, "grp_attn_n": 4}, "grp_attn_n")]
)
def test_refusals_name_the_field(fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        resolve_context(Settings(**fields), 4096, 5)
    assert refusal.value.param == param


SIZES = st.integers(1, 40) | st.integers(1, 2**70)


@given(n_ctx=SIZES, n_keep=SIZES | st.sampled_from([None, -1, 0]), n_discard=SIZES, grp_attn_n=SIZES)
def test_every_policy_leaves_room_to_go_on(**fields):
    try:
        policy, _ = resolve_context(Settings(**fields), 4096, 30)
    except InvalidRequest as refusal:
        assert refusal.param in ("n_ctx", "grp_attn_n")
        return
    assert 2 <= policy.n_keep <= 0.75 * policy.n_ctx
    assert 1 <= policy.n_discard <= (policy.n_ctx - policy.n_keep) / 2
    assert policy.n_discard % policy.group == 0
