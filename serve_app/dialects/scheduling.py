"""The fields by which a request says how urgent it is."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from serve_app.config.validation import WHOLE_FLOATS, TrackedObject, must_be

_Priority = Annotated[int, Field(ge=-(2**63), lt=2**63), WHOLE_FLOATS, must_be("an integer of 64 bits")]


class SchedulingFields(TrackedObject):
    priority: _Priority = Field(0, description="Orders the requests of one tenant, lowest first.")
    # Any value is accepted, since clients send the names of other providers' tiers.
    service_tier: Annotated[Any, PlainValidator(lambda tier: tier, str)] = Field(
        None, description='"flex" runs on spare capacity only. Any other tier is ignored.'
    )

    @property
    def flex(self) -> bool:
        return bool(self.service_tier == "flex")

    def unknown_fields(self, *unused: str) -> Iterator[str]:
        return super().unknown_fields(*unused, *(() if self.flex else ("service_tier",)))
