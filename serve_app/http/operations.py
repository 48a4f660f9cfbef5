"""Routes that tell about the service."""

from dataclasses import asdict
from typing import Any

from serve_app.generation.catalog import Target, no_such_model
from serve_app.http.encoding import encode_json
from serve_app.http.errors import ApiError
from serve_app.http.exchange import Exchange
from serve_app.observability.exposition import CONTENT_TYPE


async def list_models(exchange: Exchange) -> None:
    visible = exchange.server.catalog.visible(exchange.caller)
    data = [_describe(exchange, name, target) for name, target in visible.items()]
    await exchange.respond(encode_json({"object": "list", "data": data}))


async def get_model(exchange: Exchange) -> None:
    name = exchange.request.path_params["id"]
    target = exchange.server.catalog.visible(exchange.caller).get(name)
    if target is None:
        raise no_such_model(name)
    await exchange.respond(encode_json(_describe(exchange, name, target)))


def _describe(exchange: Exchange, name: str, target: Target) -> dict[str, Any]:
    entry = {
        "id": name,
        "object": "model",
        "created": exchange.server.catalog.created,
        "owned_by": "slotwise",
    }
    if target.adapter and Target(target.model).open_to(exchange.caller):
        entry["parent"] = target.model.config.name
    return entry


async def health(exchange: Exchange) -> None:
    state = await exchange.server.monitor.health()
    counts = {"slots_idle": state.slots_idle, "slots_processing": state.slots_processing}
    if not (state.ready and any(model.loaded for model in exchange.server.catalog.models)):
        extra = {"status": "loading model", **counts}
        raise ApiError(503, "No model can answer yet.", code="unavailable", rejection=None, extra=extra)
    await exchange.respond(encode_json({"status": "ok", **counts}))


async def livez(exchange: Exchange) -> None:
    await exchange.respond(encode_json({"status": "ok"}))


async def metrics(exchange: Exchange) -> None:
    await exchange.respond(await exchange.server.monitor.metrics(), media_type=CONTENT_TYPE)


async def status(exchange: Exchange) -> None:
    """What the status page shows, cut to what the caller may see."""
    replicas = await exchange.server.monitor.replicas(exchange.caller)
    await exchange.respond(encode_json({"replicas": [asdict(replica) for replica in replicas]}))
