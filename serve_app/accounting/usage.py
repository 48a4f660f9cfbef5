"""Count what a request used, as its usage record."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Self, get_args

from model_runtime.request import Delta, Finish, GenerationRequest, StopReason
from serve_app.accounting.budgets import KeyShare, key_id_of

VERSION = 1
MAX_LABEL_LENGTH = 256  # characters
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_BY_SEVERITY = get_args(StopReason)


@dataclass(frozen=True, slots=True)
class MeteredShare(KeyShare):
    """The share of a tenant with a token quota, whose responses end only once the ledger has the charge."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    request_id: str
    client_request_id: str | None = None
    tenant: str
    key_name: str | None
    key_id: str | None = None
    user: str | None = None
    model: str
    adapter: str | None = None
    replica: str | None
    prompt_tokens: int = 0  # computed, not read from the cache
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal | None = None  # None if the model has no price
    device_seconds: float = 0.0
    stop_reason: StopReason
    shifts: int = 0
    failovers: int = 0
    complete: bool = True  # false if this is what a killed replica had noted so far
    duration_s: float | None = None

    @property
    def rank(self) -> tuple[int, bool]:
        """Of the records with one request id, the one of the highest rank stands."""
        return self.failovers, self.complete

    def to_json(self) -> str:
        record = {
            "version": VERSION,
            "time": self.time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "request_id": self.request_id,
            "client_request_id": self.client_request_id,
            "tenant": self.tenant,
            "key_name": self.key_name,
            "key_id": self.key_id,
            "user": self.user,
            "model": self.model,
            "adapter": self.adapter,
            "tokens": {
                "prompt": self.prompt_tokens,
                "cached": self.cached_tokens,
                "output": self.output_tokens,
            },
            "cost": None if self.cost is None else as_text(self.cost),
            "device_seconds": round(self.device_seconds, 6),
            "stop_reason": self.stop_reason,
            "shifts": self.shifts,
            "failovers": self.failovers,
            "complete": self.complete,
            "replica": self.replica,
            "duration_s": None if self.duration_s is None else round(self.duration_s, 3),
        }
        return json.dumps(record, separators=(",", ":"))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Read what `to_json` wrote, in any release. Raises KeyError, TypeError or ValueError."""
        values = {each.name: record[each.name] for each in fields(cls) if each.name in record}
        values |= {f"{kind}_tokens": record["tokens"][kind] for kind in ("prompt", "cached", "output")}
        values["time"] = datetime.fromisoformat(record["time"])
        values["cost"] = None if record.get("cost") is None else Decimal(record["cost"])
        return cls(**values)


def as_text(cost: Decimal) -> str:
    """Every digit, with no exponent and no zeros at the end. As a JSON number it would be read as a float."""
    text = f"{cost:f}"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def as_label(sent: str | None) -> str | None:
    """A name that the caller chose, cut to size, and without the characters that a database refuses."""
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", sent[:MAX_LABEL_LENGTH]) if sent else None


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
            client_request_id=request.client_request_id,
            tenant=request.share.tenant,
            key_name=request.key_name,
            key_id=key_id_of(request.share),
            user=request.user,
            model=model,
            adapter=request.adapter,
            replica=replica,
            prompt_tokens=computed,
            cached_tokens=cached,
            output_tokens=self.output_tokens,
            device_seconds=sum(finish.device_seconds for finish in finishes),
            stop_reason=cut_short or max((finish.reason for finish in finishes), key=_BY_SEVERITY.index),
            shifts=sum(finish.shifts for finish in finishes),
            failovers=self.failovers,
            duration_s=duration_s,
        )
