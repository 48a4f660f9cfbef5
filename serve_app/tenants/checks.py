"""Check a tenants file against the server that is to use it, and find the keys in one that is broken."""

import json
import re
from collections.abc import Collection, Iterator, Mapping

from serve_app.accounting.budgets import BUDGET_NAMES
from serve_app.config.sources import suggestion
from serve_app.config.yaml_files import Document, FileError, Location, parse_document
from serve_app.tenants.file import Limits, Tenant, validate_tenants
from serve_app.tenants.keys import HASH_PREFIX

_QUOTED_OR_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(?<!\S)#.*""")


def check_for_server(
    document: Document, model_names: Collection[str] | None, *, has_database: bool
) -> tuple[dict[str, Tenant], list[str]]:
    """Return the tenants, and a message for each name in `models` that is not served. Raises FileError."""
    tenants, unknown = validate_tenants(document).tenants, []
    for place, limits in _all_limits(tenants):
        for budget in () if has_database else BUDGET_NAMES:
            if getattr(limits, budget) is not None:
                problem = "a budget needs a database, and the server has none; see --database"
                raise FileError(document.describe((*place, budget), problem))
        for index, name in enumerate(limits.models or ()):
            if model_names is not None and name not in model_names:
                problem = f"the server has no such model{suggestion(name, model_names)}"
                unknown.append(document.describe((*place, "models", index), problem))
    return tenants, unknown


def _all_limits(tenants: Mapping[str, Tenant]) -> Iterator[tuple[Location, Limits]]:
    for name, tenant in tenants.items():
        yield ("tenants", name), tenant
        for index, key in enumerate(tenant.keys):
            yield ("tenants", name, "keys", index), key


def hashes_left(content: bytes) -> set[str] | None:
    """The hashes that a broken file holds outside its comments, even if it is not YAML.

    None if it has neither a hash nor a tenant: it has then been lost rather than edited.
    """
    text = content.decode(json.detect_encoding(content), errors="replace").replace("\r", "\n")
    if digests := re.findall("[0-9a-f]{64}", _QUOTED_OR_COMMENT.sub(r"\1", text).lower()):
        return {HASH_PREFIX + digest for digest in digests}
    try:
        tenants = parse_document(content, "").data.get("tenants")
    except FileError:
        return None
    return set() if isinstance(tenants, dict) else None
