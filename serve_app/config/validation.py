"""Validate JSON with pydantic, and report the first fault as an `InvalidRequest` that names its field."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from model_runtime.errors import InvalidRequest

M = TypeVar("M", bound=BaseModel)

# Pydantic's error types, and what our messages say that the value must be.
_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "string_type": "a string",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
}


def show(value: Any) -> str:
    """A sender's value, short enough for an error message."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, int) and abs(value) > 10**30:
        return "a number that large"
    text = json.dumps(value[:60] if isinstance(value, str) else value, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


class FieldError(ValueError):
    """For validators to raise. `complaint` continues a sentence that begins with the field's name."""

    def __init__(self, complaint: str, code: str | None = None) -> None:
        super().__init__(complaint)
        self.code = code


def wrong_value(expected: str, value: Any) -> FieldError:
    return FieldError(f"must be {expected}, not {show(value)}")


def must_be(expected: str) -> WrapValidator:
    """Report any fault within a value as one error of the whole field. Every union of types needs this."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise wrong_value(expected, value) from None

    return WrapValidator(check)


WHOLE_FLOATS = BeforeValidator(lambda value: int(value) if type(value) is float and value % 1 == 0 else value)
"""Lets an integer be written as 5.0, which is the only coercion that we make."""

Integer = Annotated[int, WHOLE_FLOATS]


class JsonObject(BaseModel):
    """An object in a request. Types are strict, null means absent, and unknown keys are passed over."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class TrackedObject(JsonObject):
    """An object that remembers which fields were sent, so that unknown ones can be reported or refused."""

    _sent: tuple[str, ...] = PrivateAttr(())  # in the sender's order

    @model_validator(mode="wrap")
    @classmethod
    def _remember_sent(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        model = handler(data)
        model._sent = tuple([name for name, value in data.items() if value is not None])
        return model

    def unknown_fields(self, *unused: str) -> Iterator[str]:
        """The fields that were sent but are not declared, and those of `unused` that were sent."""
        known = self.model_fields_set.difference(unused)
        return (name for name in self._sent if name not in known)


def validate(model: type[M], data: Any, path: str = "") -> M:
    """Raises InvalidRequest. `path` is the place of `data` in its request, if it is not the whole."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False)[0], path) from None


def _explain(error: Mapping[str, Any], path: str) -> InvalidRequest:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    param, details = (path + "".join(steps)).removeprefix("."), error.get("ctx", {})
    match error["type"]:
        case "value_error":
            cause = details["error"]
        case "missing":
            cause = FieldError("is required")
        case "literal_error":
            cause = wrong_value(details["expected"].replace("'", '"'), error["input"])
        case "too_long":
            cause = FieldError(f"takes at most {details['max_length']} items")
        case "too_short":
            cause = FieldError("must not be empty")
        case kind if kind in _EXPECTED:
            cause = wrong_value(_EXPECTED[kind], error["input"])
        case _:
            cause = FieldError(f"is not valid: {error['msg']}")
    if isinstance(cause, InvalidRequest):
        return cause
    return InvalidRequest(f"`{param}` {cause}.", param, getattr(cause, "code", None))
