"""Alembic runs this file for each of its commands."""

from alembic import context

from serve_app.accounting.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
