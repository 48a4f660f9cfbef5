"""/admin/tenants, /admin/keys and /admin/audit"""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from model_runtime.errors import InvalidRequest
from serve_app.accounting.store.database import TIMEOUT_S, DatabaseUnavailable
from serve_app.config.sources import suggestion
from serve_app.config.validation import show
from serve_app.dialects.admin.schemas import (
    AuditEvent,
    AuditPage,
    AuditQuery,
    Deleted,
    KeyList,
    KeyRequest,
    KeyResponse,
    NewKey,
    TenantList,
    TenantRequest,
    TenantResponse,
)
from serve_app.http.context import RequestContext
from serve_app.http.errors import ApiError
from serve_app.http.routing import Routes
from serve_app.tenants.changes import Changes, NotFound, as_written, read_events
from serve_app.tenants.file import Limits, check_tenant_name
from serve_app.tenants.keys import hash_key, is_key_id, key_id, new_key
from serve_app.tenants.registry import TenantRegistry, TenantSnapshot
from serve_app.tenants.stored import StoredKey

routes = Routes()

T = TypeVar("T")


@routes.get("/admin/tenants", TenantList, access="manage")
async def list_tenants(context: RequestContext) -> None:
    """List the tenants of the file and of the database."""
    snapshot = await _current(context)
    names = sorted(snapshot.tenants)
    await context.send_large(lambda: TenantList(data=[_tenant(snapshot, name) for name in names]))


@routes.get("/admin/tenants/{tenant}", TenantResponse, access="manage")
async def get_tenant(context: RequestContext) -> TenantResponse:
    """Show a tenant's settings."""
    name, snapshot = _name(context), await _current(context)
    if name not in snapshot.tenants:
        raise _not_found("tenant")
    return _tenant(snapshot, name)


@routes.put("/admin/tenants/{tenant}", TenantRequest, TenantResponse, access="manage")
async def put_tenant(context: RequestContext, body: TenantRequest) -> TenantResponse:
    """Create a tenant, or replace all of its settings."""
    name, snapshot = _name(context), await _current(context)
    _refuse_if_configured(snapshot, name)
    _check_models(context, body)
    _check_names("acts_for", body.acts_for, {name, *snapshot.tenants}, "tenant")
    await _change(context, lambda changes: changes.put_tenant(name, body))
    return TenantResponse(name=name, source="database", **as_written(body))


@routes.delete("/admin/tenants/{tenant}", Deleted, access="manage")
async def delete_tenant(context: RequestContext) -> Deleted:
    """Delete a tenant and revoke its keys. Its usage records stay."""
    name = _name(context)
    _refuse_if_configured(await _current(context), name)
    await _change(context, lambda changes: changes.delete_tenant(name))
    return Deleted(id=name, deleted=True)


@routes.post("/admin/tenants/{tenant}/keys", KeyRequest, NewKey, access="manage")
async def create_key(context: RequestContext, body: KeyRequest) -> NewKey:
    """Make a key. Only this response holds it."""
    name, secret = _name(context), new_key()
    configured, hashed = name in (await _current(context)).configured, hash_key(secret)
    _check_models(context, body)
    created = await _change(
        context, lambda changes: changes.add_key(name, hashed, body, configured=configured)
    )
    settings = as_written(body)
    return NewKey(id=key_id(hashed), key=secret, tenant=name, source="database", created=created, **settings)


@routes.get("/admin/tenants/{tenant}/keys", KeyList, access="manage")
async def list_tenant_keys(context: RequestContext) -> None:
    """List a tenant's keys that are not revoked."""
    name, snapshot = _name(context), await _current(context)
    if name not in snapshot.tenants and name not in snapshot.stored.keys:
        raise _not_found("tenant")
    await context.send_large(lambda: _keys(snapshot, [name]))


@routes.delete("/admin/tenants/{tenant}/keys/{id}", Deleted, access="manage")
async def revoke_key(context: RequestContext) -> Deleted:
    """Revoke a key, also one of the file, and end its open requests."""
    name, id = _name(context), context.request.path_params["id"]
    if not is_key_id(id):
        raise _not_found("key")
    tenant = (await _current(context)).configured.get(name)
    await _change(context, lambda changes: changes.revoke_key(name, id, tenant.keys if tenant else ()))
    return Deleted(id=id, deleted=True)


@routes.get("/admin/keys", KeyList, access="manage")
async def list_keys(context: RequestContext) -> None:
    """List every key that is not revoked."""
    snapshot = await _current(context)
    await context.send_large(lambda: _keys(snapshot, sorted({*snapshot.tenants, *snapshot.stored.keys})))


@routes.query("/admin/audit", AuditQuery, AuditPage, access="manage")
async def audit(context: RequestContext, query: AuditQuery) -> None:
    """List the changes to tenants and keys, the newest first."""
    rows = await context.database.read(
        lambda connection: read_events(connection, query.tenant, query.after, query.limit + 1)
    )
    events = (AuditEvent.model_validate(row, from_attributes=True) for row in rows[: query.limit])
    await context.send_large(lambda: AuditPage(data=list(events), has_more=len(rows) > query.limit))


async def _current(context: RequestContext) -> TenantSnapshot:
    """The tenants with every ingress's changes. Raises ApiError if the caller has lost its right."""
    access_control, caller = context.app.access_control, context.caller
    context.response.headers["cache-control"] = "no-store"
    _ = context.database  # refuses if there is none
    if not await _refreshed(access_control.registry):
        raise DatabaseUnavailable("the tenants and keys could not be read from the database")
    if not access_control.caller_for(caller.key_id, caller.tenant).manage:
        message = "This key has lost the right to `manage`."
        raise ApiError(403, message, code="route_not_allowed", rejection="forbidden")
    return access_control.registry.snapshot


async def _change(context: RequestContext, change: Callable[[Changes], T]) -> T:
    """Commit a change, and put it in force on this ingress before it is answered."""
    try:
        result = await context.database.write(lambda connection: change(Changes(connection, context.caller)))
    except NotFound as error:
        raise _not_found(error.what) from None
    await _refreshed(context.app.access_control.registry)
    return result


async def _refreshed(registry: TenantRegistry) -> bool:
    """During an outage only the registry's own thread tries, so that requests do not queue behind it."""
    try:
        if registry.database_ok:
            async with asyncio.timeout(TIMEOUT_S):
                await asyncio.to_thread(registry.refresh)
    except TimeoutError:
        return False
    return registry.database_ok


def _name(context: RequestContext) -> str:
    try:
        return check_tenant_name(context.request.path_params["tenant"])
    except ValueError as error:
        raise InvalidRequest(f"The path is wrong: {error}.", "tenant") from None


def _not_found(what: str) -> ApiError:
    message = "There is no such tenant." if what == "tenant" else "This tenant has no key with that id."
    return ApiError(404, message, code=f"{what}_not_found")


def _refuse_if_configured(snapshot: TenantSnapshot, name: str) -> None:
    if name in snapshot.configured:
        message = f"The tenants file or --api-key defines {name}, so only its keys can be changed here."
        raise ApiError(409, message, code="tenant_read_only")


def _check_models(context: RequestContext, limits: Limits) -> None:
    _check_names("models", limits.models or (), set(context.app.config.model_names), "model")


def _check_names(field: str, names: Iterable[str], known: set[str], noun: str) -> None:
    for index, name in enumerate(names):
        if name not in known:
            message = f"There is no {noun} {show(name)}{suggestion(name[:256], known)}."
            raise InvalidRequest(message, f"{field}[{index}]")


def _tenant(snapshot: TenantSnapshot, name: str) -> TenantResponse:
    settings = as_written(snapshot.tenants[name])
    return TenantResponse(name=name, source="file" if name in snapshot.configured else "database", **settings)


def _keys(snapshot: TenantSnapshot, names: Iterable[str]) -> KeyList:
    return KeyList(
        data=[
            KeyResponse(
                id=key.id,
                tenant=name,
                source="database" if isinstance(key, StoredKey) else "file",
                created=key.created if isinstance(key, StoredKey) else None,
                **as_written(key),
            )
            for name in names
            for key in snapshot.keys_of(name)
        ]
    )
