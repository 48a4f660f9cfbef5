"""Routes for operators, which belong to no dialect."""

from pydantic import BaseModel, Field

from serve_app.accounting.reports import ReplicaState
from serve_app.http.context import RequestContext
from serve_app.http.errors import ApiError
from serve_app.http.routing import Routes
from serve_app.observability.exposition import CONTENT_TYPE

routes = Routes()


class LiveResponse(BaseModel):
    status: str


class HealthResponse(LiveResponse):
    slots_idle: int
    slots_processing: int


class FailedModel(BaseModel):
    model: str
    reason: str | None = Field(description="Only for an admin.")


class StatusResponse(BaseModel):
    replicas: list[ReplicaState]
    failed_models: list[FailedModel]


@routes.get("/health", HealthResponse, access="open")
async def health(context: RequestContext) -> HealthResponse:
    """Count the idle and the busy slots. Answers 503 until a model can answer."""
    state = await context.app.monitor.health()
    counts = {"slots_idle": state.slots_idle, "slots_processing": state.slots_processing}
    if not (state.ready and any(model.loaded for model in context.app.catalog.models)):
        extra = {"status": "loading model", **counts}
        raise ApiError(503, "No model can answer yet.", code="unavailable", rejection=None, extra=extra)
    return HealthResponse(status="ok", **counts)


@routes.get("/livez", LiveResponse, access="open")
async def livez(context: RequestContext) -> LiveResponse:
    """Answer 200 for as long as this ingress runs."""
    return LiveResponse(status="ok")


@routes.get("/metrics", str, access="metrics")
async def metrics(context: RequestContext) -> None:
    """Give the whole service's Prometheus metrics."""
    await context.response.send(await context.app.monitor.metrics(), media_type=CONTENT_TYPE)


@routes.get("/status", StatusResponse)
async def status(context: RequestContext) -> StatusResponse:
    """Show each replica's slots, queue and KV blocks, and failed models, as far as the caller may see."""
    catalog, caller = context.app.catalog, context.caller
    visible = {target.model.config.name for target in catalog.visible(caller).values()}
    failed = [
        FailedModel(model=name, reason=reason if caller.admin else None)
        for name, reason in (await catalog.failures()).items()
        if name in visible or caller.admin
    ]
    return StatusResponse(replicas=await context.app.monitor.replicas(caller), failed_models=failed)
