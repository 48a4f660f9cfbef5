"""End the open requests of a key that is revoked."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from serve_app.tenants.registry import TenantRegistry


class KeyRevoked(Exception):
    pass


class OpenRequests:
    """To be used from one event loop. Each request has a timeout, which a revocation sets to now."""

    def __init__(self, registry: TenantRegistry) -> None:
        self._registry = registry
        self._keys: dict[asyncio.Timeout, str | None] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        registry.on_revocation = self._wake

    @contextlib.asynccontextmanager
    async def until_revoked(self, key_id: str | None) -> AsyncIterator[None]:
        """Cancel the block if the key is revoked, and then raise KeyRevoked."""
        self._loop = asyncio.get_running_loop()
        if key_id in self._registry.snapshot.stored.revoked:
            raise KeyRevoked
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._keys[timeout] = key_id
                yield
        except TimeoutError:
            if timeout.expired():
                raise KeyRevoked from None
            raise
        finally:
            self._keys.pop(timeout, None)

    def _wake(self) -> None:
        """Called on the registry's thread."""
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._end_revoked)

    def _end_revoked(self) -> None:
        revoked = self._registry.snapshot.stored.revoked
        for timeout in [timeout for timeout, key_id in self._keys.items() if key_id in revoked]:
            del self._keys[timeout]
            timeout.reschedule(0)
