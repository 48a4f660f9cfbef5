"""GET /v1/usage and `slotwise usage`, on a server with a database."""

import csv
import io
import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import httpx
import pytest

from serve_app.cli import main
from serve_app.config.server import ModelConfig, ServerConfig
from tests.accounting.parts import bearer, tenants_text
from tests.api_support import WAYS, answer_of, error_of, post
from tests.local_server import eventually, local_server
from tests.release.models import write_models
from tests.store.records import store, stored, usage
from tests.tiny_models import write_tiny_model

FORMULAS = ["=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", " =1", "a;=1", 'a;"=1', "a\n=1", "\uff1d1"]
PLAIN = ['a,"b"', "ann-b@example.com", "李", "\x1b[2J"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny = write_tiny_model(folder / "tiny", tokenizer=True)
    write_models(folder)
    price = "prompt=0.1,cached=0.01,output=0.3"
    return [
        ModelConfig(model=str(tiny), aliases=["tiny"], kernels="reference", kv_tokens=4096, price=price),
        ModelConfig(model=str(folder / "encoder"), aliases=["embedder"], price="prompt=7"),
    ]


@contextmanager
def serving(models, folder, database):
    (folder / "tenants.yaml").write_text(tenants_text(acme={}, zeta={}, ops={"admin": True}))
    config = ServerConfig(models=models, tenants=folder / "tenants.yaml", database=database)
    with local_server(config) as server, httpx.Client(base_url=server.url, timeout=120) as server.client:
        yield server


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    """Holds records of February 2020, whose days have passed the retention, and one from now."""
    folder = tmp_path_factory.mktemp("server")
    with serving(models[1:], folder, f"sqlite:///{folder}/db") as running:
        leap_day = datetime(2020, 2, 29, 23, 59, 59, tzinfo=UTC)
        store(
            running.database,
            usage("now", prompt_tokens=1, cached_tokens=2, output_tokens=3, device_seconds=0.5),
            usage("first", time=leap_day.replace(day=1), cost=Decimal("0.1"), key_id="k1"),
            usage("last", time=leap_day, cost=Decimal("0.2"), output_tokens=1234),
            usage("other", time=leap_day, tenant="zeta", model="big", cost=Decimal("1e-12")),
            usage("next", time=leap_day + timedelta(seconds=1)),
            *(
                usage(f"u{n}", time=leap_day.replace(year=2016), user=u)
                for n, u in enumerate(FORMULAS + PLAIN)
            ),
        )
        yield running


def get(server, query="", tenant="acme"):
    return server.client.get(f"/v1/usage?{query}", headers=bearer(tenant))


def rows(server, query="", tenant="acme"):
    return get(server, query, tenant).raise_for_status().json()["data"]


def test_every_route_is_stored_with_its_cost_user_and_key(models, tmp_path, database_url):
    with serving(models, tmp_path, database_url) as server:
        server.client.headers.update(bearer("acme") | {"x-request-id": "mine-1"})
        responses = [post(server.client, *way, max_tokens=3, ignore_eos=True, user="ann") for way in WAYS]
        embed = {"model": "embedder", "input": "one", "user": "ann"}
        responses.append(server.client.post("/v1/embeddings", json=embed))
        assert responses[-1].json()["slotwise"]["ignored"] == []
        eventually(lambda: len(stored(server.database)) == len(responses))

        found, logged = stored(server.database), server.usage_records()
        assert found.keys() == {response.headers["x-request-id"] for response in responses}
        assert {(each.user, each.client_request_id) for each in found.values()} == {("ann", "mine-1")}
        assert all(each.device_seconds > 0 for each in found.values())
        embedder, tiny = rows(server, "group_by=model,key,user")
        assert (tiny["requests"], tiny["user"], tiny["key"]) == (len(WAYS), "ann", logged[0]["key_id"])
        assert tiny["key"]
        prompt, cached, output = tiny["tokens"].values()
        assert (cached > 0, output) == (True, 3 * len(WAYS))
        assert Decimal(tiny["cost"]) == Decimal(10 * prompt + cached + 30 * output) / 10**8
        assert Decimal(embedder["cost"]) == Decimal(7 * responses[-1].json()["usage"]["total_tokens"]) / 10**6
        assert sum(Decimal(r["cost"]) for r in logged) == Decimal(tiny["cost"]) + Decimal(embedder["cost"])

        odd = [
            ("a\0b", "a\ufffdb"),
            ("\U0001f600" * 5000, "\U0001f600" * 256),
            (7, "7"),
            ("", None),
            (None, None),
        ]
        for sent, kept in odd:
            response = server.client.post("/v1/embeddings", json=embed | {"user": sent})
            answer_of(response)
            request_id = response.headers["x-request-id"]
            assert eventually(lambda name=request_id: stored(server.database).get(name)).user == kept

    dearer = ModelConfig(model=models[1].model, aliases=["embedder"], price="prompt=1000")
    with serving([dearer], tmp_path, database_url) as server:
        assert rows(server, "group_by=model,key,user&model=tiny") == [tiny]
        assert embedder in rows(server, "group_by=model,key,user")


def test_the_default_is_this_month_by_tenant(server):
    report = get(server).json()
    tokens = {"prompt": 1, "cached": 2, "output": 3}
    assert report["from"] == f"{datetime.now(UTC):%Y-%m}-01T00:00:00Z"
    assert report["data"] == [
        {"tenant": "acme", "requests": 1, "tokens": tokens, "cost": "0", "device_seconds": 0.5}
    ]


def test_a_tenant_sees_its_own_and_an_admin_all(server):
    def costs(query, tenant):
        return {row["tenant"]: row["cost"] for row in rows(server, f"to=2020-02&{query}", tenant)}

    assert costs("", "acme") == costs("tenant=acme", "acme") == costs("tenant=acme", "ops") == {"acme": "0.3"}
    assert costs("", "ops") == {"acme": "0.3", "zeta": "0.000000000001"}
    assert costs("model=big", "acme") == costs("tenant=%00", "ops") == {}
    assert [row["requests"] for row in rows(server, "to=2020-02&group_by=", "acme")] == [2]
    assert error_of(get(server, "tenant=zeta"), 403)["param"] == "tenant"
    assert get(server, tenant="nobody").status_code == 401


@pytest.mark.parametrize(
    ("query", "days"),
    [
        ("from=2020-02&to=2020-02", ["2020-02-01", "2020-02-29"]),
        ("from=2020-02-29&to=2020-02-29", ["2020-02-29"]),
        ("from=20200202&to=2020-03-01", ["2020-02-29", "2020-03-01"]),
        ("from=1580515200&to=2020-03-01T00:00:00Z", ["2020-02-01", "2020-02-29"]),
        ("from=&to=2020-03-01T02:00:00+02:00", ["2020-02-01", "2020-02-29"]),
        ("from=2999-01", []),
    ],
)
def test_periods(server, query, days):
    assert [row["day"] for row in rows(server, f"{query}&group_by=day")] == days


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ("from=yesterday", "from"),
        ("to=2020-02-30", "to"),
        ("to=9999-12-31", "to"),
        (f"from={'9' * 400}", "from"),
        ("from=2020-03&to=2020-01", "to"),
        ("from=2020-02-01T12:00:00Z", "from"),
        ("group_by=tenant,colour", "group_by"),
        ("format=xlsx", "format"),
    ],
)
def test_a_bad_query_names_its_parameter(server, query, param):
    assert error_of(get(server, query))["param"] == param


def test_a_report_of_too_many_rows_is_refused_rather_than_cut(server, monkeypatch):
    monkeypatch.setattr("serve_app.accounting.usage_reports.MAX_ROWS", 2)
    assert len(rows(server, "to=2020-02&group_by=day")) == 2
    assert error_of(get(server, "from=2020-02&group_by=day"))["code"] == "report_too_large"


def test_csv_keeps_a_users_text_from_becoming_a_formula(server):
    response = get(server, "to=2016-02&group_by=user&format=csv")
    header, *table = csv.reader(io.StringIO(response.text, newline=""))

    assert response.headers["content-type"] == "text/csv; charset=utf-8"
    assert ",".join(header) == "user,requests,prompt_tokens,cached_tokens,output_tokens,cost,device_seconds"
    users = {row[0].replace("'", ""): row[0] for row in table}
    assert sorted(users) == sorted(FORMULAS + PLAIN)
    assert all(users[name] == name for name in PLAIN)
    for name in FORMULAS:
        for cell in users[name].replace(";", "\n").replace("\t", "\n").splitlines():
            assert cell.lstrip(' "')[:1] not in [*"=+-@\uff1d"]


def test_the_command_prints_a_table_csv_or_json(server, capsys):
    def run(*flags, key="key-ops"):
        status = main(["usage", "--url", server.url, "--api-key", key, *flags])
        return status, "".join(capsys.readouterr())

    assert run("--to", "2020-02") == (
        0,
        "From 2020-02-01T00:00:00Z until 2020-03-01T00:00:00Z\n"
        "tenant   model  requests  prompt  cached  output            cost  device_seconds\n"
        "acme     chat          2       0       0   1,234  0.300000000000           0.000\n"
        "zeta     big           1       0       0       0  0.000000000001           0.000\n"
        "(total)                3       0       0   1,234  0.300000000001           0.000\n",
    )
    assert "\\x1b[2J" in run("--to", "2016-02", "--group-by", "user")[1]
    assert run("--format", "csv", "--group-by", "key")[1] == get(server, "format=csv&group_by=key").text
    assert json.loads(run("--format", "json", "--group-by", "tenant")[1]) == get(server).json()
    assert run("--to", "2019-01")[1].endswith("No requests.\n")
    status, message = run("--from", "soon")
    assert (status, message[:17]) == (1, "slotwise: `from` ")
    assert run(key="wrong")[0] == 1


def test_without_a_database_or_its_answer_only_the_report_fails(models, tmp_path, postgres):
    embed = {"json": {"input": "one"}, "headers": bearer("acme")}
    with serving(models[1:], tmp_path, None) as server:
        assert error_of(get(server), 404)["code"] == "no_database"
        answer_of(server.client.post("/v1/embeddings", **embed))
    with serving(models[1:], tmp_path, postgres.new_database()) as server:
        with postgres.down():
            error = error_of(get(server), 503)
            answer_of(server.client.post("/v1/embeddings", **embed))
        assert (error["code"], "postgres" in error["message"]) == ("database_unavailable", False)
        assert eventually(lambda: rows(server))[0]["requests"] == 1
