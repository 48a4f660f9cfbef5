"""What a dialect asks of `GenerationService`. Nothing here depends on how the request arrived."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_app.generation.catalog import Target
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.infill import Infill
from serve_app.generation.prompts import PlainPrompts
from serve_app.tenants.access import Caller


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    id: str
    caller: Caller
    target: Target
    input: PlainPrompts | Infill | Chat
    settings: Mapping[str, Any] = field(default_factory=dict)  # as `SettingFields.settings` gives them
    spellings: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None  # this and the next are only for the usage record
    client_request_id: str | None = None
    deadline: float | None = None  # a Unix time; by default the model's `request_timeout` from now
    priority: int = 0  # as in `GenerationRequest`
    flex: bool = False

    def spelling(self, setting: str) -> str:
        """The name under which the sender gave a setting, which errors and reports use."""
        return self.spellings.get(setting, setting)
