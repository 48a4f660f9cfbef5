"""What a model's tokens cost."""

import json
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

_PerMillion = Annotated[Decimal, Field(ge=0, le=1_000_000, decimal_places=6)]


class Price(BaseModel):
    """For a million tokens, in the operator's currency. A cost thus has at most 12 decimal places."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt: _PerMillion = Decimal(0)
    cached: _PerMillion = Decimal(0)  # the same as `prompt`, unless it is given
    output: _PerMillion = Decimal(0)

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: object) -> object:
        if isinstance(value, str) and value.startswith("{"):
            value = json.loads(value, parse_float=Decimal)
        elif isinstance(value, str) and all(item.count("=") == 1 for item in value.split(",")):
            value = dict(item.split("=") for item in value.replace(" ", "").split(","))
        if not isinstance(value, dict):
            raise ValueError("expected prompt=X,cached=X,output=X")
        return {"cached": value.get("prompt", 0)} | value

    def cost(self, prompt: int = 0, cached: int = 0, output: int = 0) -> Decimal:
        """The exact cost of these tokens. `prompt` counts those that were not read from the cache."""
        return (prompt * self.prompt + cached * self.cached + output * self.output).scaleb(-6)
