"""The ledger, as a Ray Serve deployment."""

import threading
from typing import Any

from serve_app.accounting.background import in_background
from serve_app.accounting.ledger import Ledger
from serve_app.cluster.console import Console
from serve_app.cluster.settings import DeployTarget
from serve_app.config.server import ServerConfig


class LedgerReplica:
    async def __init__(self, config: ServerConfig, target: DeployTarget) -> None:  # type: ignore[misc]
        Console(target.console, config)
        self._ledger = Ledger()
        if target.watch:
            threading.Thread(
                target=target.watch, args=(target, self._ledger), name="config", daemon=True
            ).start()
        if config.has_keys:
            await self._restore_buckets(config)

    async def _restore_buckets(self, config: ServerConfig) -> None:
        """Late imports spare a server without keys the start and the memory of SQLAlchemy."""
        from serve_app.accounting.saved_buckets import SavedBuckets
        from serve_app.accounting.store.database import open_database

        if database := open_database(config.database):
            saved = SavedBuckets(self._ledger, database)
            await saved.sync()
            in_background(saved.run())

    async def reconfigure(self, user_config: dict[str, str]) -> None:
        """Ray demands this of a deployment with a `user_config`. The ledger's holds only its key."""

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._ledger, method)(*arguments)
