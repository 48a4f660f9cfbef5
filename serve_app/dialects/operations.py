"""Routes for operators, which belong to no dialect."""

from datetime import UTC, datetime

from pydantic import BaseModel, Field

from serve_app.accounting.budgets import BudgetName
from serve_app.accounting.reports import ReplicaState
from serve_app.accounting.usage import as_text
from serve_app.http.context import RequestContext
from serve_app.http.errors import ApiError
from serve_app.http.routing import Routes
from serve_app.observability.exposition import CONTENT_TYPE

routes = Routes()

_INLINE_BUDGETS = 100  # more would hold up the event loop


class LiveResponse(BaseModel):
    status: str


class HealthResponse(LiveResponse):
    slots_idle: int
    slots_processing: int


class FailedModel(BaseModel):
    model: str
    reason: str | None = Field(description="Only for an admin.")


class BudgetStatus(BaseModel):
    tenant: str
    key: str | None = Field(description="A key's id, or null for the tenant's own budget.")
    budget: BudgetName
    limit: str = Field(description="An exact decimal.")
    used: str | None = Field(description="An exact decimal, or null while the database does not answer.")
    renews: datetime


class StatusResponse(BaseModel):
    replicas: list[ReplicaState]
    failed_models: list[FailedModel]
    budgets: list[BudgetStatus]
    problems: list[str]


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
    """Show replicas' slots, queues and KV blocks, failed models and budgets, as far as the caller may see."""
    catalog, caller = context.app.catalog, context.caller
    visible = {target.model.config.name for target in catalog.visible(caller).values()}
    failed = [
        FailedModel(model=name, reason=reason if caller.admin else None)
        for name, reason in (await catalog.failures()).items()
        if name in visible or caller.admin
    ]
    monitor, today = context.app.monitor, datetime.now(UTC).date()
    replicas, budgets = await monitor.replicas(caller), await monitor.budgets(caller)

    def build() -> StatusResponse:
        rows = [
            BudgetStatus(
                tenant=budget.tenant,
                key=budget.key_id,
                budget=budget.name,
                limit=as_text(budget.limit),
                used=None if used is None else as_text(used),
                renews=budget.renews(today),
            )
            for budget, used in budgets
        ]
        return StatusResponse(
            replicas=replicas, failed_models=failed, budgets=rows, problems=monitor.problems(caller)
        )

    return await context.in_thread(build) if len(budgets) > _INLINE_BUDGETS else build()
