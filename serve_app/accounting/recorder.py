"""Price each usage record, and send it to the log, the database, the metrics and the ledger."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from serve_app.accounting.background import in_background
from serve_app.accounting.leftovers import LeftoverCollector
from serve_app.accounting.reporter import Reporter
from serve_app.accounting.store.database import Database, DatabaseUnavailable
from serve_app.accounting.usage import Usage
from serve_app.accounting.usage_log import UsageLog
from serve_app.accounting.usage_writer import UsageWriter
from serve_app.config.price import Price
from serve_app.observability import metrics

logger = logging.getLogger(__name__)

UPKEEP_S = 1.0
COLLECT_S = 2.0


class UsageRecorder:
    """One for each replica and ingress. Raises OSError if the usage log cannot be opened."""

    def __init__(
        self,
        reporter: Reporter,
        usage_log: str | Path | None,
        database: Database | None,
        prices: Mapping[str, Price | None],
    ) -> None:
        self._reporter, self._database, self.prices = reporter, database, dict(prices)
        self._log = UsageLog(usage_log)
        self._writer = UsageWriter(database, self._count_failure) if database else None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Begin the background work on the running event loop, unless it has begun."""
        if not self._tasks:
            self._tasks = [in_background(self._keep_up())]
            if self._database and self._writer:
                work = (self._writer.keep_storing(), self._keep_collecting(self._database))
                self._tasks += map(in_background, work)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._log.flush()
        if self._writer:
            await self._writer.close()

    def open_request(
        self, so_far: Callable[[], Usage], deadline: float
    ) -> contextlib.AbstractContextManager[None]:
        """If this process is killed within the block, a recent result of `so_far` becomes the record."""
        if self._writer is None:
            return contextlib.nullcontext()
        return self._writer.noting(lambda: self._priced(so_far(), complete=False), deadline)

    def record(self, usage: Usage, charged_tokens: int = 0) -> None:
        """Record a request that has ended, count it, and charge what was not yet charged."""
        usage = self._priced(usage, complete=True)
        if self._writer:
            self._writer.add(usage)
        self._write_to_log(usage)
        counts, labels = self._reporter.counts, (usage.model, usage.tenant)
        counts.add(metrics.REQUESTS, (*labels, usage.stop_reason))
        counts.add(metrics.COST, labels, float(usage.cost or 0))
        counts.add(metrics.DEVICE_SECONDS, labels, usage.device_seconds)
        uncharged = usage.prompt_tokens + usage.output_tokens - charged_tokens
        self._reporter.charge(usage.tenant, usage.key_id, uncharged)
        self._reporter.report_soon()

    def _priced(self, usage: Usage, *, complete: bool) -> Usage:
        price = self.prices.get(usage.model)
        cost = price.cost(usage.prompt_tokens, usage.cached_tokens, usage.output_tokens) if price else None
        return replace(usage, cost=cost, complete=complete)

    def _write_to_log(self, usage: Usage) -> None:
        if not self._log.write(usage):
            self._count_failure("log")

    def _count_failure(self, destination: metrics.Destination) -> None:
        self._reporter.counts.add(metrics.USAGE_WRITE_FAILURES, (destination,))

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(UPKEEP_S)
            if not self._log.flush():
                self._count_failure("log")
            if self._writer:
                self._writer.update_spool()

    async def _keep_collecting(self, database: Database) -> None:
        collector = LeftoverCollector(database)
        while True:
            unfinished: list[Usage] = []
            try:
                await asyncio.to_thread(unfinished.extend, collector.collect())
            except Exception as error:
                unexpected = not isinstance(error, DatabaseUnavailable | OSError)
                logger.error("Usage records stay in the spool: %s", error, exc_info=unexpected)
                self._count_failure("spool" if isinstance(error, OSError) else "database")
            finally:
                for usage in unfinished:
                    self._write_to_log(usage)
            await asyncio.sleep(COLLECT_S)
