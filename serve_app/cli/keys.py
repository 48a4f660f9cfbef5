"""`slotwise keys`: make a key for the tenants file, or list and revoke those of a running server."""

import argparse
from typing import Any

from model_runtime.errors import StartError
from serve_app.config.sources import ConfigError
from serve_app.tenants.file import Limits, check_tenant_name
from serve_app.tenants.keys import as_hash, hash_key, is_key_id, key_id, new_key

_COLUMNS = ("id", "tenant", "name", "source", "expires")


def run_keys(arguments: argparse.Namespace) -> int:
    try:
        if getattr(arguments, "tenant", None) is not None:
            check_tenant_name(arguments.tenant)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    {"new": _new, "list": _list, "revoke": _revoke}[arguments.action](arguments)
    return 0


def _new(arguments: argparse.Namespace) -> None:
    key = new_key()
    print(f"Key, shown only this once:\n\n{key}\n\nFor the tenants file:\n")
    print(f'tenants:\n  {arguments.tenant}:\n    keys: ["{hash_key(key)}"]')


def _list(arguments: argparse.Namespace) -> None:
    from serve_app.cli.remote import call, print_table

    path = f"/admin/tenants/{arguments.tenant}/keys" if arguments.tenant else "/admin/keys"
    response = call(arguments, "GET", path)
    if arguments.format == "json":
        print(response.text)
        return
    rows = [[*(key.get(name, "-") for name in _COLUMNS), _limits(key)] for key in response.json()["data"]]
    print_table([*_COLUMNS, "limits"], rows, text_columns=len(_COLUMNS) + 1)


def _limits(key: dict[str, Any]) -> str:
    values = key | ({"models": f"[{','.join(key['models'])}]"} if "models" in key else {})
    return " ".join(f"{name}={values[name]}" for name in Limits.model_fields if name in key) or "-"


def _revoke(arguments: argparse.Namespace) -> None:
    """A key or a hash is turned into its id here, so that it is never sent."""
    from serve_app.cli.remote import call

    given = arguments.key.strip()
    id = given if is_key_id(given) else key_id(as_hash(given))
    owners = {key["id"]: key["tenant"] for key in call(arguments, "GET", "/admin/keys").json()["data"]}
    if id not in owners:
        raise StartError("the server has no such key, or has revoked it; see `slotwise keys list`")
    call(arguments, "DELETE", f"/admin/tenants/{owners[id]}/keys/{id}")
    print(f"Revoked {id} of {owners[id]}.")
