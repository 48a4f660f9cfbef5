import asyncio
import os
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_app.accounting.buckets import Buckets, Quota
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.reports import Increments, Report
from serve_app.config.yaml_files import FileError
from serve_app.http.monitor import IngressMonitor
from serve_app.tenants.access import AccessControl, RequestDenied
from serve_app.tenants.keys import hash_key
from tests.accounting.parts import Clock, FlakyLedger, asynchronous, bearer, tenants_text, total, until
from tests.servers import replace_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.fixture
def open_control(path):
    controls = []

    def open_control(ledger=None, api_keys=(), **tenants):
        if tenants:
            replace_file(path, tenants_text(**tenants))
        controls.append(AccessControl(ledger or Ledger(), tenants_file=path, api_keys=api_keys, poll_s=0.01))
        return controls[-1]

    yield open_control
    for control in controls:
        control.close()


def status(control, headers):
    try:
        control.authenticate(headers)
    except RequestDenied as denied:
        return denied.status
    return 200


async def admitted(control, tenant="acme"):
    try:
        await control.admit(control.authenticate(bearer(tenant)))
    except RequestDenied:
        return False
    return True


def test_without_keys_everyone_is_the_default_tenant():
    caller = AccessControl(Ledger()).authenticate(
        {"authorization": "Bearer anything", "slotwise-tenant": "acme"}
    )
    assert (caller.tenant, caller.reads_metrics, caller.may_use("any")) == ("default", True, True)


def test_api_keys_may_be_plain_or_hashed():
    control = AccessControl(Ledger(), api_keys=["key-a", hash_key("key-b")])
    assert [status(control, bearer(name)) for name in "abc"] == [200, 200, 401]
    assert status(control, {"authorization": f"Bearer {hash_key('key-b')}"}) == 401
    assert control.authenticate(bearer("a")).admin


def test_beside_a_file_an_api_key_has_the_rights_of_its_default_tenant(open_control):
    caller = open_control(api_keys=["key-x"], default={"max_slots": 2}).authenticate(bearer("x"))
    assert (caller.tenant, caller.admin, caller.share.max_slots) == ("default", False, 2)


@pytest.mark.parametrize(
    "value", ["", "Bearer", "Bearer  ", "key-acme", "Basic key-acme", "Bearer kéy\udcff"]
)
def test_a_malformed_header_is_401(open_control, value):
    with pytest.raises(RequestDenied) as error:
        open_control(acme={}).authenticate({"authorization": value})
    assert (error.value.status, error.value.headers) == (401, {"WWW-Authenticate": "Bearer"})


def test_the_key_decides_the_tenant_and_its_limits(open_control):
    control = open_control(
        acme={"weight": 2, "models": ["alias"], "max_output_tokens": 9}, bob={"metrics_only": True}
    )
    acme, bob = (
        control.authenticate({"authorization": "bearer  key-acme"}),
        control.authenticate(bearer("bob")),
    )
    assert (acme.tenant, acme.share.weight, acme.max_output_tokens, acme.reads_metrics) == (
        "acme",
        2,
        9,
        False,
    )
    assert acme.may_use("chat", "alias") and not acme.may_use("other")
    assert bob.reads_metrics and not bob.may_use("chat")


def test_keys_expire(open_control):
    keys = [
        {"hash": hash_key("key-old"), "expires": "2020-01-01"},
        {"hash": hash_key("key-new"), "expires": "2999-01-01", "name": "ci"},
    ]
    control = open_control(acme={"keys": keys})
    assert control.authenticate(bearer("new")).key_name == "ci"
    with pytest.raises(RequestDenied, match="expired"):
        control.authenticate(bearer("old"))


def test_a_gateway_acts_only_for_its_tenants_and_gains_no_rights(open_control):
    control = open_control(edge={"acts_for": ["acme"]}, acme={"weight": 3, "admin": True}, bob={})
    caller = control.authenticate(bearer("edge") | {"slotwise-tenant": "acme"})
    assert (caller.share.tenant, caller.share.weight, caller.key_name, caller.admin) == (
        "acme",
        3,
        "edge/",
        False,
    )
    assert control.authenticate(bearer("edge")).tenant == "edge"
    for key, named in [("edge", "bob"), ("edge", "nobody"), ("edge", ""), ("acme", "bob")]:
        assert status(control, bearer(key) | {"slotwise-tenant": named}) == 403


def test_a_file_without_tenants_admits_nobody(open_control, path):
    path.write_text("tenants: {}")
    assert status(open_control(), bearer("acme")) == 401


def test_a_broken_file_stops_the_start(open_control, path):
    path.write_text("tenants: [")
    with pytest.raises(FileError):
        open_control()


@asynchronous
async def test_reload_follows_a_kubernetes_symlink_swap(open_control, path, tmp_path):
    for folder, tenant in [("..one", "aaa"), ("..two", "bbb")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / path.name).write_text(tenants_text(**{tenant: {}}))
        os.utime(tmp_path / folder / path.name, (0, 0))  # same size, same time
    (tmp_path / "..data").symlink_to("..one")
    path.symlink_to(f"..data/{path.name}")
    control = open_control()
    assert status(control, bearer("aaa")) == 200
    (tmp_path / "..next").symlink_to("..two")
    (tmp_path / "..next").replace(tmp_path / "..data")
    await until(lambda: status(control, bearer("bbb")) == 200)
    assert status(control, bearer("aaa")) == 401


@pytest.mark.parametrize(
    "damage", [tenants_text(acme={"wieght": 1}), "", "tenants: [", None], ids=["typo", "empty", "cut", "gone"]
)
@asynchronous
async def test_a_broken_file_keeps_the_last_good_one_and_says_so(open_control, path, damage, caplog):
    control = open_control(acme={})
    monitor = IngressMonitor(control, {"chat": ()})
    assert total(await monitor.metrics(), "tenants_file_ok") == 1
    path.unlink() if damage is None else replace_file(path, damage)
    await until(lambda: not control.registry.file_ok)
    assert total(await monitor.metrics(), "tenants_file_ok") == 0
    assert status(control, bearer("acme")) == 200
    assert caplog.text.count(f"Keeping the last good tenants: {path}") == 1

    replace_file(path, tenants_text(bob={}))
    await until(lambda: control.registry.file_ok)
    text = await monitor.metrics()
    assert (total(text, "tenants_file_ok"), total(text, "shift_loops_total", tenant="bob")) == (1, 0)


OLD, KEPT = hash_key("key-old"), hash_key("key-kept")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("edited", "kept"),
    [
        (f"tenants:\n  acme:\n    keys: ['{KEPT}']\n    wieght: 2", 200),
        (f"tenants:\n  acme:\n    keys:\n    # - {OLD}\r    - {KEPT.upper()}\n\tweight: 2", 200),
        (f"tenants:\n  acme:\n    keys: [{{name: 'ci #2', hash: '{KEPT}'}}  # was '{OLD}'", 200),
        ("tenants:\n  acme: {wieght: 2}", 401),
    ],
    ids=["typo", "commented-out", "unclosed", "all-removed"],
)
@asynchronous
async def test_a_removed_key_is_refused_although_the_file_is_broken(
    open_control, path, edited, kept, encoding
):
    control = open_control(acme={"keys": [OLD, KEPT]}, api_keys=["key-flag"])
    replace_file(path, edited.encode(encoding))
    await until(lambda: not control.registry.file_ok)
    assert [status(control, bearer(name)) for name in ("old", "kept", "flag")] == [401, kept, 200]

    errors = control.registry.file_errors
    path.unlink()
    await until(lambda: control.registry.file_errors != errors)
    assert status(control, bearer("old")) == 401


@pytest.mark.parametrize("mistake", [{}, {"wieght": 2}], ids=["valid", "broken"])
@asynchronous
async def test_a_slow_save_in_place_refuses_the_removed_key_alone(open_control, path, mistake):
    control = open_control(acme={"keys": [OLD, KEPT]})
    with path.open("w") as file:
        await until(lambda: "is empty" in str(control.registry.file_errors))
        assert [status(control, bearer(name)) for name in ("old", "kept")] == [200, 200]
        file.write(tenants_text(acme={"keys": [KEPT], **mistake}))
    await until(lambda: "is empty" not in str(control.registry.file_errors))
    assert [status(control, bearer(name)) for name in ("old", "kept")] == [401, 200]
    assert control.registry.file_ok == (not mistake)


def test_a_budget_needs_a_database(open_control):
    with pytest.raises(
        FileError, match=r"tenants\.acme\.keys\[0\]\.spend_per_month: a budget needs a database"
    ):
        open_control(acme={"keys": [{"hash": OLD, "spend_per_month": 0}]})


@asynchronous
async def test_a_key_has_its_own_rate_within_its_tenants(open_control):
    control = open_control(
        acme={"requests_per_minute": 3, "keys": [{"hash": OLD, "requests_per_minute": 1}, KEPT]}
    )
    assert [await admitted(control, "old") for _ in range(3)] == [True, False, False]
    assert [await admitted(control, "kept") for _ in range(3)] == [True, True, False]


@asynchronous
async def test_one_quota_holds_across_ingresses(open_control):
    ledger = Ledger(Clock())
    controls = [
        open_control(ledger, acme={"requests_per_minute": 5}, bob={"requests_per_minute": 5}) for _ in "ab"
    ]
    assert sum(await asyncio.gather(*(admitted(controls[turn % 2]) for turn in range(20)))) == 5
    assert await admitted(controls[0], "bob")


@asynchronous
async def test_headers_tell_what_is_left_and_when_to_retry(open_control, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("serve_app.tenants.access.time", type("Time", (), {"monotonic": clock}))
    control = open_control(Ledger(clock), acme={"requests_per_minute": 2, "tokens_per_minute": 1000})
    caller = control.authenticate(bearer("acme"))
    assert await control.admit(caller) == {
        "x-ratelimit-limit-requests": "2",
        "x-ratelimit-remaining-requests": "1",
        "x-ratelimit-reset-requests": "30s",
        "x-ratelimit-limit-tokens": "1000",
        "x-ratelimit-remaining-tokens": "1000",
        "x-ratelimit-reset-tokens": "0s",
    }
    assert (await control.admit(caller))["x-ratelimit-reset-requests"] == "1m0s"
    with pytest.raises(RequestDenied) as error:
        await control.admit(caller)
    denied = error.value
    assert (denied.status, denied.reason, denied.headers["Retry-After"]) == (429, "request_quota", "30")
    clock.now += 29
    assert not await admitted(control)
    clock.now += 1
    assert await admitted(control)


@given(st.integers(1, 50), st.lists(st.floats(0, 20), max_size=200))
def test_no_pattern_of_arrivals_beats_the_rate(limit, gaps):
    buckets, now, passed = Buckets(), 0.0, []
    for gap in gaps:
        now += gap
        decision = buckets.admit(Quota(limit), now)
        if decision.exceeded:
            assert not buckets.admit(Quota(limit), now + decision.retry_after_s + 1e-6, take=False).exceeded
            now += decision.retry_after_s + 1e-6
        else:
            passed.append(now)
    for first, start in enumerate(passed):
        assert len(passed) - first <= limit + (passed[-1] - start) * limit / 60 + 1e-6


def test_a_token_debt_is_waited_out():
    buckets, quota = Buckets(), Quota(tokens_per_minute=600)
    assert not buckets.admit(quota, 0).exceeded
    buckets.charge(1199, 0)
    decision = buckets.admit(quota, 0)
    assert (decision.exceeded, decision.retry_after_s) == ("tokens", 60)
    assert buckets.admit(quota, 59).exceeded and not buckets.admit(quota, 60).exceeded


def test_charges_that_precede_the_first_request_are_kept():
    buckets = Buckets()
    buckets.charge(700, 1000)
    buckets.charge(500, 1001)
    decision = buckets.admit(Quota(tokens_per_minute=600), 1010)
    assert (decision.exceeded, decision.spent_tokens) == ("tokens", 1200 - 10 * 10)


@asynchronous
async def test_a_new_ledger_learns_the_quotas_without_a_request(open_control):
    clock = Clock()
    ledger, quota = Ledger(clock), Quota(tokens_per_minute=600)

    async def charge(number):
        increments = Increments(number, charges=Counter(acme=1000, free=1000))
        await ledger.report(Report("replica", number, increments, None, {}))

    await charge(1)
    await IngressMonitor(open_control(ledger, acme={"tokens_per_minute": 600}, free={}), {}).metrics()
    clock.now += 3600  # which repays the first charge, and earns nothing towards the second
    await charge(2)
    assert (await ledger.admit("acme", quota)).spent_tokens == 1000
    assert (await ledger.admit("free", quota)).spent_tokens == 0  # a new quota brings no old debt


@asynchronous
async def test_neither_unlimited_tenants_nor_floods_cost_the_ledger_calls(open_control):
    ledger = FlakyLedger()
    control = open_control(ledger, acme={"requests_per_minute": 1}, free={})
    assert [await admitted(control) for _ in range(50)].count(True) == 1
    assert await admitted(control, "free")
    assert ledger.calls == {"admit": 1}


@pytest.mark.parametrize("state", ["refusing", "hanging"])
@asynchronous
async def test_without_the_ledger_one_request_waits_and_the_quota_holds_locally(
    open_control, state, impatient
):
    ledger = FlakyLedger()
    control = open_control(ledger, acme={"requests_per_minute": 4})
    began = time.monotonic()
    assert await admitted(control)
    ledger.state = state
    passed = [await admitted(control) for _ in range(20)].count(True)
    assert 3 <= passed <= 3 + (time.monotonic() - began) / 15
    assert ledger.calls["admit"] == 2

    ledger.state = "up"
    IngressMonitor(control, {}).start()
    await until(lambda: control.breaker.up)
