"""Types of fields that several dialects use."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field, GetPydanticSchema, PlainValidator, TypeAdapter
from pydantic.json_schema import SkipJsonSchema
from pydantic_core.core_schema import no_info_plain_validator_function

from serve_app.config.fields import TokenId
from serve_app.config.validation import FieldError, show, wrong_value
from serve_app.generation.planning import MAX_CHOICES
from serve_app.generation.prompts import PromptContent
from serve_app.generation.workers import checkpoint

T = TypeVar("T")

TEXT_ONLY = "this server takes text, and pictures as parts of a message's content"
_MOST_REPORTED = 128  # names in `ignored`, and characters of each


def _checked_only_by(check: Callable[[Any], Any]) -> GetPydanticSchema:
    return GetPydanticSchema(
        lambda kind, schema_of: no_info_plain_validator_function(
            check, json_schema_input_schema=schema_of(kind)
        )
    )


def _is_list(given: Any) -> Any:
    if not isinstance(given, list):
        raise wrong_value("a list", given)
    return given


def _is_object(given: Any) -> Any:
    if not isinstance(given, dict):
        raise wrong_value("an object", given)
    return given


UncheckedValues = Annotated[dict[str, T], _checked_only_by(_is_object)]
UncheckedItems = Annotated[list[T], _checked_only_by(_is_list)]
Unchecked = Annotated[T, _checked_only_by(lambda value: value)]
"""Documented as T, but neither validated nor copied: for what is checked later, and for bulk output.

Pydantic holds the GIL while it validates, so millions of log probabilities would stall every stream.
"""

Unsupported = SkipJsonSchema[Any]
"""The type of a field whose silent loss would make the answer wrong. Annotate it with `refused`."""


def refused(reason: str, unless: object = None) -> AfterValidator:
    """Refuse any value but `unless` and the empty ones, which ask for nothing."""

    def check(value: Any) -> None:
        if value and value != unless:
            raise FieldError(f"is not supported: {reason}", "unsupported_parameter")

    return AfterValidator(check)


def unsupported_content(kind: str) -> FieldError:
    complaint = f"is of type {show(kind)}, which is not taken here: {TEXT_ONLY}"
    return FieldError(complaint, "unsupported_content")


def text_or_parts(read_part: Callable[[Any], T], documented_as: Any) -> PlainValidator:
    """Validates content that is a list of parts, or one string, which `read_part` then gets."""

    def checked_part(part: Any) -> T:
        checkpoint()
        return read_part(part)

    parts = TypeAdapter(Annotated[list[Annotated[Any, PlainValidator(checked_part)]], Field(fail_fast=True)])

    def read(content: Any) -> list[T]:
        if not isinstance(content, str | list):
            raise wrong_value("a string or a list of content parts", content)
        return [read_part(content)] if isinstance(content, str) else parts.validate_python(content)

    return PlainValidator(read, str | list[documented_as])


def _text_or_list(given: Any) -> PromptContent:
    if not isinstance(given, str | list):
        raise wrong_value("text or a list of token ids", given)
    return given


def _batch(given: Any) -> list[PromptContent]:
    is_batch = isinstance(given, list) and bool(given) and all(isinstance(item, str | list) for item in given)
    return given if is_batch else [_text_or_list(given)]


# Token ids are checked against the model's vocabulary, as the prompt is tokenized.
_Content = str | list[TokenId | str]
TextOrTokens = Annotated[PromptContent, PlainValidator(_text_or_list, _Content)]
Prompts = Annotated[
    list[PromptContent],
    PlainValidator(_batch, _Content | Annotated[list[_Content], Field(min_length=1, max_length=MAX_CHOICES)]),
    Field(description="Text, token ids or a mixture. A list of texts or of lists is a batch."),
]


def bounded_names(names: Iterable[str]) -> list[str]:
    """Limit a list of ignored fields, since a response may repeat it for each choice."""
    return [name[:_MOST_REPORTED] for name in islice(names, _MOST_REPORTED)]
