"""Embedded Ray: what it touches, and how it ends."""

import ipaddress
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import openai
import psutil
import pytest

from benchmarks.tenant_load import write_tenants
from model_runtime.startup.host import allowed_cores
from slotwise_kernels.cpu.cache_folder import cache_root
from tests.accounting.parts import bearer
from tests.cluster.levers import Stream
from tests.resources import ROOT, SMOL
from tests.servers import SLOTWISE, Server, is_alive, wait_until

ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def listeners(process):
    return [item.laddr for item in process.net_connections() if item.status == psutil.CONN_LISTEN]


def call_status(port, method, token=None):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        try:
            channel.unary_unary(method)(b"", metadata=metadata, timeout=60)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


@pytest.fixture(scope="class")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("strace") / "calls"


@pytest.fixture(scope="class")
def server(levers, trace, tmp_path_factory):
    # A model's first start, whatever ran before, since a later one loads no PyTorch. Kernels are shared.
    cache, kernels = tmp_path_factory.mktemp("cache"), cache_root() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (cache / "kernels").symlink_to(kernels.resolve())
    environment = levers.environment | {"SLOTWISE_CACHE_DIR": str(cache)}
    # -DD leaves the CLI as our child and strace out of its process group, so signals arrive as usual.
    strace = (
        "strace",
        "-DDf",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmmsg",
        "-o",
        trace,
    )
    # As llama-server's users type it.
    flags = ("-t", 16, "-m", SMOL, "-c", 6120, "--timeout", 30, "-ngl", 65)
    with Server(*flags, command=(*strace, *SLOTWISE), env=environment) as server:
        yield server


class TestOneLife:
    """The tests run in order against one server, traced from its start; the last ones end it."""

    def test_the_official_client_chats_with_a_real_model(self, server):
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="no-key").chat.completions
        question = [{"role": "user", "content": "What is the capital of France?"}]
        request = {"model": "any.gguf", "messages": question, "temperature": 0, "max_tokens": 12}
        whole = chat.create(**request).choices[0].message.content
        chunks = chat.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        assert "Paris" in whole

    def test_the_start_shows_notices_progress_and_the_result(self, server):
        for expected in ("--timeout is ignored", "-ngl is ignored", f"{SMOL}: starting", "window of 6,120"):
            assert expected in server.log
        assert f"on {min(16, allowed_cores())} threads" in server.log
        assert f"Serving {SMOL} at {server.url}\n" in server.log

    def test_only_the_replica_loads_pytorch(self, server):
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        heavy = [each for each in processes if any("libtorch" in item.path for item in each.memory_maps())]
        assert heavy == server.replicas("model-")

    def test_it_listens_on_loopback_but_for_the_ports_that_ray_forces_and_those_need_the_token(self, server):
        replicas = [replica for name in ("ingress", "ledger", "model-") for replica in server.replicas(name)]
        token = psutil.Process(server.process.pid).children()[0].environ()["RAY_AUTH_TOKEN"]
        assert len(token) >= 32 and token not in server.log
        for process in [psutil.Process(server.process.pid), *server.descendants()]:
            exposed = [port for host, port in listeners(process) if not is_loopback(host)]
            assert len(exposed) == (process in replicas), process
            for port in exposed:
                method = "/ray.serve.ASGIService/HandleRequest"
                assert call_status(port, method) == grpc.StatusCode.UNAUTHENTICATED
            if process.name() == "gcs_server":
                ((_, port),) = listeners(process)
                method = "/ray.rpc.NodeInfoGcsService/GetClusterId"
                assert call_status(port, method, "guess") == grpc.StatusCode.UNAUTHENTICATED
                assert call_status(port, method, token) == grpc.StatusCode.OK

    def test_ctrl_c_ends_everything_and_records_the_request_that_it_cut(self, server, levers):
        processes = server.descendants()
        folder = Path(re.search(r"--log_dir=(\S+)/session", " ".join(processes[0].cmdline()))[1])
        with levers.holding():
            stream = Stream(server.client).begun()
            started = time.monotonic()
            assert server.stop(signal.SIGINT) == 0
        assert time.monotonic() - started < 10  # a sum of time-outs, which a slow machine does not stretch
        assert not any(map(is_alive, processes)) and not folder.exists()
        assert (
            server.usage_records()[-1].items()
            >= {"request_id": stream.id, "stop_reason": "cancelled"}.items()
        )
        # strace shares the log, and complains there if a process ends just as it is being stopped.
        lines = [line for line in server.log.splitlines() if not line.startswith("strace: ")]
        assert lines[-1].startswith("{")  # no last words from Ray

    def test_it_contacted_nothing_outside(self, server, trace):
        server.stop()
        calls = trace.read_text()
        addresses = {ipv4 or ipv6 for ipv4, ipv6 in ADDRESS.findall(calls)}
        assert addresses and all(map(is_loopback, addresses)), addresses
        assert "htons(53)" not in calls  # a resolver on loopback would pass a query on

    def test_the_port_is_usable_at_once_and_a_killed_cli_leaves_no_orphans(self, server, tiny):
        server.stop()
        with Server(tiny, "-c", 0, "--verbose", port=server.port) as successor:
            processes = successor.descendants()
            logs = Path(re.search(r"Ray's logs are in (\S+),", successor.log)[1])
            assert (logs / "raylet.out").exists()
            successor.process.kill()
            wait_until(lambda: not any(map(is_alive, processes)), "Ray to end", timeout_s=30)
        shutil.rmtree(logs.parent.parent)


def failure_of(*arguments):
    """The one line that a start ends with, after its progress."""
    server = Server(*arguments, env={"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""})
    try:
        assert server.process.wait(600) == 1
        database, *progress, line = server.log.splitlines()
        assert "The database is sqlite:" in database
        assert all(re.fullmatch(r"\S+: [a-z ]+(, \d+%)?", each) for each in progress), progress
        return line
    finally:
        server.close()


def test_gpu_kernels_without_a_gpu_stop_the_start(tiny):
    assert re.fullmatch(
        r"slotwise: tiny: --kernels gpu needs an NVIDIA GPU.*", failure_of(tiny, "--kernels", "gpu")
    )


@pytest.mark.slow
def test_a_model_whose_weights_cannot_be_loaded_is_shown_as_failed(tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "broken")  # its tokenizer loads, so only its replica fails
    (broken / "model.safetensors").write_bytes(b"cut short")
    models = [{"model": str(path), "aliases": [path.name], "threads": 1} for path in (tiny, broken)]
    (config := tmp_path / "config.yaml").write_text(json.dumps({"models": models}))
    tenants = write_tenants(tmp_path / "tenants.yaml", {"user": {}})
    with Server("--config", config, "--tenants", tenants, key="key-ops") as server:
        (failed,) = wait_until(lambda: server.client.get("/status").json()["failed_models"], "the failure")
        assert failed["model"] == "broken" and "safetensors" in failed["reason"]
        for tenant in ("ops", "user"):
            server.client.headers.update(bearer(tenant))
            listing = server.client.get("/v1/models")
            assert [entry["status"] for entry in listing.json()["data"]] == ["available", "failed"]
            body = {"prompt": "a", "max_tokens": 1}
            refusal = server.client.post("/v1/completions", json=body | {"model": "broken"})
            assert (refusal.status_code, refusal.headers["x-should-retry"]) == (503, "false")
            assert {"safetensors" in each.text for each in (listing, refusal)} == {tenant == "ops"}
            assert server.client.post("/v1/completions", json=body).status_code == 200


@pytest.mark.slow
def test_too_little_memory_stops_the_start(tiny):
    assert failure_of(tiny, "--kv-tokens", 10**11).startswith("slotwise: tiny: Too little memory")


@pytest.mark.slow
def test_sigterm_during_the_start_ends_everything(tiny):
    server = Server(tiny)
    try:
        wait_until(lambda: "tiny: starting" in server.log, "the replica to start")
        processes = server.descendants()
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert not any(map(is_alive, processes))
    finally:
        server.close()


@pytest.mark.slow
def test_a_model_scales_to_zero_and_back(tiny):
    with Server(tiny, "--replicas", "0:1", "--downscale-delay", 1) as server:
        expected = Stream(server.client, seed=3).finished()
        wait_until(lambda: not server.replicas("model-tiny"), "the replica to go")
        assert server.healthy() and server.metric("replicas") == 0
        woken = Stream(server.client, seed=3).finished()
        assert woken.text() == expected.text() and woken.details["replica"] != expected.details["replica"]


@pytest.mark.slow
def test_embeddings_and_self_extend_are_served_side_by_side(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"models: [{SMOL}, {{model: sentence-transformers/all-MiniLM-L6-v2, alias: embed}}]")
    with Server("--config", config, "-c", 8192, "--grp-attn-n", 4, "--grp-attn-w", 2048) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        cat, kitten, tax = client.embeddings.create(model="embed", input=["cat", "kitten", "tax law"]).data
        assert np.dot(cat.embedding, kitten.embedding) > np.dot(cat.embedding, tax.embedding) + 0.3
        answer = client.completions.create(
            model=SMOL, prompt="The capital of France is", temperature=0, max_tokens=3
        )
        assert "Paris" in answer.choices[0].text


@pytest.mark.slow
def test_it_serves_from_a_wheel_outside_the_checkout(tiny, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    installed = tmp_path / "installed"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        "--target",
        installed,
    ]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    options = {
        "command": [installed / "bin" / "slotwise"],
        "env": {"PYTHONPATH": str(installed), "PYTHONDONTWRITEBYTECODE": ""},
        "cwd": tmp_path,
    }
    with Server(tiny, "--kernels", "reference", **options) as server:
        Stream(server.client).finished()
        assert "<html" in server.client.get("/").text
    # Byte code beside the sources shows which copy the driver, the ingress and the replica imported.
    for module in ("serve_app/cli/serve", "serve_app/http/app", "slotwise_kernels/reference/decoder"):
        path = installed / module
        assert list((path.parent / "__pycache__").glob(f"{path.name}.*.pyc")), module
