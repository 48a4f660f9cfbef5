"""The models and adapters behind the names that a caller may use."""

import asyncio
import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model_runtime.models.checkpoint import is_gguf, resolve
from model_runtime.models.kind import checkpoint_kind
from model_runtime.request import InvalidRequest
from model_runtime.text.vocabulary import Vocabulary
from serve_app.config.fields import show
from serve_app.config.server import ModelConfig
from serve_app.generation.chat.template import ChatTemplate
from serve_app.generation.tokenizing import Codec
from serve_app.http.errors import ApiError
from serve_app.replica.service import Unavailable
from serve_app.tenants.access import Caller

logger = logging.getLogger(__name__)

_RETRY_S = 10.0
_IMPORTING = threading.Lock()  # transformers imports lazily, and not safely from two threads


@dataclass(frozen=True, slots=True)
class ModelText:
    """What the ingress needs of a model that generates."""

    codec: Codec
    template: ChatTemplate
    generation_defaults: Mapping[str, Any]


def load_text(config: ModelConfig) -> ModelText | None:
    """None for an embedding model, whose replicas tokenize for themselves."""
    path = resolve(config.model, config.revision)
    if checkpoint_kind(path) == "embedding":
        return None
    with _IMPORTING:
        from model_runtime.models.tokenizer import load_tokenizer, read_chat_template

        source = read_chat_template(config.chat_template)
        tokenizer = load_tokenizer(path, source)
    codec = Codec(Vocabulary(tokenizer))
    return ModelText(codec, ChatTemplate(codec, source), tokenizer.generation_defaults)


def _evident_kind(config: ModelConfig) -> str | None:
    """Of a model that failed to load. The Hub's cache is not asked: it may lack the file that tells."""
    path = Path(config.model)
    with suppress(OSError):
        if is_gguf(path) or (path / "config.json").exists():
            return checkpoint_kind(path)
    return None


class ServedModel:
    """Starts to load its tokenizer at once. If that fails, other models serve on and this one tries again."""

    def __init__(self, config: ModelConfig, service: Any) -> None:
        self.config, self.service = config, service
        self._retry_at = 0.0
        self._failed_kind: str | None = None
        self._loading = self._start_loading()

    @property
    def loaded(self) -> bool:
        loading = self._current()
        return loading.done() and loading.exception() is None

    async def text(self) -> ModelText | None:
        loading = self._current()
        return loading.result() if loading.done() else await asyncio.wrap_future(loading)

    async def is_kind(self, *, embedding: bool) -> bool:
        """Raises Unavailable if it failed to load, unless it is evidently of the other kind."""
        try:
            return (await self.text() is None) == embedding
        except Unavailable:
            if self._failed_kind == ("decoder" if embedding else "embedding"):
                return False
            raise

    def _current(self) -> Future[ModelText | None]:
        if self._loading.done() and self._loading.exception() and time.monotonic() > self._retry_at:
            self._loading = self._start_loading()
        return self._loading

    def _start_loading(self) -> Future[ModelText | None]:
        future: Future[ModelText | None] = Future()
        future.set_running_or_notify_cancel()  # so that a waiter who hangs up cannot cancel it

        def load() -> None:
            try:
                future.set_result(load_text(self.config))
            except Exception as error:
                logger.error("Cannot load the tokenizer of %s: %s", self.config.name, error)
                self._retry_at = time.monotonic() + _RETRY_S
                self._failed_kind = _evident_kind(self.config)
                future.set_exception(Unavailable(f"The model {self.config.name} could not be loaded."))

        # A daemon, since a download must not hold up the exit.
        threading.Thread(target=load, name="load-tokenizer", daemon=True).start()
        return future


@dataclass(frozen=True, slots=True)
class Target:
    """What a name in `model` stands for."""

    model: ServedModel
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.model.config.name

    def open_to(self, caller: Caller) -> bool:
        config = self.model.config
        if self.adapter is None:
            return caller.may_use(*config.names)
        return config.adapters[self.adapter].allows(caller.tenant) and caller.may_use(
            self.adapter, *config.names
        )


class Catalog:
    def __init__(self, configs: list[ModelConfig], services: Mapping[str, Any]) -> None:
        self.models = [ServedModel(config, services[config.name]) for config in configs]
        self.created = int(time.time())
        self._targets: dict[str, Target] = {}
        for model in self.models:
            self._targets |= dict.fromkeys(model.config.names, Target(model))
            self._targets |= {adapter: Target(model, adapter) for adapter in model.config.adapters}

    def visible(self, caller: Caller) -> dict[str, Target]:
        return {name: target for name, target in self._targets.items() if target.open_to(caller)}

    async def find(self, name: str | None, caller: Caller, *, embedding: bool = False) -> Target:
        """Without a name, the caller's first model of the right kind.

        No other stands in if that one is broken: its vectors or its answers would pass for the first one's.
        """
        if not name:
            for candidate in self.visible(caller).values():
                try:
                    if await candidate.model.is_kind(embedding=embedding):
                        return candidate
                except Unavailable:
                    raise Unavailable(
                        f"The default model, {candidate.name}, could not be loaded. "
                        "To use another, name it in `model`."
                    ) from None
            wanted = "embeds" if embedding else "generates text"
            raise ApiError(404, f"There is no model that {wanted}.", param="model", code="model_not_found")

        target = self._targets.get(name)
        # With adapters there is a choice, and a mistyped name must not fall back to the base model.
        if target is None and len(self.models) == 1 and not self.models[0].config.adapters:
            target = Target(self.models[0])
        if target is None or not target.open_to(caller):
            raise no_such_model(name)
        if (await target.model.text() is None) != embedding:
            does = "generates text, and gives no embeddings" if embedding else "only gives embeddings"
            raise InvalidRequest(f"The model {target.name} {does}.", "model")
        return target


def no_such_model(name: str) -> ApiError:
    """Also the answer for a model that is hidden from the caller."""
    message = f"The model {show(name)} does not exist. /v1/models lists those that do."
    return ApiError(404, message, param="model", code="model_not_found")
