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
    status: Literal["available", "failed"] = Field(description="Failed if the model could not be loaded.")
    status_reason: str | None = Field(default=None, description="Why it failed, for an admin.")


class ModelsResponse(BaseModel):
    object: Literal["list"]
    data: list[ModelResponse]


@routes.get("/v1/models", ModelsResponse)
async def list_models(context: RequestContext) -> ModelsResponse:
    """List the models, aliases and adapters that the caller may use."""
    visible = context.app.catalog.visible(context.caller)
    failures = await context.app.catalog.failures()
    entries = [_describe(context, name, target, failures) for name, target in visible.items()]
    return ModelsResponse(object="list", data=entries)


@routes.get("/v1/models/{id:path}", ModelResponse)
async def get_model(context: RequestContext) -> ModelResponse:
    """Describe one model, alias or adapter."""
    name = context.request.path_params["id"]
    target = context.app.catalog.visible(context.caller).get(name)
    if target is None:
        raise no_such_model(name)
    return _describe(context, name, target, await context.app.catalog.failures())


def _describe(context: RequestContext, name: str, target: Target, failures: dict[str, str]) -> ModelResponse:
    reason = failures.get(target.model.config.name)
    entry = ModelResponse(
        id=name,
        object="model",
        created=context.app.catalog.created,
        owned_by="slotwise",
        status="failed" if reason else "available",
    )
    if reason and context.caller.admin:
        entry.status_reason = reason
    if target.adapter and Target(target.model).open_to(context.caller):
        entry.parent = target.model.config.name
    return entry
