"""Call a running server for a subcommand that has `--url` and `--api-key`, and print what it answers."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import httpx
from rich.cells import cell_len

from model_runtime.errors import StartError

_TIMEOUT = httpx.Timeout(60, connect=10)


def call(arguments: argparse.Namespace, method: str, path: str, **options: Any) -> httpx.Response:
    """`options` are those of `httpx.request`. Raises StartError unless the server succeeds."""
    url = arguments.url or os.environ.get("SLOTWISE_URL") or "http://127.0.0.1:8000"
    address = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    api_key = (arguments.api_key or os.environ.get("SLOTWISE_API_KEY") or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise StartError("the API key holds a character that no key has")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        response = httpx.request(method, address + path, headers=headers, timeout=_TIMEOUT, **options)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartError(f"cannot reach {address}: {error}") from None
    if response.is_success and "html" not in response.headers.get("content-type", ""):
        return response
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = f"{address} answered {response.status_code}, and not as Slotwise does"
    raise StartError(printable(message))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """The columns after the first `text_columns` hold numbers, and are aligned to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [cell + gaps[i] if i < text_columns else gaps[i] + cell for i, cell in enumerate(line)]
        print("  ".join(cells).rstrip())


def printable(text: str) -> str:
    """Spell out the characters with which a user's text could control the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
