"""The admin routes and `slotwise keys`, with two servers that share a database as two ingresses would."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from schemathesis import GenerationMode
from sqlalchemy import select

from benchmarks.tenant_load import write_tenants
from serve_app.accounting.store.schema import metadata
from serve_app.cli import main
from serve_app.dialects.app import ROUTES
from serve_app.tenants import changes
from serve_app.tenants.keys import hash_key, key_id
from tests.accounting.parts import bearer, total
from tests.api_fixtures import model_config, serving
from tests.api_support import ScriptedEngine, answer_of, error_of
from tests.dialects.test_fuzzing import CHECKS
from tests.local_server import eventually

TENANTS = {
    "root": {"manage": True},
    "deputy": {"manage": True},
    "filed": {},
    "leaked": {},
    "gateway": {"acts_for": ["root"]},
}
DROP_CACHE = "/admin/tenants/{tenant}/cache"  # for any admin, with or without a database
ADMIN_ROUTES = [route for route in ROUTES if route.path.startswith("/admin") and route.path != DROP_CACHE]
ENDLESS = {"prompt": [5], "max_tokens": 10**7, "ignore_eos": True, "n_ctx": 64}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def servers(request, tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("admin")
    url = f"sqlite:///{folder}/db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
    model = model_config(tiny_folder, "tiny", kernels="reference", slots=2, max_output_tokens=10**7)
    options = {
        "tenants": write_tenants(folder / "t.yaml", TENANTS),
        "api_keys": ["key-flag"],
        "database": url,
    }
    with serving(model, **options) as first, serving(model, **options) as second:
        first.client.headers = second.client.headers = bearer("root")
        yield first, second


@pytest.fixture
def admin(servers):
    return servers[0].client


@pytest.fixture
def other(servers):
    return servers[1].client


def new_key(admin, tenant, **fields):
    made = answer_of(admin.post(f"/admin/tenants/{tenant}/keys", json=fields))
    return made["id"], {"authorization": f"Bearer {made['key']}"}


def status(client, headers):
    return client.get("/v1/models", headers=headers).status_code


def test_only_the_right_to_manage_opens_the_admin_routes(admin):
    for headers in (bearer("ops"), bearer("flag"), bearer("gateway") | {"slotwise-tenant": "root"}):
        for route in ADMIN_ROUTES:
            response = admin.request(route.method, route.path.format(tenant="a", id="b"), headers=headers)
            assert error_of(response, 403)["code"] == "route_not_allowed"
    assert admin.get("/metrics").status_code == 403
    assert admin.delete(DROP_CACHE.format(tenant="filed"), headers=bearer("filed")).status_code == 403


@pytest.mark.parametrize("has_keys", [False, True])
def test_a_server_without_keys_or_without_a_database_manages_nothing(tiny_folder, tmp_path, has_keys):
    options = {"database": f"sqlite:///{tmp_path}/db"}
    if has_keys:
        options = {"tenants": write_tenants(tmp_path / "t.yaml", TENANTS)}
    with serving(model_config(tiny_folder, "tiny"), engines={"tiny": ScriptedEngine()}, **options) as server:
        response = server.client.put("/admin/tenants/a", json={}, headers=bearer("root"))
        assert error_of(response, 404)["code"] == ("no_database" if has_keys else "unknown_route")
        paths = server.client.get("/openapi.json", headers=bearer("root")).json()["paths"].keys() - {
            DROP_CACHE
        }
        assert any(path.startswith("/admin/") for path in paths) == has_keys


def test_a_tenants_life_is_in_force_everywhere_and_in_the_audit_trail(servers, admin, other):
    limits = {"weight": 2.0, "spend_per_month": "0.1", "models": ["tiny"]}
    made = answer_of(admin.put("/admin/tenants/acme", json=limits | {"spend_per_month": 0.1}))
    assert made == {"name": "acme", "source": "database"} | limits == other.get("/admin/tenants/acme").json()
    assert answer_of(other.put("/admin/tenants/acme", json=made)) == made
    assert made in answer_of(admin.get("/admin/tenants"))["data"]
    id, key = new_key(admin, "acme", name="ci", expires="2999-01-31")
    assert status(admin, key) == 200
    eventually(lambda: status(other, key) == 200)
    (listed,) = answer_of(other.get("/admin/tenants/acme/keys"))["data"]
    assert listed.pop("created")
    named = {"name": "ci", "expires": "2999-02-01T00:00:00Z"}
    assert listed == {"id": id, "tenant": "acme", "source": "database"} | named
    with servers[0].database.transaction(write=False) as connection:
        everything = [connection.execute(select(table)).all() for table in metadata.sorted_tables]
    assert key["authorization"].split()[1] not in str([list(map(tuple, rows)) for rows in everything])

    answer_of(admin.put("/admin/tenants/acme", json={"models": []}))
    assert answer_of(admin.get("/v1/models", headers=key))["data"] == []
    answer_of(other.delete("/admin/tenants/acme"))
    assert error_of(admin.get("/admin/tenants/acme"), 404)["code"] == "tenant_not_found"
    answer_of(admin.put("/admin/tenants/acme", json={}))
    assert status(admin, key) == status(other, key) == 401

    first = answer_of(admin.get("/admin/audit", params={"tenant": "acme", "limit": 4}))
    rest = answer_of(admin.get("/admin/audit", params={"tenant": "acme", "after": first["data"][-1]["id"]}))
    events = (first["data"] + rest["data"])[::-1]
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert [(event["action"], event["key"], event["before"], event["after"]) for event in events] == [
        ("tenant.create", None, None, limits),
        ("key.create", id, None, named),
        ("tenant.update", None, limits, {"models": []}),
        ("key.revoke", id, named, None),
        ("tenant.delete", None, {"models": []}, None),
        ("tenant.create", None, None, {}),
    ]
    assert {(e["actor_tenant"], e["actor_key"]) for e in events} == {("root", key_id(hash_key("key-root")))}


def test_a_tenant_of_the_file_is_read_only_but_takes_keys(admin):
    for name in ("filed", "default"):
        assert error_of(admin.put(f"/admin/tenants/{name}", json={}), 409)["code"] == "tenant_read_only"
        assert error_of(admin.delete(f"/admin/tenants/{name}"), 409)
    made = admin.post("/admin/tenants/filed/keys")
    assert made.headers["cache-control"] == "no-store"
    assert status(admin, {"authorization": f"Bearer {answer_of(made)['key']}"}) == 200
    listed = admin.get("/admin/tenants/filed/keys")
    assert [key["source"] for key in listed.json()["data"]] == ["file", "database"]
    assert "sha256" not in listed.text + admin.get("/admin/tenants/filed").text
    assert error_of(admin.delete(f"/admin/tenants/root/keys/{made.json()['id']}"), 404)
    assert error_of(admin.post("/admin/tenants/nobody/keys"), 404)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("bad", {"tokens_per_dya": 5}, "did you mean tokens_per_day?"),
        ("bad", {"models": ["tiney"]}, "did you mean tiny?"),
        ("bad", {"acts_for": ["nobody"]}, 'no tenant "nobody"'),
        ("bad", {"keys": []}, "POST /admin/tenants/NAME/keys"),
        ("bad", {"tokens_per_day": True}, "`tokens_per_day`"),
        ("bad", {"spend_per_month": "NaN"}, "`spend_per_month`"),
        ("bad", {"metrics_only": True, "manage": True}, "metrics_only excludes"),
        ("bad", {"models": ["tiny"] * 20_000}, "64 KiB"),
        ("a%00b", {}, "a tenant's name is"),
        ("filed/keys", {"weight": 2}, 'no field "weight"'),
        ("filed/keys", {"models": "tiney"}, "did you mean tiny?"),
        ("filed/keys", {"name": "a\0"}, "printable"),
        ("filed/keys", {"expires": "2001-01-01"}, "has passed"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(admin, path, body, message):
    response = admin.request("POST" if "/" in path else "PUT", f"/admin/tenants/{path}", json=body)
    assert message in error_of(response, 400)["message"]


def test_a_key_made_here_has_its_own_limits_and_its_budget_is_shown(admin):
    answer_of(admin.put("/admin/tenants/team", json={"tokens_per_month": 1000}))
    (id, small), (_, slow) = (
        new_key(admin, "team", **f) for f in ({"tokens_per_day": 20}, {"tokens_per_minute": 1})
    )
    assert status(admin, slow) == 200
    for key, most, code in ((small, 100, "insufficient_quota"), (slow, 9, "rate_limit_exceeded")):
        answer_of(admin.post("/v1/completions", json=ENDLESS | {"max_tokens": most}, headers=key))
        assert error_of(admin.post("/v1/completions", json=ENDLESS, headers=key), 429)["code"] == code
    _, closed = new_key(admin, "team", models=[])
    assert error_of(admin.post("/v1/completions", json=ENDLESS, headers=closed), 404)

    def shown(headers):
        rows = answer_of(admin.get("/status", headers=headers))["budgets"]
        return [(row["key"], row["budget"], row["used"], row["limit"]) for row in rows]

    of_team = (None, "tokens_per_month", "30", "1000")
    eventually(lambda: shown(small) == [(id, "tokens_per_day", "20", "20"), of_team])
    assert shown(slow) == [of_team] and shown(bearer("filed")) == [] and of_team in shown(bearer("root"))
    scrape = admin.get("/metrics", headers=bearer("ops")).content
    assert total(scrape, "budget_used", tenant="team", key="") == 30
    assert total(scrape, "budget_limit", key=id, budget="tokens_per_day") == 20


@pytest.mark.parametrize("source", ["file", "database"])
def test_a_revocation_ends_that_keys_open_requests_on_another_ingress(servers, admin, other, source):
    id, key = (
        (key_id(hash_key("key-leaked")), bearer("leaked")) if source == "file" else new_key(admin, "leaked")
    )
    _, sibling = new_key(admin, "leaked")
    eventually(lambda: status(other, sibling) == 200)

    def load():
        (replica,) = other.get("/status", headers=sibling).json()["replicas"]
        return len(replica["slots"]), sum(replica["waiting"].values())

    eventually(lambda: load() == (0, 0))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        options = {"json": ENDLESS | {"stream": True}}
        spared, cut = (
            stack.enter_context(other.stream("POST", "/v1/completions", headers=headers, **options))
            for headers in (sibling, key)
        )
        queued = pool.submit(other.post, "/v1/completions", json=ENDLESS, headers=key)
        eventually(lambda: load() == (2, 1))
        for _ in range(2):
            assert answer_of(admin.delete(f"/admin/tenants/leaked/keys/{id}")) == {"id": id, "deleted": True}
        assert status(admin, key) == 401
        assert "revoked" in error_of(queued.result(), 401)["message"]
        assert json.loads(cut.read().split(b"data: ")[-1])["error"]["code"] == "invalid_api_key"
        eventually(lambda: load() == (1, 0))
        assert not spared.is_closed
    assert id not in admin.get("/admin/keys").text
    ended = [record["stop_reason"] for record in servers[1].usage_records() if record["key_id"] == id]
    assert ended == ["cancelled"] * 2


def test_a_key_that_revokes_itself_is_answered_and_can_do_no_more(admin, other):
    path = f"/admin/tenants/deputy/keys/{key_id(hash_key('key-deputy'))}"
    answer_of(admin.delete(path, headers=bearer("deputy")))
    assert error_of(other.post("/admin/tenants/deputy/keys", headers=bearer("deputy")), 401)


def test_changes_at_once_keep_the_limit_and_leave_no_gap_in_the_trail(admin, other, monkeypatch):
    monkeypatch.setattr(changes, "MAX_KEYS_PER_TENANT", 10)
    answer_of(admin.put("/admin/tenants/busy", json={}))
    with ThreadPoolExecutor(8) as pool:
        made = pool.map(
            lambda client: client.post("/admin/tenants/busy/keys").status_code, [admin, other] * 8
        )
    assert sorted(made) == [200] * 10 + [400] * 6
    assert len(other.get("/admin/tenants/busy/keys").json()["data"]) == 10
    ids = [event["id"] for event in admin.get("/admin/audit").json()["data"]]
    assert ids == list(range(len(ids), 0, -1))


def test_the_command_lists_and_revokes_keys(servers, admin, capsys):
    def keys(*arguments, key="key-root"):
        return main(["keys", *arguments, "--url", servers[0].url, "--api-key", key]), *capsys.readouterr()

    answer_of(admin.put("/admin/tenants/typed", json={}))
    id, _ = new_key(admin, "typed", name="ci", tokens_per_day=5, models=["tiny"])
    _, by_secret = new_key(admin, "typed")
    row = [id, "typed", "ci", "database", "-", "tokens_per_day=5", "models=[tiny]"]
    assert keys("list", "typed")[1].splitlines()[1].split() == row
    assert keys("revoke", id) == (0, f"Revoked {id} of typed.\n", "")
    assert keys("revoke", by_secret["authorization"].split()[1])[0] == 0
    assert status(admin, by_secret) == 401
    assert "typed" not in {key["tenant"] for key in json.loads(keys("list", "--format", "json")[1])["data"]}
    assert "no such key" in keys("revoke", id)[2]
    assert "manage" in keys("list", key="key-ops")[2]


def test_schemathesis_finds_no_fault(servers):
    schema = schemathesis.openapi.from_url(f"{servers[0].url}/openapi.json", headers=bearer("root"))
    for route in ADMIN_ROUTES:
        for mode in list(GenerationMode) if route.request else [GenerationMode.POSITIVE]:

            @settings(max_examples=8 if route.request else 2, phases=[Phase.generate])
            @given(schema[route.path][route.method].as_strategy(generation_mode=mode))
            def send(case):
                if "tenant" in (case.path_parameters or ()):
                    case.path_parameters["tenant"] = "fuzzed"
                case.call_and_validate(checks=CHECKS, headers=bearer("root"), timeout=120)

            send()


@pytest.mark.parametrize("servers", ["postgresql"], indirect=True)
def test_known_keys_work_while_the_database_is_down(admin, postgres):
    _, key = new_key(admin, "filed")
    with postgres.down():
        assert error_of(admin.post("/admin/tenants/filed/keys"), 503)["code"] == "database_unavailable"
        assert status(admin, key) == 200
        assert "database does not answer" in answer_of(admin.get("/status"))["problems"][0]
        eventually(
            lambda: b"slotwise_budget_used{" not in admin.get("/metrics", headers=bearer("ops")).content
        )
    eventually(lambda: admin.post("/admin/tenants/filed/keys").is_success)
