"""GET /v1/models"""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from serve_app.generation.catalog import Target, no_such_model
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes
from serve_app.replica.service import Unavailable

routes = Routes()


class ModelResponse(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None = Field(description="The window in tokens; null until a replica has started.")
    parent: str | None = Field(default=None, description="An adapter's model, if the caller may use it.")
    status: Literal["available", "failed"] = Field(description="Failed if the model could not be loaded.")
    status_reason: str | None = Field(default=None, description="Why it failed, for an admin.")
    # Only for a client that sends `anthropic-version`.
    type: Literal["model"] | None = None
    display_name: str | None = None
    created_at: datetime | None = None
    lifecycle: Literal["active"] | None = None
    max_input_tokens: int | None = None


class ModelsResponse(BaseModel):
    object: Literal["list"]
    data: list[ModelResponse]
    has_more: Literal[False]


@routes.get("/v1/models", ModelsResponse)
async def list_models(context: RequestContext) -> ModelsResponse:
    """List the models, aliases and adapters that the caller may use."""
    visible = context.app.catalog.visible(context.caller)
    failures, windows = await context.app.catalog.failures(), await known_windows(context)
    entries = [_describe(context, name, target, failures, windows) for name, target in visible.items()]
    return ModelsResponse(object="list", data=entries, has_more=False)


@routes.get("/v1/models/{id:path}", ModelResponse)
async def get_model(context: RequestContext) -> ModelResponse:
    """Describe one model, alias or adapter."""
    name = context.request.path_params["id"]
    target = context.app.catalog.visible(context.caller).get(name)
    if target is None:
        raise no_such_model(name)
    return _describe(
        context, name, target, await context.app.catalog.failures(), await known_windows(context)
    )


async def known_windows(context: RequestContext) -> dict[str, int | None]:
    """Each model's window.

    Asking a replica for it would wait for a model that is loading or scaled to zero.
    """
    models = {model.config.name: model for model in context.app.catalog.models}
    with suppress(Unavailable):
        for replica in await context.app.monitor.replicas(context.caller):
            if replica.window and replica.model in models:
                models[replica.model].last_window = replica.window
    return {name: model.last_window for name, model in models.items()}


def _describe(
    context: RequestContext,
    name: str,
    target: Target,
    failures: dict[str, str],
    windows: dict[str, int | None],
) -> ModelResponse:
    reason = failures.get(target.model.config.name)
    entry = ModelResponse(
        id=name,
        object="model",
        created=context.app.catalog.created,
        owned_by="slotwise",
        max_model_len=windows[target.model.config.name],
        status="failed" if reason else "available",
    )
    if reason and context.caller.admin:
        entry.status_reason = reason
    if target.adapter and Target(target.model).open_to(context.caller):
        entry.parent = target.model.config.name
    if "anthropic-version" in context.request.headers:
        entry.type, entry.display_name, entry.lifecycle = "model", name, "active"
        entry.created_at, entry.max_input_tokens = (
            datetime.fromtimestamp(entry.created, UTC),
            entry.max_model_len,
        )
    return entry
