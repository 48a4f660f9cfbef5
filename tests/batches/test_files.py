"""/v1/files through OpenAI's client, on both databases."""

import asyncio
import random

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import func, select

from benchmarks.tenant_load import write_tenants
from serve_app.accounting.store.batch_tables import file_parts
from serve_app.accounting.store.batch_tables import files as file_table
from serve_app.batches import files
from serve_app.batches.files import FileStore
from serve_app.batches.lines import LineSplitter
from serve_app.batches.rows import Cursor, now
from tests.accounting.parts import bearer
from tests.api_fixtures import model_config, serving
from tests.api_support import ScriptedEngine, error_of
from tests.batches.parts import client_of, line, start, upload

TENANTS = {"ann": {}, "bob": {}, "lister": {}, "small": {"file_storage_mb": 1}, "boss": {"admin": True}}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def server(request, tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("files")
    url = f"sqlite:///{folder}/db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
    tenants, model = write_tenants(folder / "tenants.yaml", TENANTS), model_config(tiny_folder, "tiny")
    with serving(model, engines={"tiny": ScriptedEngine()}, tenants=tenants, database=url) as running:
        yield running


def count_parts(database):
    """Those of results are left out, since other tests' batches may still run."""
    results = select(file_table.c.id).where(file_table.c.purpose == "batch_output")
    with database.transaction(write=False) as connection:
        return connection.scalar(select(func.count()).where(file_parts.c.file_id.not_in(results)))


def test_a_file_comes_back_byte_for_byte_until_it_is_deleted(server):
    client, content = client_of(server, "ann"), random.Random(0).randbytes(3 * files.PART_BYTES + 5)
    before = count_parts(server.database)
    file = client.files.create(file=("=März <b>.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename, file.purpose) == (len(content), "=März <b>.jsonl", "batch")
    assert client.files.retrieve(file.id) == file == client.files.wait_for_processing(file.id)
    assert client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)
    assert count_parts(server.database) == before


@pytest.mark.parametrize("other", ["bob", "boss"])
def test_files_and_batches_belong_to_their_tenant(server, other):
    batch, client = start(client_of(server, "ann"), [line(1)]), client_of(server, other)
    for attempt, name in (
        *((method, batch.input_file_id) for method in (client.files.retrieve, client.files.content)),
        (client.files.delete, batch.input_file_id),
        (client.batches.retrieve, batch.id),
        (client.batches.cancel, batch.id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(name)
    with pytest.raises(openai.NotFoundError):
        client.batches.create(
            input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
        )
    assert list(client.files.list()) == list(client.batches.list()) == []


def test_lists_are_read_page_by_page_in_either_order(server):
    client = client_of(server, "lister")
    made = [upload(client, [line(n)]).id for n in range(5)]
    assert [file.id for file in client.files.list(limit=2)] == made[::-1]
    assert [file.id for file in client.files.list(limit=2, order="asc", purpose="batch")] == made
    assert list(client.files.list(purpose="batch_output")) == []
    options = {"endpoint": "/v1/completions", "completion_window": "24h"}
    batches = [client.batches.create(input_file_id=file_id, **options).id for file_id in made]
    assert [batch.id for batch in client.batches.list(limit=2)] == batches[::-1]


@pytest.mark.parametrize(
    ("content", "code"),
    [(b"", "empty_file"), (b"\xef\xbb\xbf \r\n\n", "empty_file"), (b"{}\n" * 50_001, "too_many_lines")],
    ids=["empty", "blank", "long"],
)
def test_a_refused_file_leaves_nothing(server, content, code):
    before = count_parts(server.database)
    with pytest.raises(openai.BadRequestError) as refusal:
        upload(client_of(server, "ann"), content)
    assert refusal.value.code == code
    assert count_parts(server.database) == before


def test_a_file_may_reach_each_limit(server, monkeypatch):
    client = client_of(server, "ann")
    assert upload(client, b"{}\n\n" * 50_000).bytes == 200_000
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    assert upload(client, b"x" * 2**20).bytes == 2**20
    with pytest.raises(openai.BadRequestError, match="over 1 MiB"):
        upload(client, b"x" * (2**20 + 1))


def test_storage_is_limited_for_each_tenant_and_deleting_frees_it(server):
    client, content = client_of(server, "small"), b"x" * 600_000
    first = upload(client, content)
    with pytest.raises(openai.BadRequestError, match="limit of 1 MiB"):
        upload(client, content)
    upload(client_of(server, "ann"), content)
    client.files.delete(first.id)
    upload(client, content)


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ({"json": {"purpose": "batch"}}, "multipart/form-data"),
        ({"files": {"file": ("a", b"{}")}}, "purpose"),
        ({"files": {"file": ("a", b"{}")}, "data": {"purpose": "fine-tune"}}, "purpose"),
        ({"files": {"other": ("a", b"{}")}, "data": {"purpose": "batch"}}, "`file` is required"),
        ({"files": {"file": (None, b"{}")}, "data": {"purpose": "batch"}}, "must be one file"),
        ({"files": [("file", ("a", b"{}"))] * 2, "data": {"purpose": "batch"}}, "must be one file"),
        ({"files": {"file": ("a" * 256, b"{}")}, "data": {"purpose": "batch"}}, "255 characters"),
        ({"files": {"file": ("a", b"{}")}, "data": {"purpose": "x" * 100_000}}, "too much besides"),
    ],
)
def test_a_wrong_form_is_refused_with_its_cause(server, sent, words):
    assert words in error_of(server.client.post("/v1/files", headers=bearer("ann"), **sent))["message"]


def test_a_form_that_is_cut_short_is_refused(server):
    content = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n{}\n'
    headers = bearer("ann") | {"content-type": "multipart/form-data; boundary=b"}
    assert (
        "cut short" in error_of(server.client.post("/v1/files", content=content, headers=headers))["message"]
    )


@pytest.mark.parametrize("path", ["/v1/files/%00", "/v1/files/x/content", "/v1/batches/%00'"])
def test_any_text_as_an_id_is_just_not_found(server, path):
    assert error_of(server.client.get(path, headers=bearer("ann")), 404)["code"].endswith("_not_found")


def test_without_a_database_the_routes_say_so(tiny_folder):
    with serving(model_config(tiny_folder, "tiny"), engines={"tiny": ScriptedEngine()}) as server:
        for path in ("/v1/files", "/v1/batches"):
            assert error_of(server.client.get(path), 404)["code"] == "no_database"


def test_expired_files_and_abandoned_uploads_are_deleted(database, monkeypatch):
    async def scenario():
        store = FileStore(database.turns)
        for name, keep_s in (("brief", 3600), ("kept", 9000), ("abandoned", None)):
            begun = files.Upload(database.turns, "ann", 2**20)
            await begun.begin()
            await begun.add(b"{}\n", 1)
            if keep_s:
                await begun.finish(name, keep_s)
        monkeypatch.setattr(files, "now", lambda: now() + 3601)
        assert [file.filename for file in (await store.list("ann", None, Cursor(None, 9))).items] == ["kept"]
        assert count_parts(database) == 3
        await store.delete_expired()
        assert count_parts(database) == 1

    asyncio.run(scenario())


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from([b"\n", b"\r\n", b" ", b"a", b"{}"])).map(b"".join)))
def test_lines_do_not_depend_on_where_parts_end(parts):
    splitter = LineSplitter()
    found = [each for part in parts for each in splitter.feed(part)] + splitter.finish()
    expected = [(number, text.lstrip()) for number, text in enumerate(b"".join(parts).split(b"\n"), 1)]
    assert [(each.number, each.text) for each in found] == [pair for pair in expected if pair[1]]
