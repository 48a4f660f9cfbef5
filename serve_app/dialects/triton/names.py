"""TensorRT-LLM's names for a request's fields, where they are not ours."""

from typing import Any

from model_runtime.errors import InvalidRequest
from serve_app.config.constraints import ANY_OBJECT
from serve_app.config.validation import show
from serve_app.http.body import parse_json

GROUPS = ("parameters", "sampling_parameters")
_PREFIX = "sampling_param_"
_RENAMED = {
    "exclude_input_from_output": "exclude_input_in_output",
    "input_ids": "text_input",
    "num_return_sequences": "n",
    "request_output_len": "max_tokens",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "streaming": "stream",
}
_GUIDES = {"json_schema": "json_schema", "regex": "regex", "ebnf_grammar": "grammar"}


def our_name(name: str) -> str:
    name = name.removeprefix(_PREFIX)
    return _RENAMED.get(name, name)


def flattened(sent: dict[str, Any]) -> dict[str, Any]:
    """All fields at the top level, and under our names."""
    fields: dict[str, Any] = {}
    groups = {None: {name: value for name, value in sent.items() if name not in GROUPS}}
    for group, members in (groups | {group: _members(sent, group) for group in GROUPS}).items():
        for name, value in members.items():
            # Unlike `==`, `in` finds a NaN equal to itself.
            if value is not None and fields.setdefault(our_name(name), value) not in (value,):
                raise InvalidRequest(
                    f"{show(name)} is given twice, with different values.", group or name[:256]
                )
    kind, guide = (fields.pop(f"guided_decoding_{part}", None) for part in ("guide_type", "guide"))
    if kind or guide:
        field, value = _constraint(kind, guide)
        if fields.setdefault(field, value) != value:
            raise InvalidRequest(f"`guided_decoding_guide` and `{field}` disagree: give one of them.", field)
    return fields


def _members(sent: dict[str, Any], group: str) -> dict[str, Any]:
    members = sent.get(group)
    if isinstance(members, str) and members.lstrip().startswith(
        "{"
    ):  # as vLLM's backend takes it, in a tensor
        members = parse_json(members.encode())
    if not isinstance(members, dict | None):
        raise InvalidRequest(f"`{group}` must be an object, not {show(members)}.", group)
    return members or {}


def _constraint(kind: Any, guide: Any) -> tuple[str, Any]:
    if kind == "json":
        return "json_schema", ANY_OBJECT
    if not (isinstance(kind, str) and kind in _GUIDES):
        message = f"`guided_decoding_guide_type` must be json, {', '.join(_GUIDES)}, not {show(kind)}."
        raise InvalidRequest(message, "guided_decoding_guide_type")
    if not guide:
        raise InvalidRequest(f"`guided_decoding_guide` is required for {kind}.", "guided_decoding_guide")
    return _GUIDES[kind], guide
