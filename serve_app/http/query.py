"""Validate a request's query string."""

from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from starlette.datastructures import QueryParams

from serve_app.config.validation import validate


class Query(BaseModel):
    """The base of every query's model. Text is converted to each field's type.

    A list is sent by repeating its name, as `a=1&a=2` or, like OpenAI's clients, as `a[]=1&a[]=2`.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def read(cls, params: QueryParams) -> Self:
        """Raises InvalidRequest. Unknown parameters are passed over."""
        fields: dict[str, Any] = {}
        for sent, value in params.multi_items():
            if (name := sent.removesuffix("[]")) in _list_fields(cls):
                fields.setdefault(name, []).append(value)
            else:
                fields[name] = value
        return validate(cls, fields)


@cache
def _list_fields(model: type[Query]) -> frozenset[str]:
    return frozenset(
        name
        for name, schema in model.model_json_schema()["properties"].items()
        if any(option.get("type") == "array" for option in schema.get("anyOf", [schema]))
    )
