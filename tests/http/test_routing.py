"""One declaration gives a route its place in the router and in the OpenAPI document."""

import jsonschema
import pytest
from pydantic import BaseModel

from model_runtime.models.kind import ModelKind
from serve_app.dialects import app
from serve_app.http.body import ModelField, RequestBody
from serve_app.http.openapi import build_document
from serve_app.http.routing import Routes
from tests.api_fixtures import model_config, serving
from tests.api_support import CHAT, CLOCK, ScriptedEngine, answer_of, error_of, events_of, post


class CountRequest(ModelField, RequestBody):
    content: str


class CountResponse(BaseModel):
    count: int


def test_a_declared_route_is_served_validated_and_documented(tiny_folder, monkeypatch):
    routes = Routes(app.ROUTES)

    @routes.post("/count", CountRequest, CountResponse, model=ModelKind.GENERATING)
    async def count(context, body):
        """Count tokens."""
        return CountResponse(count=(await context.target.model.text()).codec.count(body.content))

    monkeypatch.setattr(app, "ROUTES", routes)
    with serving(model_config(tiny_folder, "tiny"), engines={"tiny": ScriptedEngine()}) as server:
        assert answer_of(server.client.post("/count", json={"content": "é"})) == {"count": 2}
        assert error_of(server.client.post("/count", json={"content": 5}))["param"] == "content"
    document = build_document(routes)
    assert document["paths"]["/count"]["post"]["summary"] == "Count tokens."
    assert document["components"]["schemas"]["CountRequest"]["required"] == ["content"]


def test_a_route_without_a_key_takes_a_body_that_is_validated_in_a_thread(tiny_folder, monkeypatch):
    routes = Routes(app.ROUTES)

    @routes.post("/length", CountRequest, CountResponse, access="open")
    async def length(context, body):
        """Count characters."""
        return CountResponse(count=len(body.content))

    monkeypatch.setattr(app, "ROUTES", routes)
    with serving(model_config(tiny_folder, "tiny"), engines={"tiny": ScriptedEngine()}) as server:
        assert answer_of(server.client.post("/length", json={"content": "a" * 99_000})) == {"count": 99_000}


@pytest.mark.parametrize(
    ("route", "path", "fields"),
    [
        (
            "chat",
            CHAT,
            {"tools": [CLOCK], "tool_choice": "required", "stream_options": {"include_usage": True}},
        ),
        ("completions", "/v1/completions", {"echo": True}),
        ("llama", "/completion", {}),
        ("triton", "/v2/models/{name}/generate_stream", {}),
    ],
)
def test_streamed_events_follow_their_documented_schema(client, route, path, fields):
    """Events are not validated as they are sent, so this holds them to their types."""
    document = answer_of(client.get("/openapi.json"))
    stream = document["paths"][path]["post"]["responses"]["200"]["content"]["text/event-stream"]
    schema = stream["x-event-schema"]
    # llama.cpp's last alternative, for `response_fields`, would match any object.
    schema = {"anyOf": [option for option in schema.get("anyOf", [schema]) if "$ref" in option]}
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    events = events_of(post(client, route, True, seed=1, n=2, logprobs=2, return_tokens=True, **fields))
    assert len(events) > 2
    for event in events:
        validator.validate(event)
    assert not validator.is_valid({})
