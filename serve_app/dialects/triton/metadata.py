"""Triton's routes for health and metadata."""

from importlib.metadata import version
from typing import Any

from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from model_runtime.settings import DECLARATIONS
from serve_app.config.fields import MAX_STRINGS, TYPES
from serve_app.dialects.operations import health
from serve_app.dialects.triton.infer import OUTPUTS
from serve_app.dialects.triton.paths import LAST_MODEL, MODEL, TRITON_ERRORS, also_with_version
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes
from serve_app.replica.service import ModelFailed

routes = Routes()

_DATATYPES = {bool: "BOOL", int: "INT32", float: "FP32"}
_INPUTS = {
    "text_input": "BYTES",
    **{name: _DATATYPES[TYPES[name]] for name in DECLARATIONS if TYPES[name] in _DATATYPES},
    "seed": "UINT64",
    **dict.fromkeys(("stream", "return_log_probs", "exclude_input_in_output"), "BOOL"),
    **dict.fromkeys(
        ("stop_words", "bad_words", "guided_decoding_guide_type", "guided_decoding_guide"), "BYTES"
    ),
}
_VARIABLE_INPUTS = {"text_input", "stop_words", *MAX_STRINGS}


@routes.get("/v2/health/live", dict[str, bool], access="open", errors=TRITON_ERRORS)
async def server_live(context: RequestContext) -> dict[str, bool]:
    """As `/livez`."""
    return {"live": True}


@routes.get("/v2/health/ready", dict[str, bool], access="open", errors=TRITON_ERRORS)
async def server_ready(context: RequestContext) -> dict[str, bool]:
    """Answer 503 until a model can answer."""
    await health(context)
    return {"ready": True}


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


@routes.get("/v2", ServerMetadata, errors=TRITON_ERRORS)
async def server_metadata(context: RequestContext) -> ServerMetadata:
    """Name the server, and the extensions of Triton's protocol that it has."""
    extensions = ["binary_tensor_data", "generate", "model_configuration", "parameters"]
    return {"name": "slotwise", "version": version("slotwise"), "extensions": extensions}


@routes.get(f"{MODEL}/ready", dict[str, bool], model=ModelKind.GENERATING, errors=TRITON_ERRORS)
async def model_ready(context: RequestContext) -> dict[str, bool]:
    """Answer 200 if the model takes requests."""
    if (name := context.target.model.config.name) in await context.app.catalog.failures():
        raise ModelFailed(name)
    return {"ready": True}


also_with_version(routes, "/ready")


@routes.get(f"{MODEL}/config", dict[str, Any], model=ModelKind.GENERATING, errors=TRITON_ERRORS)
async def model_config(context: RequestContext) -> dict[str, Any]:
    """Give a model's inputs and outputs in the form of Triton's model configuration."""

    def described(tensor: TensorMetadata) -> dict[str, Any]:
        data_type = f"TYPE_{tensor['datatype'].replace('BYTES', 'STRING')}"
        return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"]}

    metadata = await model_metadata(context)
    return {
        "name": metadata["name"],
        "backend": "slotwise",
        "max_batch_size": 0,
        "input": [
            described(each) | {"optional": each["name"] != "text_input"} for each in metadata["inputs"]
        ],
        "output": [described(each) for each in metadata["outputs"]],
        "model_transaction_policy": {"decoupled": True},
    }


also_with_version(routes, "/config")


class TensorMetadata(TypedDict):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


@routes.get(LAST_MODEL, ModelMetadata, model=ModelKind.GENERATING, errors=TRITON_ERRORS)
async def model_metadata(context: RequestContext) -> ModelMetadata:
    """List a model's input and output tensors."""
    return {
        "name": context.target.name,
        "versions": ["1"],
        "platform": "slotwise",
        "inputs": [
            {"name": name, "datatype": datatype, "shape": [-1 if name in _VARIABLE_INPUTS else 1]}
            for name, datatype in _INPUTS.items()
        ],
        "outputs": [
            {"name": name, "datatype": output.datatype, "shape": [-1] * (1 + output.is_list)}
            for name, output in OUTPUTS.items()
        ],
    }


also_with_version(routes, "")
