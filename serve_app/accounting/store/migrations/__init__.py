"""Bring a database's tables up to date with Alembic. Each file in versions/ is named REVISION_topic.py."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

VERSION_TABLE = "slotwise_version"
_FOLDER = Path(__file__).parent
_LOCK_ID = int.from_bytes(b"slotwise")


class NewerSchema(Exception):
    """Its text continues a sentence that begins with the database's name."""


def is_current(connection: Connection) -> bool:
    """Raises NewerSchema. Alembic is slow to import, so this does without it."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return False
    known = sorted(path.name.partition("_")[0] for path in _FOLDER.glob("versions/[0-9]*.py"))
    found = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if found and found not in known:
        raise NewerSchema(
            f"is from a newer release: its tables are at version {found}, and this release knows up to "
            f"{known[-1]}. Upgrade Slotwise, or restore a backup"
        )
    return bool(found == known[-1])


def upgrade(connection: Connection) -> None:
    """Apply what is missing, in a write transaction. Processes that start together take turns."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":  # in SQLite, a write transaction excludes all others
        connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": _LOCK_ID})
    if not is_current(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
        command.upgrade(config, "head")
