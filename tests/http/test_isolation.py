"""What one client can take of an ingress: connections, memory and the time of its event loop."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import httpx
import pytest
from pydantic import BaseModel

from benchmarks.tenant_load import write_tenants
from model_runtime.errors import InvalidRequest
from serve_app.dialects import app
from serve_app.generation import deltas
from serve_app.http import acceptor, endpoint, parsing
from serve_app.http.body import MAX_BODY_BYTES, parse_json
from serve_app.http.connections import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED
from serve_app.http.routing import Routes, Upload
from tests.accounting.parts import bearer
from tests.api_fixtures import model_config, serving
from tests.api_support import ScriptedEngine, answer_of, error_of
from tests.local_server import eventually

CAP = 40
routes = Routes()


@routes.upload("/upload", Upload(BaseModel, max_bytes=2**30), dict)
async def upload(context, pieces):
    return {"bytes": sum([len(piece) async for piece in pieces])}


@routes.get("/endless", None, media_types=("text/plain",))
async def endless(context):
    async def pieces():
        while True:
            yield bytes(2**20)

    await context.response.send_pieces(pieces(), "text/plain")


@contextlib.contextmanager
def running(tiny_folder, folder, **options):
    tenants = write_tenants(folder / "tenants.yaml", {"a": {}, "b": {}, "few": {"requests_per_minute": 1}})
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(app, "ROUTES", Routes([*app.ROUTES, *routes]))
            engines = {"tiny": ScriptedEngine()}
            model = model_config(tiny_folder, "tiny")
            server = stack.enter_context(serving(model, engines=engines, tenants=tenants, **options))
        state = server.app.state.shared
        server.memory, server.host_time, server.engine = (
            state.memory,
            state.workers.host_time,
            engines["tiny"],
        )
        yield server


@pytest.fixture(scope="module")
def patient(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patient")
    with running(tiny_folder, folder, max_connections=CAP, client_timeout=600) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(tiny_folder, tmp_path_factory):
    with running(tiny_folder, tmp_path_factory.mktemp("impatient"), client_timeout=1) as server:
        yield server


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def open_and_send(server, data):
            address = "127.0.0.1", server.client.base_url.port
            connection = stack.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(data)
            return connection

        yield open_and_send


def head(tenant, length, path="/completion", method="POST"):
    lines = f"{method} {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key-{tenant}\r\n"
    return f"{lines}Content-Length: {length}\r\n\r\n".encode()


def until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(65536):
            received += piece
    return received


def complete(server, tenant, padding=0):
    body = b'{"prompt": "x"}'.ljust(padding)
    return httpx.post(f"{server.url}/completion", content=body, headers=bearer(tenant), timeout=60)


def test_connections_without_a_key_give_way_to_tenants(patient, connect):
    begun = connect(patient, head("a", 15) + b'{"prompt": ')
    answer_of(complete(patient, "a"))
    strangers = [connect(patient, b"POST /completion HTTP/1.1\r\n") for _ in range(3 * CAP)]
    answer_of(complete(patient, "b"))
    assert [until_closed(connection) for connection in strangers[: 2 * CAP]] == [b""] * 2 * CAP
    begun.sendall(b'"x"}')
    assert begun.recv(12) == b"HTTP/1.1 200"


def test_one_tenants_open_requests_leave_connections_for_another(patient, connect):
    for _ in range(CAP * 3 // 4):
        connect(patient, head("a", 9))
    refused = eventually(lambda: (response := complete(patient, "a")).status_code == 429 and response)
    assert error_of(refused, 429)["code"] == "too_many_open_requests"
    answer_of(complete(patient, "b"))


def test_a_hang_up_before_any_answer_is_charged_and_an_answered_request_is_not(patient, connect, monkeypatch):
    answer_of(complete(patient, "a"))
    charged = []
    monkeypatch.setattr(patient.host_time, "charge", lambda *charge: charged.append(charge))
    answer_of(complete(patient, "b"))
    assert (1, endpoint._UNSERVED_S) not in [charge[1:] for charge in charged]

    monkeypatch.setattr(patient.engine, "finish", None)
    connection = connect(patient, head("b", 15) + b'{"prompt": "x"}')
    eventually(lambda: patient.engine.open)
    connection.close()
    eventually(lambda: ("b", 1, endpoint._UNSERVED_S) in charged)


def test_each_prompt_past_the_first_few_is_charged(patient, monkeypatch):
    charged = []
    monkeypatch.setattr(patient.host_time, "charge", lambda *charge: charged.append(charge))
    body = {"prompt": ["x"] * (deltas.PROMPTS_AT_ONCE + 3)}
    answer_of(patient.client.post("/v1/completions", json=body, headers=bearer("a")))
    assert charged.count(("a", 1, deltas.PROMPT_S)) == 3


def test_new_connections_of_a_tenant_over_its_share_wait_alone_and_the_oldest_give_way(
    patient, connect, monkeypatch
):
    over_share, seen = {"a"}, []
    monkeypatch.setattr(acceptor, "MAX_PAUSE_S", 600)
    monkeypatch.setattr(patient.host_time, "wait_s", lambda tenant: 1.0 * (tenant in over_share))
    monkeypatch.setattr(
        patient.host_time, "active", lambda tenant: seen.append(tenant) or contextlib.nullcontext()
    )
    *older, last = [connect(patient, head("a", 15) + b'{"prompt": "x"}') for _ in range(CAP + 100)]
    answer_of(complete(patient, "b"))
    assert seen == ["b"]
    status, _, body = until_closed(older[0]).partition(b"\r\n\r\n")
    assert (status[:12], json.loads(body)["error"]["code"]) == (b"HTTP/1.1 429", "too_many_open_requests")

    for connection in older:
        connection.close()
    time.sleep(2 * acceptor._RETRY_S)
    over_share.clear()
    assert last.recv(12) == b"HTTP/1.1 200"
    assert seen == ["b", "a"]  # those that hung up while they waited cost no request


@pytest.mark.parametrize(
    "data",
    [
        b"GET /livez HTTP/1.1\r\n" + b"a:b\r\n" * (MAX_HEADERS + 2),
        b"GET /livez HTTP/1.1\r\na:" + b"b" * MAX_HEAD_BYTES,
        b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n" * (MAX_PIPELINED + 2),
        head("a", 0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") + b"1\r\n \r\n" * 5000,
    ],
    ids=["many-headers", "long-header", "pipelining", "tiny-chunks"],
)
def test_costly_framing_closes_the_connection(patient, connect, data):
    assert until_closed(connect(patient, data))[:12] in (b"", b"HTTP/1.1 400")


def test_a_large_body_is_not_awaited_without_a_key_or_over_the_quota(patient, connect):
    answer_of(complete(patient, "few"))
    assert connect(patient, head("few", MAX_BODY_BYTES)).recv(12) == b"HTTP/1.1 429"
    assert connect(patient, head("nobody", MAX_BODY_BYTES)).recv(12) == b"HTTP/1.1 401"
    # A client that reads only once it has sent everything sees the refusal too.
    assert error_of(complete(patient, "few", MAX_BODY_BYTES), 429)["code"] == "rate_limit_exceeded"


@pytest.mark.parametrize(
    ("path", "pool"), [("/completion", "raw"), ("/tokenize", "raw"), ("/upload", "transfers")]
)
def test_unfinished_bodies_take_only_their_tenants_share_and_give_it_back(patient, connect, path, pool):
    pool = getattr(patient.memory, pool)
    share = 4 * MAX_BODY_BYTES if pool is patient.memory.raw else 4
    connections = [connect(patient, head("a", MAX_BODY_BYTES, path)) for _ in range(12)]
    eventually(lambda: pool.held["a"] >= share)
    body = b'{"prompt": "x", "content": "x"}'.ljust(MAX_BODY_BYTES)
    answer_of(patient.client.post(path, content=body, headers=bearer("b")))
    assert pool.held["a"] == share
    for connection in connections:
        connection.close()
    eventually(lambda: not pool.held and not patient.memory.parsed.held)


def test_a_response_counts_as_memory_until_it_is_read(patient, connect):
    body = json.dumps({"content": [99] * 500_000, "with_pieces": True}).encode()
    connection = connect(patient, head("a", len(body), "/tokenize") + body)
    eventually(lambda: patient.memory.responses.held["a"] > 8 * 2**20)
    connection.close()
    eventually(lambda: not patient.memory.responses.held)


def test_clients_that_stall_are_disconnected(impatient, connect):
    silent, in_headers = connect(impatient, b""), connect(impatient, b"POST /completion HTTP/1.1\r\n")
    in_body, in_upload = connect(impatient, head("a", 9)), connect(impatient, head("b", 9, "/upload"))
    connect(impatient, head("a", 0, "/endless", "GET"))
    eventually(lambda: impatient.memory.transfers.held["a"])
    assert until_closed(silent) == until_closed(in_headers) == b""
    assert until_closed(in_body)[:12] == until_closed(in_upload)[:12] == b"HTTP/1.1 408"
    eventually(lambda: not impatient.memory.transfers.held)


def test_a_body_that_trickles_is_refused(impatient, connect):
    connection = connect(impatient, head("a", 60_000))
    connection.settimeout(0.05)

    def answer():
        with contextlib.suppress(TimeoutError):
            return connection.recv(12)
        connection.sendall(b" ")

    assert eventually(answer) == b"HTTP/1.1 408"


def test_the_cap_leaves_room_under_the_limit_on_open_files():
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (512, 1024))\n"
        "from serve_app.http.connections import Connections, allow_open_files\n"
        "allow_open_files(4096); print(Connections(4096, 1).cap)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "768\n"


def test_bulky_json_is_parsed_in_another_process_to_the_same_value(monkeypatch):
    monkeypatch.setattr(parsing, "from_json", None)  # which a child process does not inherit
    value = {f"é{n}": [n / 7, None, {"😀": 10**30}] for n in range(30_000)}
    text = json.dumps(value).encode()
    assert parse_json(text) == value
    with pytest.raises(InvalidRequest, match="not valid JSON: EOF"):
        parse_json(text[:-1])
