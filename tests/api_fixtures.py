"""Servers on tiny models, for tests/http, tests/dialects and tests/generation."""

import contextlib
import json

import httpx
import pytest

from serve_app.config.server import ModelConfig, ServerConfig
from serve_app.tenants.keys import hash_key
from tests.api_support import ScriptedEngine, write_thinking_model
from tests.local_server import eventually, local_server
from tests.tiny_models import write_tiny_model


@pytest.fixture(scope="package")
def tiny_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), tokenizer=True)


@pytest.fixture(scope="package")
def thinking_folder(tmp_path_factory):
    return write_thinking_model(tmp_path_factory.mktemp("thinker"))


def model_config(folder, name, **options):
    options = {"kernels": "cpu", "threads": 1, "kv_tokens": 16384, "stream_interval_ms": 0} | options
    return ModelConfig(model=str(folder), aliases=(name,), **options)


def write_tenants(folder, **tenants):
    """A tenants file in which the tenant `a` has the key `key-a`."""
    entries = {name: {"keys": [hash_key(f"key-{name}")], **limits} for name, limits in tenants.items()}
    (folder / "tenants.yaml").write_text(json.dumps({"tenants": entries}))
    return folder / "tenants.yaml"


@contextlib.contextmanager
def serving(*models, engines=None, **options):
    """A server that is ready, with an HTTP client as its `.client`."""
    with (
        local_server(ServerConfig(models=list(models), **options), engines=engines) as server,
        httpx.Client(base_url=server.url, timeout=120) as server.client,
    ):
        eventually(lambda: server.client.get("/health").status_code == 200)
        yield server


@pytest.fixture(scope="package")
def server(tiny_folder, thinking_folder):
    """Real engines for `tiny` and `thinker`, and a scripted one."""
    models = (
        model_config(tiny_folder, "tiny", n_predict=48),
        model_config(thinking_folder, "thinker", n_predict=160),
        model_config(thinking_folder, "scripted"),
    )
    with serving(*models, engines={"scripted": ScriptedEngine()}) as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    return server.client


@pytest.fixture
def scripted(server):
    engine = server.engines["scripted"]
    engine.reset()
    return engine


@pytest.fixture
def submitted(server, monkeypatch):
    """The requests that reach the real engine of `tiny`."""
    engine, requests = server.engines["tiny"], []
    submit = engine.submit
    monkeypatch.setattr(
        engine, "submit", lambda request, sink: (requests.append(request), submit(request, sink))
    )
    return requests
