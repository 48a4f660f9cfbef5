"""Who may wait for a tenant's `max_slots`."""

import pytest

from model_runtime.errors import Overloaded
from model_runtime.request import MAX_WAITING, MAX_WAITING_PER_TENANT, Share
from serve_app.accounting.leases import Leases
from tests.accounting.parts import asynchronous


def backlogged():
    leases = Leases()
    for tenant in range(MAX_WAITING // MAX_WAITING_PER_TENANT):
        share = Share(f"flood-{tenant}", max_slots=1)
        leases.request(share, 1)
        leases.grant_locally()
        for _ in range(MAX_WAITING_PER_TENANT):
            leases.request(share, 1)
    return leases


def refusal(leases, share):
    with pytest.raises(Overloaded) as error:
        leases.request(share, 1)
    return error.value.scope


@pytest.mark.parametrize("choices", [[1, 1, 1], [2, 1], [5]])
@asynchronous
async def test_the_backlogs_of_others_refuse_no_request_within_its_tenants_limit(choices):
    leases, share = backlogged(), Share("acme", max_slots=3)
    mine = [leases.request(share, count) for count in choices]
    assert refusal(leases, share) == "replica"
    leases.grant_locally()
    assert all(lease.granted.done() for lease in mine)
    assert refusal(leases, share) == "replica"
    assert refusal(leases, Share("flood-0", max_slots=1)) == "tenant"


@asynchronous
async def test_requests_within_their_limits_are_bounded_too():
    leases = backlogged()
    for tenant in range(MAX_WAITING):
        leases.request(Share(str(tenant), max_slots=1), 1)
    assert refusal(leases, Share("late", max_slots=1)) == "replica"
    assert "late" not in leases.demands()
