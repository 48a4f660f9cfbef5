"""The bodies and responses of the admin routes. Settings have the names and the rules of a tenants file."""

from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from model_runtime.errors import InvalidRequest
from serve_app.config.sources import suggestion
from serve_app.config.validation import FieldError, show, validate
from serve_app.http.body import RequestBody
from serve_app.http.query import Query
from serve_app.tenants.changes import Action
from serve_app.tenants.file import KeySettings, TenantName, TenantSettings

MAX_SETTINGS_BYTES = 64 * 1024

Source = Literal["file", "database"]  # `--api-key` counts as the file


class _SettingsBody(RequestBody):
    """Unknown fields are always refused: a misspelt budget would leave a tenant without one."""

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> dict[str, Any]:
        if len(raw) > MAX_SETTINGS_BYTES:
            raise InvalidRequest(f"The settings are over the limit of {MAX_SETTINGS_BYTES // 1024} KiB.")
        return super().parse(raw)

    @classmethod
    def read(cls, data: dict[str, Any], strict_fields: bool) -> Self:
        for name in data:
            if name not in cls.model_fields:
                hint = suggestion(name[:64], cls.model_fields)
                if name in ("keys", "key", "hash"):
                    hint = ": keys are made by POST /admin/tenants/NAME/keys"
                message = f"This route has no field {show(name)}{hint}."
                raise InvalidRequest(message, name[:256], "unknown_parameter")
        try:
            return validate(cls, data)
        except InvalidRequest as error:
            if error.param:
                raise
            # A fault of the settings as a whole has no field to begin the message with.
            raise InvalidRequest(error.message.removeprefix("`` ")) from None


class TenantRequest(_SettingsBody, TenantSettings):
    model_config = ConfigDict(strict=False, extra="forbid")

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> dict[str, Any]:
        """What GET adds to the settings is passed over, so that its answer can be edited and sent back."""
        return {name: value for name, value in super().parse(raw).items() if name not in ("name", "source")}


class KeyRequest(_SettingsBody, KeySettings):
    model_config = ConfigDict(strict=False, extra="forbid")

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> dict[str, Any]:
        return super().parse(raw or b"{}")

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not name.isprintable():
            raise FieldError("must hold only printable characters")
        return name

    @field_validator("expires")
    @classmethod
    def _to_come(cls, expires: datetime) -> datetime:
        if expires <= datetime.now(UTC):
            raise FieldError("has passed already")
        return expires


class _WithSettings(BaseModel):
    """Further fields are the settings that differ from their defaults."""

    model_config = ConfigDict(extra="allow")


class TenantResponse(_WithSettings):
    name: str
    source: Source


class TenantList(BaseModel):
    data: list[TenantResponse]


class KeyResponse(_WithSettings):
    id: str
    tenant: str
    source: Source
    created: datetime | None


class NewKey(KeyResponse):
    key: str = Field(description="Shown only this once.")


class KeyList(BaseModel):
    data: list[KeyResponse]


class Deleted(BaseModel):
    id: str
    deleted: bool


class AuditQuery(Query):
    tenant: TenantName | None = Field(None, description="Only the changes to this tenant and its keys.")
    after: int | None = Field(None, ge=0, lt=2**31, description="The id of the previous page's last event.")
    limit: int = Field(100, ge=1, le=1000)


class AuditEvent(BaseModel):
    id: int
    time: datetime
    actor_tenant: str
    actor_key: str
    action: Action
    tenant: str
    key: str | None
    before: dict[str, Any] | None
    after: dict[str, Any] | None


class AuditPage(BaseModel):
    data: list[AuditEvent]
    has_more: bool
