"""`priority` and `service_tier` reach the engine from every generating route."""

import pytest

from tests.api_support import WAYS, answer_of, ask, error_of, post


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_priority_and_flex_reach_the_engine(client, scripted, route, stream):
    answer = ask(client, route, stream, model="scripted", priority=-3, service_tier="flex")
    assert (scripted.requests[0].priority, scripted.requests[0].flex) == (-3, True)
    assert not answer.report["ignored"]


@pytest.mark.parametrize("tier", ["auto", "priority", 1, ["flex"]])
def test_any_other_tier_is_reported_as_ignored(client, scripted, tier):
    answer = answer_of(post(client, "chat", model="scripted", service_tier=tier))
    assert answer["slotwise"]["ignored"] == ["service_tier"] and "service_tier" not in answer
    assert not scripted.requests[0].flex


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_openai_responses_name_the_flex_tier(client, scripted, route):
    assert answer_of(post(client, route, model="scripted", service_tier="flex"))["service_tier"] == "flex"


@pytest.mark.parametrize("priority", ["high", 0.5, 2**63, True])
def test_a_priority_must_be_an_integer(client, priority):
    assert error_of(post(client, "chat", priority=priority))["param"] == "priority"
