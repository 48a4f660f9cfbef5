"""The tenants file's format."""

import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from serve_app.accounting.buckets import Quota
from serve_app.accounting.budgets import BUDGET_NAMES, Budget
from serve_app.config.yaml_files import Document, FileError, parse_document, read_bytes
from serve_app.tenants.keys import HASH_PREFIX, hash_key, key_id

DEFAULT_TENANT = "default"


def check_tenant_name(name: str) -> str:
    """A name must be safe in an HTTP header, a metric's label and a log line."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}", name):
        raise ValueError(
            "a tenant's name is 1 to 64 of A-Z a-z 0-9 _ . @ - and starts with a letter or digit"
        )
    return name


def _key_hash(text: str) -> str:
    text = text.strip().lower()
    if not re.fullmatch(HASH_PREFIX + "[0-9a-f]{64}", text):
        raise ValueError("expected sha256: and 64 hex digits, not the key itself; see `slotwise keys new`")
    if text == hash_key(""):
        raise ValueError("this is the hash of an empty key")
    return text


def _expiry(value: Any) -> datetime | None:
    """A key with only a date is valid until that day ends. Times without a zone are in UTC."""
    if value is None:
        return None
    text = str(value).strip()
    try:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            day = min(date.fromisoformat(text), date.max - timedelta(days=1))
            return datetime.combine(day + timedelta(days=1), time(), UTC)
        if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", text):
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except ValueError:
        pass
    raise ValueError("expected a date such as 2027-06-30, or a time such as 2027-06-30T12:00:00Z")


def _listed(value: Any) -> Any:
    """One item may stand for a list. A blank is refused: a blank `models` would allow every model."""
    if value is None:
        raise ValueError("expected a list; write [] for none, or leave the key out")
    return [value] if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _count(value: Any) -> Any:
    """Refuse a decimal point: `200.000` may mean two hundred thousand, but would be read as 200."""
    if isinstance(value, float) or (isinstance(value, str) and "." in value):
        raise ValueError("expected a whole number in plain digits, such as 200000")
    return _number(value)


Limit = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_count)]
Money = Annotated[Decimal, Field(ge=0, le=10**12, decimal_places=12), BeforeValidator(_number)]
TenantName = Annotated[str, AfterValidator(check_tenant_name)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Limits(_Entry):
    """What both a tenant and a single key can be limited to."""

    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    tokens_per_day: Limit | None = None
    tokens_per_month: Limit | None = None
    spend_per_month: Money | None = None
    models: Annotated[tuple[str, ...] | None, BeforeValidator(_listed)] = None

    @cached_property
    def quota(self) -> Quota:
        return Quota(self.requests_per_minute, self.tokens_per_minute)

    def budgets(self, tenant: str, key_id: str | None = None) -> tuple[Budget, ...]:
        return tuple(
            Budget(name, Decimal(limit), tenant, key_id)
            for name in BUDGET_NAMES
            if (limit := getattr(self, name)) is not None
        )

    def may_use(self, *names: str) -> bool:
        """Whether a model is allowed, given all of that model's names."""
        return self.models is None or any(name in self.models for name in names)


class KeySettings(Limits):
    name: Annotated[str, Field(min_length=1, max_length=64)] | None = None
    expires: Annotated[datetime | None, BeforeValidator(_expiry)] = None


class Key(KeySettings):
    hash: Annotated[str, AfterValidator(_key_hash)]

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Key) else {"hash": value}

    @cached_property
    def id(self) -> str:
        return key_id(self.hash)


class TenantSettings(Limits):
    weight: Annotated[float, Field(ge=0.001, le=1_000_000), BeforeValidator(_number)] = 1.0
    max_slots: Limit | None = None
    max_output_tokens: Limit | None = None
    file_storage_mb: Limit | None = None
    admin: bool = False
    manage: bool = False
    metrics_only: bool = False
    acts_for: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _one_role(self) -> Self:
        if self.metrics_only and (self.admin or self.manage or self.acts_for):
            raise ValueError("metrics_only excludes admin, manage and acts_for")
        return self

    def may_use(self, *names: str) -> bool:
        return not self.metrics_only and super().may_use(*names)


class Tenant(TenantSettings):
    keys: Annotated[tuple[Key, ...], BeforeValidator(_listed)] = ()  # a tenant behind a gateway needs none


class TenantsFile(_Entry):
    tenants: dict[TenantName, Tenant]


def load_tenants(path: str | Path) -> TenantsFile:
    """Raises FileError."""
    return parse_tenants(read_bytes(path), str(path))


def parse_tenants(content: bytes, name: str) -> TenantsFile:
    return validate_tenants(parse_document(content, name))


def validate_tenants(document: Document) -> TenantsFile:
    parsed = document.validate(TenantsFile)
    _check_references(parsed, document)
    return parsed


def _check_references(parsed: TenantsFile, document: Document) -> None:
    owners: dict[str, str] = {}
    for name, tenant in parsed.tenants.items():
        for index, key in enumerate(tenant.keys):
            if key.hash in owners:
                problem = f"this key already belongs to {owners[key.hash]}"
                raise FileError(document.describe(("tenants", name, "keys", index), problem))
            owners[key.hash] = name
        for index, other in enumerate(tenant.acts_for):
            if other not in parsed.tenants:
                problem = "this file has no such tenant"
                raise FileError(document.describe(("tenants", name, "acts_for", index), problem))
