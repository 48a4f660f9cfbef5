"""The chaos soak: a short run on Ray, and that its audit notices each kind of damage."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.chaos import audit
from benchmarks.chaos.faults import PROCESSES, Fault
from benchmarks.chaos.load import Outcome
from benchmarks.tenant_load import Findings
from tests.resources import ROOT
from tests.servers import require_loopback_only

ANSWERED = Outcome("request-0", "plain", "answered", 10, 11, text_is_right=True, accepted=True, tokens=(5, 3))
RECORD = {
    "request_id": "a",
    "user": "request-0",
    "tenant": "plain",
    "tokens": {"prompt": 4, "cached": 1, "output": 3},
    "stop_reason": "max_tokens",
    "failovers": 0,
    "complete": True,
}


def passes(check, *arguments):
    findings = Findings()
    check(*arguments, findings)
    return not findings.missed


@pytest.mark.parametrize(
    ("changes", "faults", "expected"),
    [
        ({}, [], True),
        ({"text_is_right": False}, [], False),
        ({"ending": "hung"}, [Fault("freeze", "replica", 9, 12)], False),
        ({"ending": "cut short"}, [Fault("kill", "replica", 9, 12)], False),
        ({"ending": "disconnected"}, [Fault("kill", "ingress", 9, 12)], True),
        ({"ending": "disconnected"}, [Fault("kill", "ingress", 1, 2)], False),
        ({"ending": "disconnected"}, [Fault("kill", "ledger", 9, 12)], False),
        ({"ending": "budget", "tenant": "capped"}, [], True),
        ({"ending": "budget", "tenant": "funded"}, [], False),
        ({"ending": "429 rate_limit_exceeded"}, [], False),
    ],
)
def test_each_ending_needs_its_cause(changes, faults, expected):
    outcomes = [ANSWERED, ANSWERED, replace(ANSWERED, **changes)]
    assert passes(audit.check_endings, outcomes, faults) == expected


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([RECORD], True),
        ([RECORD | {"failovers": 1}, RECORD | {"tokens": {"prompt": 5, "cached": 0, "output": 1}}], True),
        ([], False),
        ([RECORD, RECORD | {"request_id": "b"}], False),
        ([RECORD | {"tokens": {"prompt": 4, "cached": 1, "output": 2}}], False),
        ([RECORD | {"tenant": "heavy"}], False),
    ],
)
def test_each_request_needs_one_record_like_its_response(records, expected):
    assert passes(audit.check_records, [ANSWERED], audit.deduplicated(records)) == expected


@pytest.mark.parametrize("name", audit.MAX_GROWTH)
def test_a_leak_is_noticed(name):
    first = {(role, kind): 10 for role in PROCESSES for kind in audit.MAX_GROWTH}
    assert passes(audit.check_resources, [first, first])
    assert not passes(audit.check_resources, [first, first | {("ledger", name): 100}, first])


@pytest.mark.slow
def test_a_short_soak_with_faults():
    require_loopback_only()
    flags = ["--requests", "2000", "--fault-every", "100", "--faults", "kill", "freeze", "tenants", "hangup"]
    subprocess.run([sys.executable, "-m", "benchmarks.soak", *flags], cwd=ROOT, check=True, timeout=1800)
