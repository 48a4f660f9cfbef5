"""GET /v1/models"""

from typing import Literal

from pydantic import BaseModel, Field

from serve_app.generation.catalog import Target, no_such_model
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes

routes = Routes()


class ModelResponse(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None = Field(default=None, description="An adapter's model, if the caller may use it.")


class ModelsResponse(BaseModel):
    object: Literal["list"]
    data: list[ModelResponse]


@routes.get("/v1/models", ModelsResponse)
async def list_models(context: RequestContext) -> ModelsResponse:
    """List the models, aliases and adapters that the caller may use."""
    visible = context.app.catalog.visible(context.caller)
    return ModelsResponse(object="list", data=[_describe(context, *entry) for entry in visible.items()])


@routes.get("/v1/models/{id:path}", ModelResponse)
async def get_model(context: RequestContext) -> ModelResponse:
    """Describe one model, alias or adapter."""
    name = context.request.path_params["id"]
    target = context.app.catalog.visible(context.caller).get(name)
    if target is None:
        raise no_such_model(name)
    return _describe(context, name, target)


def _describe(context: RequestContext, name: str, target: Target) -> ModelResponse:
    entry = ModelResponse(id=name, object="model", created=context.app.catalog.created, owned_by="slotwise")
    if target.adapter and Target(target.model).open_to(context.caller):
        entry.parent = target.model.config.name
    return entry
