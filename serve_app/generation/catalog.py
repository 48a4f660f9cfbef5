"""The models and adapters behind the names that a caller may use."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from model_runtime.errors import InvalidRequest
from model_runtime.models.checkpoint import resolve_text
from model_runtime.models.kind import ModelKind, checkpoint_kind
from model_runtime.models.vision.layouts import read_vision
from model_runtime.text.vocabulary import Vocabulary
from serve_app.config.server import ModelConfig
from serve_app.config.validation import show
from serve_app.generation.chat.pictures import Eyes
from serve_app.generation.chat.template import ChatTemplate
from serve_app.generation.errors import ModelNotFound
from serve_app.generation.tokenizing import Codec
from serve_app.replica.service import ModelFailed, Unavailable
from serve_app.tenants.access import Caller

logger = logging.getLogger(__name__)

StartFailures = Callable[[], Awaitable[Mapping[str, str]]]
"""Gives the reason for each model whose replicas could not start."""

_RETRY_S = 10.0
_DOES = {
    ModelKind.GENERATING: "generates text",
    ModelKind.EMBEDDING: "gives embeddings",
    ModelKind.RERANKING: "ranks documents",
}
_IMPORTING = threading.Lock()  # transformers imports lazily, and not safely from two threads


@dataclass(frozen=True, slots=True)
class ModelText:
    """What the ingress needs of a model that generates."""

    codec: Codec
    template: ChatTemplate
    generation_defaults: Mapping[str, Any]
    eyes: Eyes | None = None  # if it takes pictures


def load_text(config: ModelConfig) -> ModelText | ModelKind:
    """Only the kind of a model that does not generate, since its replicas tokenize for themselves."""
    path = resolve_text(config.model, config.revision)
    if (kind := checkpoint_kind(path)) is not ModelKind.GENERATING:
        return kind
    with _IMPORTING:
        from model_runtime.models.tokenizer import load_tokenizer, read_chat_template

        source = read_chat_template(config.chat_template)
        tokenizer = load_tokenizer(path, source)
    codec = Codec(Vocabulary(tokenizer))
    vision = read_vision(path) if config.images else None
    eyes = None
    if vision and codec.backend.id_to_token(vision.token):
        eyes = Eyes(vision, codec.backend.id_to_token, config.max_image_tokens)
    return ModelText(codec, ChatTemplate(codec, source), tokenizer.generation_defaults, eyes)


def _reads_alike(one: ModelConfig, other: ModelConfig) -> bool:
    return (one.chat_template, one.max_image_tokens) == (other.chat_template, other.max_image_tokens)


class ServedModel:
    """A model as the ingress knows it. Its tokenizer loads in the background, and again after a failure."""

    def __init__(self, config: ModelConfig, service: Any, before: "ServedModel | None" = None) -> None:
        """`before` is the same model under an earlier config, whose tokenizer may still do."""
        self.config, self.service = config, service
        self.failure: str | None = None  # why its files could not be loaded, until they can
        self.last_window: int | None = config.ctx_size or None  # as its replicas last reported it
        self._retry_at = 0.0
        self._failed_kind: ModelKind | None = None  # of a model that failed to load, if its files tell
        if before and before.service is service and before.loaded and _reads_alike(before.config, config):
            self._loading: Future[ModelText | ModelKind] = before._loading
            self.last_window = before.last_window
        else:
            self._loading = self._start_loading()

    @property
    def loaded(self) -> bool:
        loading = self._current()
        return loading.done() and loading.exception() is None

    @property
    def takes_pictures(self) -> bool:
        text = self._loading.result() if self.loaded else None
        return isinstance(text, ModelText) and text.eyes is not None

    async def kind(self) -> ModelKind:
        """Waits for the model to load. Raises Unavailable if that failed."""
        loaded = await self._loaded_text()
        return loaded if isinstance(loaded, ModelKind) else ModelKind.GENERATING

    async def text(self) -> ModelText:
        """Only for a model that generates."""
        text = await self._loaded_text()
        assert isinstance(text, ModelText)
        return text

    async def is_kind(self, kind: ModelKind) -> bool:
        """Raises Unavailable if it failed to load, unless its files show that it is of another kind."""
        try:
            return await self.kind() is kind
        except Unavailable:
            if self._failed_kind not in (None, kind):
                return False
            raise

    async def _loaded_text(self) -> ModelText | ModelKind:
        loading = self._current()
        return loading.result() if loading.done() else await asyncio.wrap_future(loading)

    def _current(self) -> Future[ModelText | ModelKind]:
        if self._loading.done() and self._loading.exception() and time.monotonic() > self._retry_at:
            self._loading = self._start_loading()
        return self._loading

    def _start_loading(self) -> Future[ModelText | ModelKind]:
        future: Future[ModelText | ModelKind] = Future()
        future.set_running_or_notify_cancel()  # so that a waiter who hangs up cannot cancel it

        def load() -> None:
            try:
                text = load_text(self.config)
            except Exception as error:
                logger.error("Cannot load the tokenizer of %s: %s", self.config.name, error)
                self._retry_at = time.monotonic() + _RETRY_S
                self._failed_kind = self.config.kind
                self.failure = str(error).partition("\n")[0] or type(error).__name__
                future.set_exception(ModelFailed(self.config.name))
            else:
                self.failure = None
                future.set_result(text)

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
    def __init__(
        self,
        configs: list[ModelConfig],
        services: Mapping[str, Any],
        start_failures: StartFailures | None = None,
    ) -> None:
        self._start_failures = start_failures
        self.created = int(time.time())
        self._list([ServedModel(config, services[config.name]) for config in configs])

    async def wait_until_loaded(self) -> None:
        """Until each model's tokenizer has loaded, or has failed to."""
        await _settled(self.models)

    async def update(self, configs: list[ModelConfig], services: Mapping[str, Any]) -> None:
        """The new names appear together, once their tokenizers have loaded."""
        before = {model.config.name: model for model in self.models}
        models = [ServedModel(each, services[each.name], before.get(each.name)) for each in configs]
        await _settled(models)
        self._list(models)

    def _list(self, models: list[ServedModel]) -> None:
        self.models = models
        self._targets: dict[str, Target] = {}
        for model in self.models:
            self._targets |= dict.fromkeys(model.config.names, Target(model))
            self._targets |= {adapter: Target(model, adapter) for adapter in model.config.adapters}

    def visible(self, caller: Caller) -> dict[str, Target]:
        return {name: target for name, target in self._targets.items() if target.open_to(caller)}

    async def failures(self) -> dict[str, str]:
        """The reason for each model that could not be loaded. It may name paths, so it is only for admins."""
        reasons = {
            model.config.name: model.failure for model in self.models if not model.loaded and model.failure
        }
        return {**reasons, **(await self._start_failures() if self._start_failures else {})}

    async def find(self, name: str | None, caller: Caller, kind: ModelKind) -> Target:
        """The target called `name`, or without a name the caller's first model of that kind.

        If that model is broken, no other replaces it: its vectors or answers would pass for the first one's.
        """
        if not name:
            for candidate in self.visible(caller).values():
                try:
                    if await candidate.model.is_kind(kind):
                        return candidate
                except Unavailable:
                    raise ModelFailed(
                        candidate.model.config.name,
                        f"The default model, {candidate.name}, could not be loaded. "
                        "To use another, name it in `model`.",
                    ) from None
            raise ModelNotFound(f"There is no model that {_DOES[kind]}.")

        target = self._targets.get(name)
        # With adapters there is a choice, and a mistyped name must not fall back to the base model.
        if target is None and len(self.models) == 1 and not self.models[0].config.adapters:
            target = Target(self.models[0])
        if target is None or not target.open_to(caller):
            raise no_such_model(name)
        if (actual := await target.model.kind()) is not kind:
            raise InvalidRequest(f"The model {target.name} only {_DOES[actual]}.", "model")
        return target


async def _settled(models: list[ServedModel]) -> None:
    await asyncio.gather(*(model.kind() for model in models), return_exceptions=True)


def no_such_model(name: str) -> ModelNotFound:
    return ModelNotFound(f"The model {show(name)} does not exist. /v1/models lists those that do.")
