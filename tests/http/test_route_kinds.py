"""Routes other than a plain GET and a POST of JSON are served, checked and documented."""

import contextlib
from typing import Literal

import httpx
import pytest
from pydantic import BaseModel, Field

from serve_app.dialects import app
from serve_app.http.body import RequestBody
from serve_app.http.errors import ApiError
from serve_app.http.openapi import build_document
from serve_app.http.query import Query
from serve_app.http.routing import Routes, Upload
from tests.api_fixtures import model_config, serving
from tests.api_support import ScriptedEngine, answer_of, error_of

routes = Routes()


class Thing(RequestBody):
    size: int


class Search(Query):
    start: int
    limit: int = Field(7, le=10)
    group_by: list[Literal["a", "b"]] | None = None


class Form(BaseModel):
    file: bytes


@routes.put("/things/{id}", Thing, dict)
async def put_thing(context, body):
    return {"put": context.request.path_params["id"], "size": body.size}


@routes.delete("/things/{id}", dict)
async def delete_thing(context):
    return {"deleted": context.request.path_params["id"]}


@routes.action("/things/{id}/cancel", dict)
async def cancel_thing(context):
    return {"cancelled": True}


@routes.query("/things", Search, dict)
async def search(context, query):
    return query.model_dump()


@routes.upload("/things", Upload(Form, max_bytes=9 * 2**20), dict)
async def upload(context, pieces):
    return {"bytes": sum([len(piece) async for piece in pieces])}


@routes.get("/rows/{fails_at}", None, media_types=("text/csv",))
async def rows(context):
    async def lines():
        for number in range(3):
            if number == int(context.request.path_params["fails_at"]):
                raise ApiError(404, "Gone.")
            yield b"%d\n" % number

    await context.response.send_pieces(lines(), "text/csv")


@pytest.fixture(scope="module")
def client(tiny_folder):
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(app, "ROUTES", Routes([*app.ROUTES, *routes]))
            running = serving(model_config(tiny_folder, "tiny"), engines={"tiny": ScriptedEngine()})
            server = stack.enter_context(running)
        yield server.client


def test_each_method_of_a_path_has_its_own_handler(client):
    assert answer_of(client.put("/things/x", json={"size": 2})) == {"put": "x", "size": 2}
    assert error_of(client.put("/things/x", json={}))["param"] == "size"
    assert answer_of(client.delete("/things/x")) == {"deleted": "x"}
    assert answer_of(client.post("/things/x/cancel")) == {"cancelled": True}
    assert client.get("/things/x").status_code == 405


def test_a_query_is_converted_and_validated(client):
    found = answer_of(client.get("/things?start=5&group_by=a&group_by[]=b&other=1"))
    assert found == {"start": 5, "limit": 7, "group_by": ["a", "b"]}
    for query, param in [("", "start"), ("start=x", "start"), ("start=1&limit=11", "limit")]:
        assert error_of(client.get(f"/things?{query}"))["param"] == param


def test_an_upload_has_its_own_limit(client):
    assert answer_of(client.post("/things", content=bytes(9 * 2**20))) == {"bytes": 9 * 2**20}
    assert client.post("/things", content=iter([bytes(9 * 2**20), b"x"])).status_code == 413


def test_a_download_that_fails_never_looks_complete(client):
    whole = client.get("/rows/9")
    assert (whole.text, whole.headers["content-type"]) == ("0\n1\n2\n", "text/csv")
    assert client.get("/rows/0").status_code == 404
    with pytest.raises(httpx.TransportError):
        client.get("/rows/2")


def test_all_are_in_the_document():
    paths = build_document(routes)["paths"]
    assert set(paths["/things/{id}"]) == {"put", "delete"}
    assert "requestBody" not in paths["/things/{id}/cancel"]["post"]
    required = {item["name"]: item["required"] for item in paths["/things"]["get"]["parameters"]}
    assert required == {"start": True, "limit": False, "group_by": False}
    assert list(paths["/things"]["post"]["requestBody"]["content"]) == ["multipart/form-data"]
    assert list(paths["/rows/{fails_at}"]["get"]["responses"]["200"]["content"]) == ["text/csv"]
