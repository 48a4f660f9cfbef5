"""POST /v2/models/{name}/infer, where a request's fields and its answer are tensors."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NotRequired

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from model_runtime.errors import InvalidRequest
from model_runtime.models.kind import ModelKind
from serve_app.config.fields import MAX_STRINGS, ShortText
from serve_app.config.validation import JsonObject, show
from serve_app.dialects.fields import UncheckedValues
from serve_app.dialects.generating import Writer, answer
from serve_app.dialects.logprobs import finite
from serve_app.dialects.report import finish_reason, token_usage
from serve_app.dialects.triton.generate import TritonRequest
from serve_app.dialects.triton.names import flattened, our_name
from serve_app.dialects.triton.paths import MODEL, TRITON_ERRORS, also_with_version
from serve_app.dialects.triton.tensors import HEADER_LENGTH, MAX_ELEMENTS, InputTensor, to_binary
from serve_app.generation.events import Update
from serve_app.generation.service import Generation
from serve_app.http.body import RequestBody
from serve_app.http.context import RequestContext
from serve_app.http.encoding import encode_large
from serve_app.http.routing import Routes

MAX_TENSORS = 256
FINAL_RESPONSE = "triton_final_response"

routes = Routes()

_LISTS = {*MAX_STRINGS, "stop_words", "stop_sequences", "stop_token_ids", "guided_choice", "samplers"}


class Output(NamedTuple):
    datatype: str
    value: Callable[[Update], Any]  # of one choice
    is_list: bool = False


OUTPUTS = {
    "text_output": Output("BYTES", lambda update: update.text),
    "finish_reason": Output("BYTES", lambda update: finish_reason(update.end) if update.end else ""),
    "index": Output("INT32", lambda update: update.choice),
    "output_ids": Output("INT32", lambda update: update.tokens, is_list=True),
    "sequence_length": Output("INT32", lambda update: len(update.tokens)),
    "output_log_probs": Output(
        "FP32", lambda update: [finite(s.logprob) for s in update.logprobs], is_list=True
    ),
    "cum_log_probs": Output("FP32", lambda update: sum((finite(s.logprob) for s in update.logprobs), 0.0)),
}


class RequestedOutput(JsonObject):
    name: ShortText
    parameters: UncheckedValues[Any] = Field(default_factory=dict)


class InferRequest(RequestBody):
    """Each input, and each of `parameters`, is a field of `/generate`."""

    id: ShortText | None = None
    parameters: UncheckedValues[Any] = Field(default_factory=dict)
    inputs: list[InputTensor] = Field(max_length=MAX_TENSORS, fail_fast=True)
    outputs: list[RequestedOutput] = Field(default_factory=list, max_length=MAX_TENSORS, fail_fast=True)
    binary: SkipJsonSchema[bytes] = b""  # what follows the JSON in the body

    @classmethod
    def parse_sent(cls, raw: bytes | bytearray, headers: Mapping[str, str]) -> dict[str, Any]:
        length = headers.get(HEADER_LENGTH, str(len(raw)))
        if not (length.isdecimal() and len(length) < 10):
            raise InvalidRequest(f"Inference-Header-Content-Length must be a number, not {show(length)}.")
        return cls.parse(raw[: int(length)]) | {"binary": bytes(raw[int(length) :])}

    def to_generation(self, strict_fields: bool) -> TritonRequest:
        if sum(math.prod(tensor.shape) for tensor in self.inputs) > MAX_ELEMENTS:
            raise InvalidRequest(f"`inputs` may hold {MAX_ELEMENTS} values in all.", "inputs")
        if unknown := [output.name for output in self.outputs if output.name not in OUTPUTS]:
            raise InvalidRequest(
                f"There is no output {show(unknown[0])}, only {', '.join(OUTPUTS)}.", "outputs"
            )
        protocol = ("binary_data_output", "triton_")
        own = {name: value for name, value in self.parameters.items() if not name.startswith(protocol)}
        fields, start = {"parameters": own, "id": self.id}, 0
        for tensor in self.inputs:
            end = start + (tensor.binary_bytes or 0)
            if tensor.name in fields:
                raise InvalidRequest(f"`inputs` cannot have {show(tensor.name)} twice.", "inputs")
            fields[tensor.name], start = _field_value(tensor, tensor.elements(self.binary[start:end])), end
        return TritonRequest.read(TritonRequest.completed(flattened(fields)), strict_fields)


def _field_value(tensor: InputTensor, values: list[Any]) -> Any:
    if tensor.name == "input_ids":
        width = tensor.shape[-1] if tensor.shape else 1
        return [values[start : start + width] for start in range(0, len(values), width or 1)]
    if tensor.name == "stop" and tensor.datatype == "BOOL":  # cancels a request of a gRPC stream
        return None
    return values if our_name(tensor.name) in _LISTS or len(values) != 1 else values[0]


class OutputTensor(TypedDict):
    name: str
    datatype: str
    shape: list[int]
    data: NotRequired[list[Any]]
    parameters: NotRequired[dict[str, int]]


class InferResponse(TypedDict):
    """The last response's `parameters` hold `usage`, `timings` and `slotwise`, each as JSON text."""

    id: str
    model_name: str
    model_version: str
    parameters: dict[str, str | bool]
    outputs: list[OutputTensor]


@routes.post(
    f"{MODEL}/infer", InferRequest, InferResponse,
    media_types=("application/octet-stream",), model=ModelKind.GENERATING, metered=True, errors=TRITON_ERRORS,
)  # fmt: skip
async def infer(context: RequestContext, body: InferRequest) -> None:
    """Continue `text_input`, with the inputs and outputs as tensors."""
    await _answer(context, body, may_stream=False)


also_with_version(routes, "/infer")


async def _stream_infer(context: RequestContext, body: InferRequest) -> None:
    await _answer(context, body, may_stream=True)


# For gRPC alone. It answers with server-sent events if the input `stream` is true.
STREAM_INFER = replace(routes[-1], handler=_stream_infer)


async def _answer(context: RequestContext, body: InferRequest, *, may_stream: bool) -> None:
    request = await context.in_thread(lambda: body.to_generation(context.app.config.strict_fields))
    stream = may_stream and request.stream
    await answer(
        context, request, lambda _, generation: _InferWriter(body, request, generation, stream), stream=stream
    )


class _InferWriter(Writer):
    def __init__(
        self, body: InferRequest, request: TritonRequest, generation: Generation, stream: bool
    ) -> None:
        super().__init__(request, generation)
        if stream:
            self.ignored.remove("stream")
        self._id, self._echoes = body.id or self.id, request.echoes(self.plan)
        by_default = bool(body.parameters.get("binary_data_output"))
        offered = [name for name in OUTPUTS if self.has_logprobs or "log_probs" not in name]
        requested = {each.name: each.parameters.get("binary_data", by_default) for each in body.outputs}
        self._is_binary = requested or dict.fromkeys(offered, by_default)

    def events(self, update: Update) -> list[InferResponse]:
        has_news = update.text or update.tokens or update.end
        return [self._response([update], is_last=update.usage is not None)] if has_news else []

    def whole(self, choices: list[Update]) -> InferResponse:
        return self._response(choices, is_last=True)

    async def send_whole(self, context: RequestContext, choices: list[Update]) -> None:
        def encode() -> bytes:
            response, tensors = self.whole(choices), []
            for output in response["outputs"]:
                if self._is_binary[output["name"]]:
                    tensors.append(to_binary(output["datatype"], output.pop("data")))
                    output["parameters"] = {"binary_data_size": len(tensors[-1])}
            header = encode_large(response)
            if tensors:
                context.response.headers[HEADER_LENGTH] = str(len(header))
            return b"".join([header, *tensors])

        async with context.built(encode) as content:
            is_binary = any(self._is_binary.values())
            await context.response.send(
                content, media_type=f"application/{'octet-stream' if is_binary else 'json'}"
            )

    def _response(self, updates: list[Update], *, is_last: bool) -> InferResponse:
        updates = [replace(each, text=self._echoes.pop(each.choice, "") + each.text) for each in updates]
        ending = {"usage": token_usage(self.generation.usage()), **self.report()} if is_last else {}
        return {
            "id": self._id,
            "model_name": self.model,
            "model_version": "1",
            "parameters": {
                FINAL_RESPONSE: is_last,
                **{key: json.dumps(value) for key, value in ending.items()},
            },
            "outputs": [_tensor(name, updates) for name in self._is_binary],
        }


def _tensor(name: str, updates: Sequence[Update]) -> OutputTensor:
    """It has a row for each choice. Lists are filled up with zeros."""
    output = OUTPUTS[name]
    rows = [output.value(update) for update in updates]
    if not output.is_list:
        return {"name": name, "datatype": output.datatype, "shape": [len(rows)], "data": rows}
    width = max(map(len, rows))
    data = [value for row in rows for value in (*row, *[0] * (width - len(row)))]
    return {"name": name, "datatype": output.datatype, "shape": [len(rows), width], "data": data}
