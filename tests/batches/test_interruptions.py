"""Batches that are cancelled, expire, lose their key, their process or their database."""

import asyncio
import contextlib

import openai
import pytest
from sqlalchemy import update

from benchmarks.tenant_load import write_tenants
from model_runtime.errors import Overloaded
from model_runtime.request import Finish
from serve_app.accounting.buckets import Quota
from serve_app.accounting.store.batch_tables import batches
from serve_app.batches import results, store
from serve_app.batches.files import FileStore
from serve_app.batches.pace import Pace
from serve_app.batches.rows import now
from serve_app.batches.store import BatchStore, LeaseLost
from tests.api_fixtures import model_config, serving
from tests.api_support import ScriptedEngine
from tests.batches.parts import COMPLETIONS, client_of, codes, finish, ids, line, start
from tests.local_server import eventually

LINES = [line(n) for n in range(40)]
ALL = [str(n) for n in range(40)]
TENANTS = {"ann": {}, "bob": {}, "small": {"file_storage_mb": 1}}


@pytest.fixture
def engine():
    """It answers a request only when told to."""
    scripted = ScriptedEngine()
    scripted.finish = None
    return scripted


@pytest.fixture
def serve(tiny_folder, tmp_path, engine):
    tenants = write_tenants(tmp_path / "tenants.yaml", TENANTS)
    return lambda url: serving(
        model_config(tiny_folder, "tiny"), engines={"tiny": engine}, tenants=tenants, database=url
    )


@pytest.fixture
def server(serve, database_url):
    with serve(database_url) as running:
        yield running


def answer_some(engine, client, batch, count):
    eventually(lambda: len(engine.open) >= count)
    for request_id in list(engine.open)[:count]:
        engine.end(request_id, Finish(reason="eos"))
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed == count)


def answer_all(engine):
    engine.finish = Finish(reason="eos")
    for request_id in list(engine.open):
        engine.end(request_id, engine.finish)


def test_cancelling_keeps_the_answers_and_frees_the_model_and_the_file(server, engine):
    client = client_of(server, "ann")
    running, waiting = start(client, LINES), start(client, LINES)
    answer_some(engine, client, running, 3)
    assert client.batches.retrieve(waiting.id).status == "validating"
    with pytest.raises(openai.ConflictError, match="Cancel it first"):
        client.files.delete(running.input_file_id)
    for batch, answered in ((waiting, 0), (running, 3)):
        assert client.batches.cancel(batch.id).status == "cancelling"
        ended, output, errors = finish(client, batch)
        assert (ended.status, len(output), set(codes(errors))) == ("cancelled", answered, {"batch_cancelled"})
        assert client.batches.cancel(batch.id) == ended
    eventually(lambda: not engine.open)
    assert client.files.delete(running.input_file_id).deleted


def test_a_batch_expires_with_the_answers_that_it_has(server, engine):
    client = client_of(server, "ann")
    batch = start(client, LINES)
    answer_some(engine, client, batch, 2)
    with server.database.transaction(write=True) as connection:
        connection.execute(update(batches).values(expires_at=now()))
    ended, output, errors = finish(client, batch)
    assert (ended.status, len(output), set(codes(errors))) == ("expired", 2, {"batch_expired"})


def test_a_batch_ends_with_its_key(server, engine):
    client = client_of(server, "ann")
    batch = start(client, LINES)
    answer_some(engine, client, batch, 2)
    write_tenants(server.config.tenants, {"ann": {"keys": ["sha256:" + "0" * 64]}})
    eventually(lambda: not engine.open)
    write_tenants(server.config.tenants, TENANTS)
    eventually(lambda: server.client.get("/v1/batches", headers=client.auth_headers).is_success)
    ended, output, _ = finish(client, batch)
    assert (ended.status, ended.errors.data[0].code, len(output)) == ("failed", "invalid_api_key", 2)


def test_a_batch_stops_when_its_results_fill_the_storage(server, engine):
    engine.text, engine.finish, client = "word " * 60_000, Finish(reason="eos"), client_of(server, "small")
    batch, output, errors = finish(client, start(client, [line(n) for n in range(100)]))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_full")
    assert {result["response"]["body"]["choices"][0]["text"] for result in output} == {engine.text}
    assert set(codes(errors)) == {"storage_full"}


def test_one_tenants_stuck_batch_does_not_hold_up_anothers(server, engine):
    start(client_of(server, "ann"), LINES)
    eventually(lambda: len(engine.open) >= 8)
    engine.finish, client = Finish(reason="eos"), client_of(server, "bob")
    assert ids(finish(client, start(client, LINES))[1]) == ALL


def test_a_line_waits_out_an_overloaded_model(server, engine, monkeypatch):
    refusals, submit = [Overloaded("tenant")], engine.submit

    def refuse_once(request, sink):
        if refusals:
            raise refusals.pop()
        submit(request, sink)

    monkeypatch.setattr(engine, "submit", refuse_once)
    engine.finish, client = Finish(reason="eos"), client_of(server, "ann")
    assert ids(finish(client, start(client, LINES[:1]))[1]) == ["0"]
    assert not refusals


def test_a_batch_goes_on_after_a_restart_and_answers_each_line_once(serve, database_url, engine):
    with serve(database_url) as server:
        client = client_of(server, "ann")
        batch = start(client, [*LINES, line(0)])
        answer_some(engine, client, batch, 5)
        answered = {r.client_request_id for r in engine.requests[:5]}
    engine.reset()
    with serve(database_url) as server:
        ended, output, errors = finish(client_of(server, "ann"), batch)
    assert (ended.status, ids(output), codes(errors)) == ("completed", ALL, ["duplicate_custom_id"])
    assert sorted(r.client_request_id for r in engine.requests) == sorted(set(ALL) - answered)


def test_answers_wait_while_the_database_is_down(serve, postgres, engine):
    with serve(postgres.new_database()) as server:
        client = client_of(server, "ann")
        batch = start(client, LINES)
        answer_some(engine, client, batch, 2)
        with postgres.down():
            answer_all(engine)
            eventually(lambda: len(engine.requests) == len(LINES))
            with pytest.raises(openai.InternalServerError, match="database"):
                client.batches.retrieve(batch.id)
        eventually(lambda: server.client.get("/v1/batches", headers=client.auth_headers).is_success)
        assert ids(finish(client, batch)[1]) == ALL
    assert len(engine.requests) == len(LINES)


def test_only_the_holder_of_the_lease_records_and_each_line_once(database, monkeypatch):
    async def scenario():
        batches, files = BatchStore(database.turns), FileStore(database.turns)
        async with files.upload("ann", 2**20) as upload:
            await upload.add(b"1\n2\n", 2)
            file = await upload.finish("in", 3600)
        options = {"key_id": None, "labels": None, "keep_output_s": 3600, "max_bytes": 2**20}
        batch = await batches.create("ann", endpoint=COMPLETIONS, input_file_id=file.id, **options)
        one, two = (results.Result(n, True, b"%d\n" % n) for n in (1, 2))

        frozen = await batches.claim("ann", batch.id)
        await batches.record(frozen, [two], 2**20)
        assert (await batches.claimable(), await batches.claim("ann", batch.id)) == ([], None)
        monkeypatch.setattr(store, "now", lambda: now() + store.LEASE_S + 1)
        heir = await batches.claim("ann", batch.id)
        assert await batches.answered_lines(heir) == {2}
        with pytest.raises(LeaseLost):
            await batches.record(frozen, [one], 2**20)
        for _ in range(2):  # as after a commit whose answer was lost
            await batches.record(heir, [one], 2**20)
        await batches.end(heir, None)

        assert (await batches.get("ann", batch.id)).completed == 2
        async with contextlib.aclosing(files.content("ann", batch.output_file_id)) as pieces:
            assert [piece async for piece in pieces] == [b"1\n2\n"]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("quota", "lines_a_minute"),
    [(Quota(60, None), 30), (Quota(None, 1000), 10), (Quota(10, 1000), 5)],
)
def test_a_batch_takes_half_of_the_tenants_rates(quota, lines_a_minute):
    pace, clock, started = Pace(), 0.0, 0
    while (clock := clock + pace.wait_s([quota], clock, 0)) < 600:
        pace.start(clock)
        pace.count(50)
        started += 1
    assert started == 10 * lines_a_minute
