"""The interfaces through which routes use a model, whether it is in this process or behind Ray."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from model_runtime.pooling.inputs import Inputs, PoolingOptions
from model_runtime.request import Delta, GenerationRequest, Share


class Unavailable(RuntimeError):
    """No replica can answer now."""


class ModelFailed(Unavailable):
    """The model could not be loaded, so trying again soon is of no use."""

    def __init__(self, model: str, message: str | None = None) -> None:
        super().__init__(message or f"The model {model} could not be loaded.")
        self.model = model


class HandedBack(RuntimeError):
    """The replica gave up a queued request, for the ingress to send to one that has room."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingRequest:
    request_id: str
    inputs: Inputs
    options: PoolingOptions = PoolingOptions()  # noqa: RUF009 (it is frozen)
    param: str = "input"  # the field that errors name
    first_index: int = 0  # the place of `inputs` in that field
    share: Share
    deadline: float  # Unix time, after which it gets no further turn
    priority: int = 0  # as in `GenerationRequest`
    flex: bool = False
    key_name: str | None = None
    user: str | None = None
    client_request_id: str | None = None


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: list[bytes]  # little-endian float32; from a reranker, each is one score
    prompt_tokens: int


class ModelService(Protocol):
    """One model's replicas."""

    async def window(self) -> int:
        """The window of each request, in tokens; replicas may have lowered it to fit their memory."""

    async def drop_cache(self, tenant: str, replica: str) -> bool:
        """Have one replica forget a tenant's cached blocks in every tier.

        False if it did not confirm that.
        """

    def generate(self, request: GenerationRequest, *, stream: bool) -> AsyncGenerator[list[Delta], None]:
        """Yield deltas in batches until each choice has finished. Closing the generator cancels the request.

        A refusal (InvalidRequest, Overloaded, Unavailable) is raised before the first batch. With `stream`
        the first batch comes promptly, and is empty if the request has to wait.
        """


class EmbeddingService(Protocol):
    async def embed(self, request: EmbeddingRequest) -> Embeddings: ...
