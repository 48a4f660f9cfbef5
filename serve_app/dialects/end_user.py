"""The field by which a tenant says for whom it sends a request."""

import json
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from serve_app.accounting.usage import MAX_LABEL_LENGTH, as_label
from serve_app.config.validation import TrackedObject


def _read_user(given: Any) -> str | None:
    """No value is refused, since some clients send a number, and a label should not fail a request."""
    return as_label(given if isinstance(given, str) else json.dumps(given))


class UserField(TrackedObject):
    user: Annotated[str | None, PlainValidator(_read_user, str)] = Field(
        None, description=f"The end user, for usage reports. It is cut to {MAX_LABEL_LENGTH} characters."
    )
