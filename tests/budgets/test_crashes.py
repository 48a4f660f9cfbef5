"""A budget is not overdrawn when processes are killed: replicas, the ledger, the ingress and PostgreSQL."""

import contextlib
import subprocess
import sys
import time

import pytest

from benchmarks.tenant_load import write_tenants
from serve_app.accounting.store import holds
from tests.budgets.spender import BUDGET, OUTPUT_TOKENS, PROMPT_TOKENS, STREAMS
from tests.cluster.levers import Levers, Stream, completion
from tests.resources import ROOT
from tests.servers import PATIENCE_S, Server, Service, wait_until


def test_killed_replicas_never_overdraw_and_lose_only_what_they_held(
    database, database_url, tmp_path, request
):
    work, replicas, kills = tmp_path / "work", [], 2
    work.touch()

    def start():
        command = [sys.executable, "-m", "tests.budgets.spender", database_url, work]
        replicas.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT)))
        stack.callback(replicas[-1].kill)

    def wait_for_work(tokens):
        goal = work.stat().st_size + tokens
        wait_until(
            lambda: work.stat().st_size >= goal or replicas[-1].poll() is not None, "work", interval_s=0.01
        )

    with contextlib.ExitStack() as stack:
        for _ in range(kills):
            start()
            wait_for_work(1400)
            replicas[-1].kill()
        start()
        start()
        wait_for_work(500)
        if database_url.startswith("postgresql"):
            with request.getfixturevalue("postgres").down():
                pass
        assert [replica.wait(PATIENCE_S) for replica in replicas] == [-9] * kills + [0, 0]

    with database.transaction(write=False) as connection:
        counted = holds.spent(connection, {BUDGET}, time.time() + 60)[BUDGET]
    done = work.stat().st_size
    assert done <= counted <= BUDGET.limit
    assert counted >= BUDGET.limit - 2 * STREAMS * PROMPT_TOKENS
    assert counted - done <= (kills + 2) * STREAMS * (PROMPT_TOKENS + OUTPUT_TOKENS)


@pytest.mark.slow
def test_budgets_debts_and_revocations_outlast_each_process_on_ray(database_url, tiny_folder, tmp_path):
    levers, tenants = Levers(tmp_path), write_tenants(tmp_path / "t.yaml", {"root": {"manage": True}})
    flags = ("--threads", 1, "--kernels", "reference", "--tenants", tenants, "--database", database_url)
    with Server(tiny_folder, *flags, key="key-root", env=levers.environment) as server:

        def tenant(name, **settings):
            server.client.put(f"/admin/tenants/{name}", json=settings).raise_for_status()
            made = server.client.post(f"/admin/tenants/{name}/keys").json()
            return made["id"], Service(server.port, key=made["key"]).client

        def refusal(client):
            return client.post("/v1/completions", json=completion(prompt=[9])).json()["error"]["code"]

        (_, acme), (_, debtor) = tenant("acme", tokens_per_day=600), tenant("debtor", tokens_per_minute=1)
        debtor.post("/v1/completions", json=completion()).raise_for_status()
        leaked_id, leaked = tenant("leaked")
        with levers.holding():
            cut = Stream(leaked).begun()
            server.client.delete(f"/admin/tenants/leaked/keys/{leaked_id}").raise_for_status()
            cut.join(PATIENCE_S)
            assert cut.events[-1]["error"]["code"] == "invalid_api_key"
            wait_until(
                lambda: "cancelled" in [each["stop_reason"] for each in server.usage_records()], "its end"
            )

            streams = [Stream(acme, prompt=[10 + index] * 5, max_tokens=5000).begun() for index in range(3)]
            server.replicas("model")[0].kill()
        assert [stream.finished().details["stop_reason"] for stream in streams] == ["budget"] * 3
        while (response := acme.post("/v1/completions", json=completion(prompt=[9]))).is_success:
            pass  # an answer may have ended while the others still held some
        assert response.json()["error"]["code"] == "insufficient_quota"

        def billed():
            (row,) = acme.get("/v1/usage").json()["data"] or [{"tokens": {"prompt": 0, "output": 0}}]
            return row["tokens"]["prompt"] + row["tokens"]["output"]

        wait_until(lambda: billed() >= 599, "the records to be stored")
        records = [record for record in server.usage_records() if record["tenant"] == "acme"]
        assert [record["failovers"] for record in records[:3]] == [1, 1, 1]
        assert sum(each["tokens"]["prompt"] + each["tokens"]["output"] for each in records) == billed() <= 600

        old = [*server.replicas("ledger"), *server.replicas("ingress")]
        for process in old:
            process.kill()
        wait_until(lambda: set(server.replicas("ingress")) - set(old) and server.healthy(), "a new ingress")
        wait_until(lambda: server.client.get("/status").is_success, "a new ledger")
        codes = [refusal(client) for client in (acme, debtor, leaked)]
        assert codes == ["insufficient_quota", "rate_limit_exceeded", "invalid_api_key"]
        assert "Traceback" not in server.log
