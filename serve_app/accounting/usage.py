"""Count what a request used, and write its usage record."""

import json
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from model_runtime.request import Delta, Finish, GenerationRequest, StopReason
from serve_app.accounting.budgets import KeyShare, key_id_of
from serve_app.accounting.reporter import Reporter
from serve_app.observability import metrics
from serve_app.observability.logs import USAGE_LOGGER

logger = logging.getLogger(__name__)
records = logging.getLogger(USAGE_LOGGER)

VERSION = 1
_BY_SEVERITY = get_args(StopReason)


@dataclass(frozen=True, slots=True)
class MeteredShare(KeyShare):
    """The share of a tenant with a token quota, whose responses end only once the ledger has the charge."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    request_id: str
    tenant: str
    key_name: str | None
    key_id: str | None = None
    model: str
    adapter: str | None = None
    replica: str | None
    prompt_tokens: int = 0  # computed, not read from the cache
    cached_tokens: int = 0
    output_tokens: int = 0
    stop_reason: StopReason
    shifts: int = 0
    failovers: int = 0
    duration_s: float | None = None

    def to_json(self) -> str:
        record = {
            "version": VERSION,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "request_id": self.request_id,
            "tenant": self.tenant,
            "key_name": self.key_name,
            "model": self.model,
            "adapter": self.adapter,
            "tokens": {
                "prompt": self.prompt_tokens,
                "cached": self.cached_tokens,
                "output": self.output_tokens,
            },
            "stop_reason": self.stop_reason,
            "shifts": self.shifts,
            "failovers": self.failovers,
            "replica": self.replica,
            "duration_s": None if self.duration_s is None else round(self.duration_s, 3),
        }
        return json.dumps(record, separators=(",", ":"))


@dataclass(slots=True)
class UsageCounter:
    """What a request has produced so far. After a failover the ingress hands its own to the next replica."""

    failovers: int = 0
    tokens: dict[int, int] = field(default_factory=dict)  # by choice
    finishes: dict[int, Finish] = field(default_factory=dict)
    # As the first replica to answer found them. Cache hits after a failover do not change the bill.
    cached_tokens: int | None = None

    def add(self, batch: Iterable[Delta]) -> None:
        for delta in batch:
            if self.cached_tokens is None and (delta.tokens or delta.finish):
                self.cached_tokens = (delta.finish or delta).cached_tokens
            self.tokens[delta.choice] = self.tokens.get(delta.choice, 0) + len(delta.tokens)
            if delta.finish:
                self.finishes[delta.choice] = delta.finish
                self.tokens[delta.choice] = max(self.tokens[delta.choice], delta.finish.output_tokens)

    def copy(self) -> "UsageCounter":
        return UsageCounter(self.failovers, dict(self.tokens), dict(self.finishes), self.cached_tokens)

    @property
    def output_tokens(self) -> int:
        return sum(self.tokens.values())

    def usage(
        self,
        request: GenerationRequest,
        model: str,
        *,
        replica: str | None = None,
        cut_short: StopReason | None = None,
        duration_s: float | None = None,
    ) -> Usage:
        """Sum up the choices. Their prompt counts once, and the most severe stop reason stands for all."""
        finishes = [finish for _, finish in sorted(self.finishes.items())]
        cached = min(self.cached_tokens or 0, len(request.prompt))
        computed = len(request.prompt) - cached  # any output means that the whole prompt was read
        if not self.output_tokens:
            computed = min(computed, sum(finish.work.prompt_tokens for finish in finishes))
        return Usage(
            request_id=request.request_id,
            tenant=request.share.tenant,
            key_name=request.key_name,
            key_id=key_id_of(request.share),
            model=model,
            adapter=request.adapter,
            replica=replica,
            prompt_tokens=computed,
            cached_tokens=cached,
            output_tokens=self.output_tokens,
            stop_reason=cut_short or max((finish.reason for finish in finishes), key=_BY_SEVERITY.index),
            shifts=sum(finish.shifts for finish in finishes),
            failovers=self.failovers,
            duration_s=duration_s,
        )


class UsageLog:
    """Records go to the log and, if there is a path, to that file. Raises OSError if it cannot be written."""

    def __init__(self, path: str | Path | None, reporter: Reporter) -> None:
        self._path, self._reporter = path, reporter
        if path:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._append(b"")

    def record(self, usage: Usage, charged_tokens: int = 0) -> None:
        """Record a request that has ended, count it, and charge what was not yet charged."""
        line = usage.to_json()
        records.info(line)
        try:
            self._append(line.encode() + b"\n")
        except OSError as error:
            logger.error("Usage records reach only the log, not %s: %s", self._path, error.strerror)
        labels = (usage.model, usage.tenant)
        self._reporter.counts.add(metrics.REQUESTS, (*labels, usage.stop_reason))
        uncharged = usage.prompt_tokens + usage.output_tokens - charged_tokens
        self._reporter.charge(usage.tenant, usage.key_id, uncharged)
        self._reporter.report_soon()

    def _append(self, line: bytes) -> None:
        """A single write lets processes share the file, and opening it each time lets it be rotated."""
        if self._path:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
            try:
                os.write(descriptor, line)
            finally:
                os.close(descriptor)
