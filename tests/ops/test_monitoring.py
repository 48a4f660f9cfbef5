"""A real Prometheus, with the shipped config and rules, scrapes a server under load."""

import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from serve_app.config.server import ModelConfig, ServerConfig
from tests.local_server import eventually, local_server
from tests.ops.programs import run
from tests.ops.prometheus import DASHBOARDS, RULES, prometheus

GRAFANA_VARIABLES = {"$model": "chat", "$tenant": "app", "$__rate_interval": "5m", "$__range": "1h"}
PLAIN = {"prompt": "A prompt that is long enough to fill a few blocks of the cache. " * 3, "max_tokens": 16}
# One token, over and over, in a window that it soon fills.
LOOP = {"prompt": "Go", "n_ctx": 32, "max_tokens": 2000, "temperature": 0, "logit_bias": {"100": 99}}


@pytest.fixture(scope="module")
def server(tiny_model, secrets, tmp_path_factory):
    model = ModelConfig(
        model=str(tiny_model), aliases=["chat"], slots=2, kv_tokens=4096, threads=1, price="output=1"
    )
    tenants = yaml.safe_load(secrets.tenants.read_text())
    tenants["tenants"]["app"]["spend_per_month"] = 1000
    secrets.tenants.write_text(yaml.safe_dump(tenants))
    database = f"sqlite:///{tmp_path_factory.mktemp('state')}/slotwise.db"
    with local_server(ServerConfig(models=[model], tenants=secrets.tenants, database=database)) as running:
        yield running


@pytest.fixture(scope="module")
def complete(server, secrets):
    with httpx.Client(base_url=server.url, headers=secrets.headers("app"), timeout=120) as client:
        yield lambda body: client.post("/v1/completions", json=body)


@pytest.fixture(scope="module")
def scraper(server, secrets, complete, tmp_path_factory):
    config = yaml.safe_load(RULES.with_name("prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(RULES.with_name(name)) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["authorization"]["credentials_file"] = str(secrets.folder / "prometheus.key")
    job["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    done = threading.Event()

    def load():
        while not done.wait(0.25):
            assert complete(PLAIN).status_code == 200
            assert complete({**PLAIN, "top_p": 2}).status_code == 400

    with prometheus(tmp_path_factory.mktemp("prometheus"), config) as running, ThreadPoolExecutor() as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            eventually(lambda: running.values("rate(slotwise_requests_total[5m]) > 0"), timeout_s=120)
            yield running
        finally:
            done.set()
        for client in clients:
            client.result()


def firing(scraper) -> list[dict]:
    return [alert["labels"] for alert in scraper.get("alerts")["alerts"] if alert["state"] == "firing"]


def expand(query: str) -> str:
    return re.sub(r"\$\w+", lambda variable: GRAFANA_VARIABLES[variable[0]], query)


def test_a_shift_loop_fires_its_alert_and_no_other(scraper, complete):
    assert firing(scraper) == []

    assert complete(LOOP).json()["slotwise"]["stop_reason"] == "shift_loop"

    assert eventually(lambda: firing(scraper)) == [
        {"alertname": "SlotwiseShiftLoop", "model": "chat", "tenant": "app", "severity": "warning"}
    ]
    assert {rule["health"] for group in scraper.get("rules")["groups"] for rule in group["rules"]} == {"ok"}


@pytest.mark.parametrize("path", DASHBOARDS, ids=lambda path: path.stem)
def test_every_dashboard_query_returns_data(scraper, path):
    dashboard = json.loads(path.read_text())
    queries = [expand(target["expr"]) for panel in dashboard["panels"] for target in panel["targets"]]

    def without_data():
        return [query for query in queries if not any(map(math.isfinite, scraper.values(query)))]

    # A rate needs two scrapes of its series.
    eventually(lambda: scraper.values("rate(slotwise_rejected_requests_total[5m]) > 0"))
    eventually(lambda: scraper.values('rate(slotwise_tokens_total{kind="cached"}[5m]) > 0'))
    assert queries
    assert without_data() == []
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", expand(variable["query"])).groups()
        assert GRAFANA_VARIABLES[f"${label}"] in scraper.get(f"label/{label}/values", **{"match[]": series})


def test_promtool_passes_the_metrics(scraper, server, secrets):
    text = httpx.get(f"{server.url}/metrics", headers=secrets.headers("prometheus")).raise_for_status().text

    assert "slotwise_time_to_first_token_seconds_bucket{" in text
    assert run("promtool", "check", "metrics", input=text) == ""
