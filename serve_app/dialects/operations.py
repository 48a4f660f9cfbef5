"""Routes for operators, which belong to no dialect."""

from pydantic import BaseModel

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


class StatusResponse(BaseModel):
    replicas: list[ReplicaState]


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
    """Show each replica's slots, queue and KV blocks, as far as the caller may see them."""
    return StatusResponse(replicas=await context.app.monitor.replicas(context.caller))
