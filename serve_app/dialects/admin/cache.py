"""DELETE /admin/tenants/{tenant}/cache"""

import asyncio

from pydantic import BaseModel

from serve_app.http.context import RequestContext
from serve_app.http.errors import ApiError
from serve_app.http.routing import Routes

routes = Routes()


class DroppedCache(BaseModel):
    replicas: list[str]


@routes.delete("/admin/tenants/{tenant}/cache", DroppedCache, access="admin")
async def drop_cache(context: RequestContext) -> DroppedCache:
    """Drop a tenant's cached blocks from every tier of every running replica."""
    tenant = context.request.path_params["tenant"]  # it need not exist, since it may have just been deleted
    services = {model.config.name: model.service for model in context.app.catalog.models}
    replicas = [each for each in await context.app.monitor.replicas(context.caller) if each.num_slots]
    done = await asyncio.gather(*(services[each.model].drop_cache(tenant, each.replica) for each in replicas))
    if failed := [each.replica for each, confirmed in zip(replicas, done, strict=True) if not confirmed]:
        raise ApiError(
            503,
            f"These replicas did not confirm it: {', '.join(failed)}.",
            code="unavailable",
            rejection=None,
        )
    return DroppedCache(replicas=[each.replica for each in replicas])
