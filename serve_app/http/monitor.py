"""The ingress's view of the whole service, and its record of refusals and failovers."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from model_runtime.request import GenerationRequest, StopReason
from serve_app.accounting.budget_reports import BudgetReports
from serve_app.accounting.budgets import Budget, account_of
from serve_app.accounting.circuit_breaker import LedgerDown
from serve_app.accounting.recorder import UsageRecorder
from serve_app.accounting.reporter import Reporter
from serve_app.accounting.reports import IngressState, ReplicaState, ReportReply, SlotDemand
from serve_app.accounting.store.database import Database
from serve_app.accounting.usage import UsageCounter
from serve_app.config.price import Price
from serve_app.config.server import ModelConfig
from serve_app.http.replica_probe import ReplicaProbe
from serve_app.observability import metrics
from serve_app.observability.exposition import Exposition
from serve_app.observability.metrics import Counts, Rejection
from serve_app.replica.service import Unavailable
from serve_app.tenants.access import AccessControl, Caller
from serve_app.tenants.registry import TenantSnapshot

logger = logging.getLogger(__name__)

_SCRAPE_S = 20.0  # a large scrape on a starved machine is slow, and most wanted then
_MAX_WARNINGS = 10
_NO_LEDGER = "Statistics are unavailable while the ledger restarts."


@dataclass(frozen=True, slots=True)
class Health:
    ready: bool  # some model can answer
    slots_idle: int
    slots_processing: int


class IngressMonitor:
    """`models` gives each model's other names. With `scales_to_zero`, having no replica is healthy."""

    def __init__(
        self,
        access_control: AccessControl,
        models: Mapping[str, Sequence[str]],
        *,
        scales_to_zero: bool = False,
        usage_log: str | Path | None = None,
        database: Database | None = None,
        prices: Mapping[str, Price | None] | None = None,
    ) -> None:
        self._breaker, self._registry = access_control.breaker, access_control.registry
        self._models, self._scales_to_zero = models, scales_to_zero
        self._reporter = Reporter(access_control.breaker, self)
        self._usage = UsageRecorder(self._reporter, usage_log, database, prices or {})
        self._replicas: tuple[ReplicaState, ...] = ()  # as last known
        self.probe = ReplicaProbe()  # on Ray, replaced by one that knows the models
        self._budget_reports = BudgetReports(database)
        self._exposition = Exposition(metrics.BUDGET_METRICS)
        self._ledger_id, self._config_problems = "", list[str]()
        self._reported: TenantSnapshot | None = None
        self._acknowledged: TenantSnapshot | None = None

    def set_models(self, models: Sequence[ModelConfig]) -> None:
        self._models = {model.name: model.names for model in models}
        self._scales_to_zero = any(model.replicas.min == 0 for model in models)
        self._usage.prices |= {model.name: model.price for model in models}
        self._acknowledged = self._reported = None

    def start(self) -> None:
        """Begin reporting, on the running event loop."""
        self._reporter.start()
        self._usage.start()

    async def close(self) -> None:
        await self._usage.close()
        await self._reporter.close()

    def record_rejection(self, model: str | None, tenant: str | None, reason: Rejection) -> None:
        self.start()
        model = model if model and model in self._models else ""
        self._reporter.counts.add(metrics.REJECTED, (model, tenant or "", reason))
        self._reporter.report_soon()
        logger.warning(
            f"Refused a request ({reason}): tenant %s, model %s", tenant or "unknown", model or "none"
        )

    def record_failover(self, model: str) -> None:
        self.start()
        self._reporter.counts.add(metrics.FAILOVERS, (model,))
        self._reporter.report_soon()

    def record_abandoned(
        self, model: str, request: GenerationRequest, counter: UsageCounter, reason: StopReason
    ) -> None:
        """Record a request that ended after losing its replica, and before another took it."""
        self.start()
        self._usage.record(counter.usage(request, model, cut_short=reason), counter.output_tokens)

    async def metrics(self) -> bytes:
        self.start()
        await self._reporter.flush()
        try:
            text = await self._breaker.call(lambda ledger: ledger.metrics(), _SCRAPE_S)
        except LedgerDown:
            raise Unavailable(_NO_LEDGER) from None
        gauges = Counts()
        for budget, used in await self.budgets():
            labels = (budget.tenant, budget.key_id or "", budget.name)
            gauges.touch(metrics.BUDGET_LIMIT, labels)[0] = float(budget.limit)
            if used is not None:
                gauges.touch(metrics.BUDGET_USED, labels)[0] = float(used)
        return text + await self._exposition.render(gauges.series)

    async def budgets(self, caller: Caller | None = None) -> list[tuple[Budget, Decimal | None]]:
        """The budgets that bind a caller, with their use if it is known. An operator gets everyone's."""
        every = self._registry.snapshot.budgets
        shown = every if caller is None or caller.is_operator else caller.budgets
        use = await self._budget_reports.use(every) if shown else {}
        return [(budget, use.get((budget.account, budget.name))) for budget in shown]

    def problems(self, caller: Caller) -> list[str]:
        """What keeps changes to tenants, keys and the config from taking effect. An operator gets details."""
        registry = self._registry
        ignored = "The tenants file has a mistake, so its last good version is in force, less removed keys."
        problems = [] if registry.file_ok else [ignored]
        if caller.is_operator:
            problems += registry.file_errors + registry.file_warnings[:_MAX_WARNINGS]
            problems += [
                f"The config file is not in force: {each}" for each in self._config_problems[:_MAX_WARNINGS]
            ]
            if not registry.database_ok:
                problems.append("The database does not answer, so the last known keys are in force.")
        return problems

    async def health(self) -> Health:
        """While the ledger is down, or has just restarted, answer from the last known state.

        A ledger that lists no replica is not believed, since their reports may only be late.
        """
        with contextlib.suppress(LedgerDown):
            await self._refresh()
        working = [state for state in self._replicas if not state.failed]
        busy = sum(state.busy_slots for state in working)
        idle = sum(state.num_slots for state in working) - busy
        return Health(bool(working) or self._scales_to_zero or await self.probe.any_works(), idle, busy)

    async def replicas(self, caller: Caller) -> list[ReplicaState]:
        """The replicas of the caller's models. Only an admin sees what other tenants do there."""
        try:
            await self._refresh()
        except LedgerDown:
            raise Unavailable(_NO_LEDGER) from None
        if caller.admin:
            return list(self._replicas)
        own = caller.tenant
        return [
            replace(
                state,
                slots=tuple(slot for slot in state.slots if slot.tenant == own),
                waiting={own: state.waiting[own]} if own in state.waiting else {},
                output_tokens={own: state.output_tokens.get(own, 0)},
            )
            for state in self._replicas
            if caller.may_use(state.model, *self._models.get(state.model, ()))
        ]

    async def _refresh(self) -> None:
        self.start()
        overview = await self._breaker.call_if_up(lambda ledger: ledger.overview())
        self._config_problems = list(overview.config_problems)
        if overview.complete or overview.replicas:
            self._replicas = overview.replicas

    def current_state(self) -> tuple[IngressState, dict[str, SlotDemand]]:
        snapshot = self._reported = self._registry.snapshot
        if snapshot is self._acknowledged:
            return IngressState(self._registry.file_ok, None), {}
        tenants_by_model = {
            model: tuple(name for name, tenant in snapshot.tenants.items() if tenant.may_use(model, *aliases))
            for model, aliases in self._models.items()
        }
        # Unlimited ones too: the ledger keeps a tenant's charges for as long as it does not know the quota.
        quotas = {name: tenant.quota for name, tenant in snapshot.tenants.items()}
        quotas |= {account_of(owner, key.id): key.quota for owner, key in snapshot.keys.values()}
        return IngressState(self._registry.file_ok, tenants_by_model, quotas), {}

    def on_reply(self, reply: ReportReply) -> None:
        restarted = self._ledger_id not in ("", reply.ledger_id)
        self._ledger_id = reply.ledger_id
        self._acknowledged = None if restarted else self._reported
        if restarted:
            self._reporter.report_soon(0)
