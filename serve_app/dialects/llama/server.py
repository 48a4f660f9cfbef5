"""llama.cpp's routes that describe the server."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from serve_app.dialects.llama.completion import settings_as_fields
from serve_app.generation.settings import with_preset
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes

routes = Routes()


class DefaultSettings(TypedDict):
    n_ctx: int
    params: dict[str, Any]


class PropsResponse(BaseModel):
    default_generation_settings: DefaultSettings
    total_slots: int
    model_alias: str
    model_path: str
    chat_template: str
    bos_token: str
    eos_token: str
    modalities: dict[str, bool]
    build_info: str


@routes.get("/props", PropsResponse, model=ModelKind.GENERATING)
async def props(context: RequestContext) -> PropsResponse:
    """Give the window, default settings and chat template of the model in `?model=`."""
    model, text = context.target.model, await context.target.model.text()
    config, pretrained = model.config, text.codec.vocabulary.pretrained
    settings = with_preset(config.defaults, text)
    n_ctx = min(await model.service.window(), settings.n_ctx or 2**31)
    replicas = await context.app.monitor.replicas(context.caller)
    params = settings_as_fields(settings) | {"n_predict": config.default_max_tokens, "cache_salt": ""}
    return PropsResponse(
        default_generation_settings={"n_ctx": n_ctx, "params": params},
        total_slots=sum(replica.num_slots for replica in replicas if replica.model == config.name),
        model_alias=context.target.name,
        model_path=config.name,  # the real path is not for tenants to see
        chat_template=text.template.source,
        bos_token=pretrained.bos_token or "",
        eos_token=pretrained.eos_token or "",
        modalities={"vision": False, "audio": False},
        build_info=f"slotwise {version('slotwise')}",
    )


class Slot(BaseModel):
    """A busy slot also has the fields of `SlotStatus`."""

    model_config = ConfigDict(extra="allow")

    id: int
    model: str
    replica: str
    is_processing: bool
    state: Literal["idle", "prefill", "decode"]


@routes.get("/slots", list[Slot])
async def slots(context: RequestContext) -> list[Slot]:
    """List the caller's running choices, then the idle slots. An admin sees every tenant's choices."""
    rows: list[dict[str, Any]] = []
    for replica in await context.app.monitor.replicas(context.caller):
        where = {"model": replica.model, "replica": replica.replica}
        rows += [where | {"is_processing": True, **asdict(slot)} for slot in replica.slots]
        rows += [where | {"is_processing": False, "state": "idle"}] * (replica.num_slots - replica.busy_slots)
    return [Slot(id=number, **row) for number, row in enumerate(rows)]
