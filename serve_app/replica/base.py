"""What every kind of replica does: report to the ledger, write usage records, and judge its own health."""

from abc import ABC, abstractmethod
from pathlib import Path

from model_runtime.request import Share
from serve_app.accounting.circuit_breaker import LedgerCircuitBreaker
from serve_app.accounting.grants import Grants
from serve_app.accounting.ledger import LedgerClient
from serve_app.accounting.recorder import UsageRecorder
from serve_app.accounting.reporter import Reporter, ReportSource
from serve_app.accounting.store.database import Database
from serve_app.accounting.usage import MeteredShare
from serve_app.config.price import Price


class Replica(ReportSource, ABC):
    """One copy of one model, used from one event loop."""

    def __init__(
        self,
        model: str,
        replica: str,
        ledger: LedgerClient,
        usage_log: str | Path | None,
        database: Database | None,
        price: Price | None,
    ) -> None:
        self._model, self._replica = model, replica
        self._database, self._price = database, price
        self._grants = Grants(database)
        self._reporter = Reporter(LedgerCircuitBreaker(ledger), self)
        self._usage = UsageRecorder(self._reporter, usage_log, database, {model: price})

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The number of open requests at which the router counts this replica as full."""

    @property
    @abstractmethod
    def flex_requests(self) -> int:
        """How many open requests are flex. The router passes over them when it places any other."""

    @abstractmethod
    def demand(self, open_calls: int) -> float:
        """How many replicas this one's present work would fill, for the autoscaler."""

    @abstractmethod
    def fault(self, stall_timeout_s: float) -> str | None:
        """Why this replica must be replaced, if it must. A long queue is not a fault."""

    def set_price(self, price: Price | None) -> None:
        """It holds for the requests that end from now on."""
        self._price = self._usage.prices[self._model] = price

    def start(self) -> None:
        """Begin reporting, on the running event loop."""
        self._reporter.start()
        self._usage.start()

    async def close(self) -> None:
        await self._grants.close()
        await self._usage.close()
        await self._reporter.close()

    async def _deliver_charges(self, share: Share) -> None:
        """Call this before a response ends, so that the tenant's next request finds its tokens spent."""
        if isinstance(share, MeteredShare):
            await self._reporter.flush()


def stall(step_age_s: float, timeout_s: float) -> str | None:
    return f"its work has not advanced for {step_age_s:.0f} s" if step_age_s > timeout_s else None
