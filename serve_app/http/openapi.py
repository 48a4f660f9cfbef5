"""Make the OpenAPI document from the routes' declarations and their pydantic models."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from serve_app.http.errors import STATUSES
from serve_app.http.routing import Route

Schema = dict[str, Any]


class _SchemaGenerator(GenerateJsonSchema):
    """Leaves out titles that only repeat a field's name, and defaults that only mean "absent"."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        if schema.get("default") in (None, ()):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


def build_document(routes: Sequence[Route]) -> Schema:
    types = {
        kind
        for route in routes
        for kind in (
            route.request,
            route.query,
            route.upload and route.upload.form,
            route.response,
            route.events,
            route.errors.response,
        )
        if kind
    }
    by_type, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )
    schemas = {kind: schema for (kind, _), schema in by_type.items()}
    paths: dict[str, Schema] = {}
    for route in routes:
        paths.setdefault(route.template, {})[route.method.lower()] = _operation(
            route, schemas, definitions["$defs"]
        )
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Slotwise",
            "version": version("slotwise"),
            "description": "In a request, null means absent. Defaults are those of the neutral preset.",
        },
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Schema], definitions: Schema) -> Schema:
    def content(kind: Any) -> Schema:
        return {"text/plain" if kind is str else "application/json": {"schema": schemas[kind]}}

    answer = content(route.response) if route.response else {}
    answer |= {media_type: {} for media_type in route.media_types}
    if route.events:
        # OpenAPI 3.1 cannot describe the items of a stream, so the schema of an event's data is an extension.
        answer["text/event-stream"] = {"x-event-schema": schemas[route.events]}
    parameters: list[Schema] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in re.findall(r"{(\w+)", route.path)
    ]
    if route.query:
        query = definitions[schemas[route.query]["$ref"].rpartition("/")[2]]
        parameters += [
            {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": schema}
            for name, schema in query["properties"].items()
        ]
    elif route.model and not route.request and "{name" not in route.path:
        parameters.append({"name": "model", "in": "query", "schema": {"type": "string"}})
    errors = {
        str(code): {"description": text, "content": content(route.errors.response)}
        for code, text in STATUSES.items()
    }
    operation = {
        "summary": route.summary,
        "operationId": route.handler.__name__
        + (re.sub(r"\W+", "_", route.template) if route.same_as else ""),
        "parameters": parameters,
        "security": [] if route.access == "open" else [{"key": []}],
        "responses": {"200": {"description": "The answer.", "content": answer}, **errors},
    }
    if route.request:
        operation["requestBody"] = {"required": True, "content": content(route.request)}
    if upload := route.upload:
        operation["requestBody"] = {
            "required": True,
            "description": f"At most {upload.max_bytes} bytes.",
            "content": {upload.media_type: {"schema": schemas[upload.form]}},
        }
    return operation
