"""The value of `--database`. SQLAlchemy is not imported here, since that would slow every command."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer

NO_DATABASE = "none"
SQLITE = "sqlite:///"


def without_password(url: str) -> str:
    """The URL as it may be shown. Its query goes too, since that can also hold a password."""
    return url if url.startswith(SQLITE) else re.sub(r"(://[^:/]*):.*@", r"\1:***@", url).partition("?")[0]


def with_absolute_path(url: str, folder: Path) -> str:
    if not url.startswith(SQLITE):
        return url
    return SQLITE + os.path.abspath(folder / os.path.expanduser(url.removeprefix(SQLITE)))


def _check(url: str) -> str:
    if url == NO_DATABASE or (url.startswith(SQLITE) and url.removeprefix(SQLITE) not in ("", ":memory:")):
        return url
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise ValueError(f"expected postgresql://USER@HOST/NAME, {SQLITE}PATH or {NO_DATABASE}")
    # A stray @ would make a part of the password the host's name, which errors show.
    if not re.fullmatch(r"([^@]*@)?(\[[^@\]]*\]|[^@:/]*)(:\d+)?([/?][^@]*)?", rest):
        raise ValueError(
            "expected postgresql://USER:PASSWORD@HOST:PORT/NAME, with any other @ written as %40"
        )
    return f"postgresql://{rest}"


DatabaseUrl = Annotated[str, AfterValidator(_check), PlainSerializer(without_password, when_used="json")]
