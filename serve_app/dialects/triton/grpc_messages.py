"""Translate between gRPC's inference messages and the bodies of the HTTP route."""

import json
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from model_runtime.errors import InvalidRequest
from serve_app.dialects.triton.infer import FINAL_RESPONSE, MAX_TENSORS
from serve_app.dialects.triton.protobufs import MESSAGES
from serve_app.dialects.triton.tensors import MAX_ELEMENTS, to_binary


@dataclass(frozen=True, slots=True)
class Inference:
    model: str
    id: str
    header: bytes  # JSON, which `tensors` follow in the body
    tensors: bytes
    cancels: bool  # it only asks to stop the stream's request that has this id


def parse(kind: str, raw: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(raw)
    except DecodeError:
        raise InvalidRequest("The message is not valid protobuf.") from None


def model_name(name: Any, version: Any) -> str:
    """As in a path, a version other than 1 makes it the name of no model."""
    return str(name) if version in ("", "1") else f"{name}/versions/{version}"


def read_inference(raw: bytes) -> Inference:
    request = parse("InferRequest", raw)
    lists = (request.inputs, request.outputs, request.parameters, request.raw_input_contents)
    if max(map(len, lists)) > MAX_TENSORS or any(len(tensor.shape) > 4 for tensor in request.inputs):
        raise InvalidRequest(f"A request takes {MAX_TENSORS} inputs of 4 dimensions, and as many parameters.")
    if len(request.raw_input_contents) not in (0, len(request.inputs)):
        raise InvalidRequest("`raw_input_contents` must have one entry for each input.")
    inputs, tensors, cancels = [], list(request.raw_input_contents), False
    for index, tensor in enumerate(request.inputs):
        described = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        if tensors:
            described["parameters"] = {"binary_data_size": len(tensors[index])}
        else:
            described["data"] = _typed_contents(tensor)
        inputs.append(described)
        if (tensor.name, tensor.datatype) == ("stop", "BOOL"):
            cancels = any(tensors[index] if tensors else described["data"])
    header = {
        "id": request.id or None,
        "inputs": inputs,
        "outputs": [{"name": output.name} for output in request.outputs],
        "parameters": {
            each.key: value for each in request.parameters for _, value in each.value.ListFields()
        },
    }
    try:
        encoded = json.dumps(header, default=bytes.decode).encode()
    except (UnicodeDecodeError, TypeError):
        raise InvalidRequest("The request holds text that is not UTF-8.") from None
    name = model_name(request.model_name, request.model_version)
    return Inference(name, str(request.id), encoded, b"".join(tensors), cancels)


def _typed_contents(tensor: Any) -> list[Any]:
    lists = [values for _, values in tensor.contents.ListFields()]
    if sum(map(len, lists)) > MAX_ELEMENTS:
        raise InvalidRequest(f"`inputs` may hold {MAX_ELEMENTS} values in all.")
    return [value for values in lists for value in values]


def write_response(written: dict[str, Any]) -> Any:
    """`written` is an `InferResponse` whose tensors have `data`."""
    response = MESSAGES["InferResponse"](
        **{key: written[key] for key in ("model_name", "model_version", "id")}
    )
    for key, value in written["parameters"].items():
        response.parameters.add(
            key=key, value={"bool_param" if isinstance(value, bool) else "string_param": value}
        )
    for tensor in written["outputs"]:
        response.outputs.add(name=tensor["name"], datatype=tensor["datatype"], shape=tensor["shape"])
        response.raw_output_contents.append(to_binary(tensor["datatype"], tensor["data"]))
    return response


def write_stream_response(written: dict[str, Any], request_id: str) -> Any:
    """An error ends one request, and not the stream."""
    if "error" not in written:
        return MESSAGES["StreamResponse"](infer_response=write_response(written))
    last = {"id": request_id, "parameters": [{"key": FINAL_RESPONSE, "value": {"bool_param": True}}]}
    return MESSAGES["StreamResponse"](error_message=written["error"], infer_response=last)
