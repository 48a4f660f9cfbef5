"""The OpenAPI document. Generation settings come from their declaration, like the parser that reads them."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from model_runtime.request import StopReason
from model_runtime.settings import DECLARATIONS, Settings
from serve_app.config.fields import MAX_STRING_CHARACTERS, MAX_STRINGS, TYPES
from serve_app.dialects.openai.embeddings import MAX_INPUTS
from serve_app.generation.chat.messages import MAX_MESSAGES, ROLES
from serve_app.generation.chat.tools import MAX_TOOLS, TOOL_NAME

if TYPE_CHECKING:
    from serve_app.http.table import Operation

Schema = dict[str, Any]

TEXT, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
BOOLEAN, OBJECT, NULL = {"type": "boolean"}, {"type": "object"}, {"type": "null"}
_SHORT_TEXT = TEXT | {"maxLength": MAX_STRING_CHARACTERS}
_TOKEN = INTEGER | {"minimum": 0}
_GENERATING = ("Chat", "Completion", "LlamaCompletion", "Triton")
_ERRORS = {
    "400": "The request is wrong; `param` names the field.",
    "401": "The key is missing, wrong or expired.",
    "403": "The key or the page's origin may not do this.",
    "404": "There is no such model, or the caller may not use it.",
    "413": "The body is over 8 MiB.",
    "429": "The tenant is over a quota; see Retry-After.",
    "503": "The model is loading or overloaded; see Retry-After.",
}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": items, **limits}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _enum(*values: str) -> Schema:
    return TEXT | {"enum": list(values)}


def _object(required: dict[str, Schema], **optional: Schema) -> Schema:
    return OBJECT | {"properties": required | optional} | ({"required": list(required)} if required else {})


def _setting(name: str) -> Schema:
    kind, declared = TYPES[name], DECLARATIONS[name]
    if name in MAX_STRINGS:
        schema = _either(_SHORT_TEXT, _list(_SHORT_TEXT, maxItems=MAX_STRINGS[name]))
    elif get_origin(kind) is Literal:
        schema = _enum(*get_args(kind))
    elif name in _SHAPED_SETTINGS:
        schema = _SHAPED_SETTINGS[name]
    else:
        schema = _PLAIN_TYPES[kind]
    bounds = {"minimum": declared.minimum, "maximum": declared.maximum, "default": getattr(Settings(), name)}
    return schema | {key: value for key, value in bounds.items() if value not in (None, ())}


_PLAIN_TYPES: dict[type, Schema] = {bool: BOOLEAN, int: INTEGER, float: NUMBER, str: _SHORT_TEXT}
_BIAS = _either(NUMBER, {"const": False})
_SHAPED_SETTINGS: dict[str, Schema] = {
    "samplers": _either(TEXT, _list(TEXT)),
    "grammar": TEXT,
    "logit_bias": _either(
        OBJECT | {"propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": _BIAS},
        _list({"type": "array", "prefixItems": [_either(_TOKEN, TEXT), _BIAS], "minItems": 2, "maxItems": 2}),
    ),
}


def _settings() -> dict[str, Schema]:
    fields = {
        spelling: _setting(name)
        | {"description": declared.meaning if spelling == name else f"Same as `{name}`."}
        for name, declared in DECLARATIONS.items()
        for spelling in (name, *declared.aliases)
    }
    return fields | {
        "logprobs": _either(BOOLEAN, _setting("top_logprobs")) | {"description": "True, or `top_logprobs`."},
        "regex": TEXT | {"description": "A regular expression that the output must match."},
        "json_schema": _either(OBJECT, TEXT) | {"description": "A JSON Schema that the output must follow."},
        "response_format": _object(
            {"type": _enum("text", "json_object", "json_schema")},
            json_schema=_object({"schema": OBJECT}, name=TEXT, strict=BOOLEAN),
        ),
    }


def _requests() -> dict[str, Schema]:
    settings = _settings()
    sequence = _either(TEXT, _list(_either(_TOKEN, TEXT)))
    prompt = _either(sequence, _list(sequence, minItems=1, maxItems=256))
    streaming = {"stream": BOOLEAN, "stream_options": _object({}, include_usage=BOOLEAN)}
    named = _object({"type": _enum("function"), "function": _object({"name": TEXT})})
    function = _object(
        {"name": TEXT | {"pattern": f"^{TOOL_NAME}$"}}, description=TEXT, parameters=OBJECT, strict=BOOLEAN
    )
    allowed = _object({"mode": _enum("auto", "required"), "tools": _list(named)})
    message = _object(
        {"role": _enum(*ROLES)},
        content=_either(TEXT, _list(_object({"type": _enum("text"), "text": TEXT})), NULL),
        name=TEXT,
        reasoning_content=TEXT,
        tool_calls=_list(_ref("ToolCall")),
        tool_call_id=TEXT,
    )
    messages = {"messages": _list(message, minItems=1, maxItems=MAX_MESSAGES)}
    conversation = {
        "model": TEXT,
        "tools": _list(_object({"type": _enum("function"), "function": function}), maxItems=MAX_TOOLS),
        "tool_choice": _either(
            _enum("none", "auto", "required"),
            named,
            _object({"type": _enum("allowed_tools"), "allowed_tools": allowed}),
        ),
        "parallel_tool_calls": BOOLEAN,
        "chat_template_kwargs": OBJECT,
        "reasoning_effort": TEXT,
        "add_generation_prompt": BOOLEAN,
        "continue_final_message": BOOLEAN,
    }
    tokens = _list(_TOKEN, minItems=1)
    return {
        "ChatRequest": _object(
            messages,
            **conversation,
            **streaming,
            reasoning_format=_enum("auto", "deepseek", "none"),
            **settings,
        ),
        "CompletionRequest": _object({"prompt": prompt}, model=TEXT, echo=BOOLEAN, **streaming, **settings),
        "EmbeddingRequest": _object(
            {
                "input": _either(
                    TEXT, tokens, *(_list(i, minItems=1, maxItems=MAX_INPUTS) for i in (TEXT, tokens))
                )
            },
            model=TEXT,
            encoding_format=_enum("float", "base64"),
            dimensions=INTEGER | {"minimum": 1},
        ),
        "LlamaCompletionRequest": _object(
            {"prompt": prompt}, model=TEXT, stream=BOOLEAN, response_fields=_list(TEXT), **settings
        ),
        "TokenizeRequest": _object(
            {"content": sequence}, model=TEXT, add_special=BOOLEAN, parse_special=BOOLEAN, with_pieces=BOOLEAN
        ),
        "DetokenizeRequest": _object({"tokens": _list(_TOKEN)}, model=TEXT),
        "TemplateRequest": _object(messages, **conversation),
        "TritonRequest": _object(
            {"text_input": prompt},
            id=TEXT,
            exclude_input_in_output=BOOLEAN,
            return_log_probs=BOOLEAN,
            parameters=_object({}, **settings),
            **settings,
        ),
    }


def _responses() -> dict[str, Schema]:
    report = {"timings": _ref("Timings"), "slotwise": _ref("Report")}
    reason = _enum("stop", "length", "tool_calls")
    scores = _either(OBJECT, NULL)

    def openai(kind: str, choice: dict[str, Schema]) -> Schema:
        choices = _list(_object({"index": INTEGER, "finish_reason": reason, "logprobs": scores, **choice}))
        envelope = {"id": TEXT, "object": _enum(kind), "created": INTEGER, "model": TEXT}
        return _object(envelope | {"choices": choices, "usage": _ref("Usage")} | report)

    message = _object(
        {"role": _enum("assistant"), "content": _either(TEXT, NULL)},
        reasoning_content=TEXT,
        tool_calls=_list(_ref("ToolCall")),
    )
    llama = _object(
        {},
        content=TEXT,
        tokens=_list(_TOKEN),
        stop=BOOLEAN,
        stop_type=_enum("eos", "word", "limit"),
        stopping_word=TEXT,
        truncated=BOOLEAN,
        generation_settings=OBJECT,
        completion_probabilities=_list(OBJECT),
        **dict.fromkeys(("index", "tokens_predicted", "tokens_evaluated", "tokens_cached"), INTEGER),
        **report,
    )
    vector = _object({"index": INTEGER, "embedding": _either(_list(NUMBER), TEXT)})
    piece = _object({"id": _TOKEN, "piece": _either(TEXT, _list(INTEGER))})
    return {
        "ChatResponse": openai("chat.completion", {"message": message}),
        "CompletionResponse": openai("text_completion", {"text": TEXT}),
        "EmbeddingResponse": _object({"model": TEXT, "data": _list(vector), "usage": OBJECT}),
        "ModelResponse": _object({"id": TEXT, "object": _enum("model"), "created": INTEGER}, parent=TEXT),
        "ModelsResponse": _object({"object": _enum("list"), "data": _list(_ref("ModelResponse"))}),
        "LlamaCompletionResponse": _either(llama, _list(llama)),
        "TokenizeResponse": _object({"tokens": _list(_either(_TOKEN, piece))}),
        "DetokenizeResponse": _object({"content": TEXT}),
        "TemplateResponse": _object({"prompt": TEXT}),
        "SlotsResponse": _list(
            _object({"id": INTEGER, "model": TEXT, "replica": TEXT, "is_processing": BOOLEAN})
        ),
        "TritonResponse": _object({"model_name": TEXT, "text_output": _either(TEXT, _list(TEXT))} | report),
        "HealthResponse": _object({"status": TEXT, "slots_idle": INTEGER, "slots_processing": INTEGER}),
    }


def _parts() -> dict[str, Schema]:
    counts = dict.fromkeys(("seed", "shifts", "dropped_tokens", "truncated_tokens"), INTEGER)
    optional_text = _either(TEXT, NULL)
    return {
        "ToolCall": _object(
            {"id": TEXT, "type": _enum("function"), "function": _object({"name": TEXT, "arguments": TEXT})}
        ),
        "Usage": _object(
            dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), INTEGER),
            prompt_tokens_details=_object({"cached_tokens": INTEGER}),
        ),
        "Timings": OBJECT | {"additionalProperties": NUMBER | {"minimum": 0}},
        "Report": _object(
            counts
            | {
                "stop_reason": _enum(*get_args(StopReason)),
                "adjusted": OBJECT | {"description": "Each value that was clamped."},
                "ignored": _list(TEXT) | {"description": "Each field that had no effect."},
                "replica": TEXT,
            },
            tokens=_list(_TOKEN),
        ),
        "Error": _object(
            {"error": _object({"message": TEXT, "type": TEXT, "param": optional_text, "code": optional_text})}
        ),
    }


def build_document(operations: Sequence["Operation"]) -> Schema:
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Slotwise",
            "version": version("slotwise"),
            "description": "In a request, null means absent. Defaults are those of the neutral preset.",
        },
        "paths": {op.path.replace(":path", ""): {op.method.lower(): _describe(op)} for op in operations},
        "components": {
            "schemas": _requests() | _responses() | _parts(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: "Operation") -> Schema:
    def as_json(schema: Schema) -> Schema:
        return {"application/json": {"schema": schema}}

    content = as_json(_ref(f"{operation.schemas}Response") if operation.schemas else OBJECT)
    if operation.access == "metrics":
        content = {"text/plain": {"schema": TEXT}}
    elif operation.schemas in _GENERATING:
        content["text/event-stream"] = {}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": TEXT | {"minLength": 1}}
        for name in re.findall(r"{(\w+)", operation.path)
    ]
    if operation.path == "/props":
        parameters.append({"name": "model", "in": "query", "schema": TEXT})
    errors = {
        status: {"description": text, "content": as_json(_ref("Error"))} for status, text in _ERRORS.items()
    }
    described = {
        "summary": operation.summary,
        "operationId": operation.handle.__name__.lstrip("_"),
        "parameters": parameters,
        "security": [] if operation.access == "open" else [{"key": []}],
        "responses": {"200": {"description": "The answer.", "content": content}, **errors},
    }
    if operation.method == "POST":
        described["requestBody"] = {"required": True, "content": as_json(_ref(f"{operation.schemas}Request"))}
    return described
