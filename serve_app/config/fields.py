"""The generation settings as a pydantic model, derived from their declaration in `model_runtime.settings`.

Requests and the server's own defaults are both validated by it, so they take the same spellings and values.
"""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args, get_type_hints

from pydantic import (
    AfterValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    create_model,
    model_validator,
)

from model_runtime.errors import InvalidRequest
from model_runtime.sampling.chain import parse_samplers
from model_runtime.settings import DECLARATIONS, Settings
from serve_app.config.constraints import CONSTRAINTS
from serve_app.config.validation import (
    WHOLE_FLOATS,
    TrackedObject,
    must_be,
    show,
    validate,
    wrong_value,
)

MAX_STRING_CHARACTERS = 256
MAX_STRINGS = {"stop": 64, "dry_sequence_breakers": 64, "bad_words": 1024}
BAN = -100.0
MAX_STOP_TOKENS = 256
_INT32_MAX = 2**31 - 1

SPELLINGS: dict[str, str] = {
    **{spelling: name for name, declared in DECLARATIONS.items() for spelling in (name, *declared.aliases)},
    **dict.fromkeys(CONSTRAINTS, "grammar"),
    "logprobs": "top_logprobs",
}
"""Each accepted field, and the setting that it gives."""

TYPES: dict[str, Any] = {
    name: get_args(hint)[0] if type(None) in get_args(hint) else hint
    for name, hint in get_type_hints(Settings).items()
}
"""Each setting's type, without None."""

_Text = Annotated[str, Field(max_length=MAX_STRING_CHARACTERS)]
ShortText = Annotated[_Text, must_be(f"text of at most {MAX_STRING_CHARACTERS} characters")]
TokenId = Annotated[int, Field(ge=0)]


def _bias_collection(given: Any) -> Any:
    """Entries are checked by `sum_biases`, since in a request they depend on the model's tokenizer."""
    if not isinstance(given, dict | list | tuple):
        raise wrong_value("an object from token id to bias, or a list of [token id, bias] pairs", given)
    return given


def sum_biases(given: Mapping[Any, Any] | Iterable[Any]) -> tuple[tuple[int, float], ...]:
    """Check `logit_bias`, and give one bias for each token. As in llama.cpp, biases add and a ban stays."""
    biases: dict[int, float] = {}
    for pair in given.items() if isinstance(given, Mapping) else given:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InvalidRequest(f"`logit_bias` holds {show(pair)}, not [token id, bias].", "logit_bias")
        token, bias = pair[0], BAN if pair[1] is False else pair[1]
        if isinstance(token, str) and token.isascii() and token.isdigit() and len(token) <= 10:
            token = int(token)
        if type(token) is not int or not 0 <= token <= _INT32_MAX:
            raise InvalidRequest(f"`logit_bias` names {show(token)}, which is not a token id.", "logit_bias")
        if type(bias) not in (int, float) or not abs(bias) <= sys.float_info.max:
            raise InvalidRequest(f"`logit_bias` must be a finite number, not {show(bias)}.", "logit_bias")
        total = biases.get(token, 0.0) + (-math.inf if bias <= BAN else bias)
        biases[token] = min(total, sys.float_info.max)
    return tuple((token, max(BAN, bias)) for token, bias in biases.items())


def _number(name: str) -> Any:
    low, high = DECLARATIONS[name].minimum, DECLARATIONS[name].maximum

    def check(value: float) -> float | None:
        if (low is not None and value < low) or (high is not None and value > high):
            raise wrong_value(f"at least {low:g}" if high is None else f"from {low:g} to {high:g}", value)
        if (name, value) == ("max_tokens", -1):
            return None
        # Every integer setting counts tokens, so a larger value means the same, and kernels hold 32 bits.
        return max(-_INT32_MAX, min(value, _INT32_MAX)) if TYPES[name] is int else value

    bounds: Any = {key: bound for key, bound in (("minimum", low), ("maximum", high)) if bound is not None}
    kind = Annotated[int, WHOLE_FLOATS] if TYPES[name] is int else float
    return Annotated[kind, AfterValidator(check), Field(json_schema_extra=bounds)]


def _strings(most: int) -> Any:
    # Not strict, so that the tuple of a default that is parsed already counts as a list.
    several = Annotated[list[_Text], Field(max_length=most, fail_fast=True, strict=False)]
    expected = f"a string or a list of at most {most} strings, of at most {MAX_STRING_CHARACTERS} characters"
    return Annotated[_Text | several, must_be(expected)]


def _non_empty(strings: str | list[str]) -> tuple[str, ...]:
    return tuple(filter(None, [strings] if isinstance(strings, str) else strings))


_Bias = float | Literal[False]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE_FLOATS, must_be("an integer of 64 bits")]

# The fields whose type does not follow from their setting's. Each gives that setting's value.
_SPECIAL_TYPES: dict[str, Any] = {
    "seed": Annotated[_Seed, AfterValidator(lambda seed: None if seed == -1 else seed % 2**64)],
    "samplers": Annotated[
        _strings(64), AfterValidator(lambda s: parse_samplers(s if isinstance(s, str) else _non_empty(s)))
    ],
    "logit_bias": Annotated[
        Any, PlainValidator(_bias_collection, dict[str, _Bias] | list[tuple[TokenId | str, _Bias]])
    ],
    "n_probs": Annotated[_number("top_logprobs"), AfterValidator(lambda count: count or None)],
    "logprobs": Annotated[bool | _number("top_logprobs"), must_be("true, false or from 0 to 20")],
    "temperature": Annotated[_number("temperature"), AfterValidator(lambda value: max(value, 0.0))],
    "stop_token_ids": Annotated[
        list[Annotated[int, Field(ge=0, le=_INT32_MAX, strict=True)]],
        Field(max_length=MAX_STOP_TOKENS, fail_fast=True, strict=False),
        must_be(f"a list of at most {MAX_STOP_TOKENS} token ids"),
        AfterValidator(tuple),
    ],
    **{
        field: Annotated[Any, PlainValidator(constraint.read, constraint.documented_as)]
        for field, constraint in CONSTRAINTS.items()
    },
}
_DESCRIPTIONS = {
    "logprobs": "True, or the same as `top_logprobs`.",
    **{field: constraint.description for field, constraint in CONSTRAINTS.items() if constraint.description},
}


def _field(spelling: str, name: str) -> Any:
    """The type and the description of one spelling of the setting `name`."""
    if kind := _SPECIAL_TYPES.get(spelling) or _SPECIAL_TYPES.get(name):
        pass
    elif name in MAX_STRINGS:
        kind = Annotated[_strings(MAX_STRINGS[name]), AfterValidator(_non_empty)]
    elif TYPES[name] in (int, float):
        kind = _number(name)
    else:
        kind = ShortText if TYPES[name] is str else TYPES[name]
    meaning = DECLARATIONS[name].meaning if spelling == name else f"Same as `{name}`."
    return kind, Field(getattr(Settings(), name), description=_DESCRIPTIONS.get(spelling, meaning))


if TYPE_CHECKING:
    _DeclaredFields = TrackedObject
else:
    _DeclaredFields = create_model(
        "DeclaredFields",
        __base__=TrackedObject,
        **{field: _field(field, name) for field, name in SPELLINGS.items()},
    )


class SettingFields(_DeclaredFields):
    """Every generation setting, under each of its spellings."""

    _spellings: dict[str, str] = PrivateAttr()
    _sent_settings: list[str] = PrivateAttr()  # apart, since a body may have a million other fields

    @model_validator(mode="wrap")
    @classmethod
    def _remember_spellings(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        model = handler(data)
        model._sent_settings = [field for field in model._sent if field in SPELLINGS]
        given = [field for field in model._sent_settings if data[field] not in ("", {})]
        model._spellings = {SPELLINGS[field]: field for field in given}
        return model

    def spellings(self) -> dict[str, str]:
        """The field in which each setting was sent."""
        return self._spellings

    def settings(self) -> dict[str, Any]:
        """The values sent, by their names in `Settings`. `logit_bias` has yet to go through `sum_biases`.

        None unsets a default: `seed: -1` gives it, as do `max_tokens: -1` and `logprobs: false`.
        """
        sent = {field: getattr(self, field) for field in self._sent_settings}
        switch = sent.pop("logprobs") if isinstance(sent.get("logprobs"), bool) else None
        values: dict[str, Any] = {}
        spelled: dict[str, str] = {}
        for field, value in sent.items():
            name = SPELLINGS[field]
            if name in values and value in (None, ()):
                continue
            if values.get(name) not in (None, (), value):
                raise InvalidRequest(f"`{spelled[name]}` and `{field}` disagree: give one of them.", field)
            values[name], spelled[name] = value, field

        if switch is False and values.get("top_logprobs"):
            field = spelled["top_logprobs"]
            raise InvalidRequest(f"`{field}` asks for log probabilities, but `logprobs` is false.", field)
        if switch is not None:
            values["top_logprobs"] = (values.get("top_logprobs") or 0) if switch else None
        return values


def parse_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values for `Settings`, from an object that holds nothing else. Raises InvalidRequest."""
    for field in given:
        if field not in SPELLINGS:
            raise InvalidRequest(f"{show(field)} is not a setting.", str(field))
    values = validate(SettingFields, dict(given)).settings()
    if "logit_bias" in values:
        values["logit_bias"] = sum_biases(values["logit_bias"])
    return values
