"""What the routes for embeddings and for reranking share."""

from model_runtime.pooling.inputs import Inputs, PoolingOptions
from serve_app.dialects.end_user import UserField
from serve_app.dialects.scheduling import SchedulingFields
from serve_app.http.body import ModelField, RequestBody
from serve_app.http.context import RequestContext
from serve_app.replica.service import EmbeddingRequest, Embeddings

MAX_INPUTS = 2048
MAX_INPUT_LENGTH = 256 * 1024  # characters or ids; a replica tokenizes each input in one piece


class PoolingBody(ModelField, SchedulingFields, UserField, RequestBody):
    pass


async def pool(
    context: RequestContext, body: PoolingBody, param: str, inputs: Inputs, options: PoolingOptions
) -> Embeddings:
    """`param` is the field that holds the inputs."""
    request = EmbeddingRequest(
        request_id=context.id,
        inputs=inputs,
        param=param,
        options=options,
        share=context.caller.share,
        priority=body.priority,
        flex=body.flex,
        key_name=context.caller.key_name,
        user=body.user,
        client_request_id=context.client_request_id,
        deadline=context.deadline(),
    )
    return await context.app.generation.embed(context.caller, context.target, request)
