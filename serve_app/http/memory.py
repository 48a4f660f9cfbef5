"""Bound the memory that requests and responses take in an ingress, for each tenant and in all."""

import asyncio
from collections import defaultdict

from model_runtime.request import MAX_WAITING_PER_TENANT
from serve_app.generation.shared_pool import SharedPool
from serve_app.http.parsing import object_bytes

_COPIES = 8  # bytes for each byte of text: templating copies it, and a character can take four
_BUILDS_PER_TENANT = 2
_TRANSFERS, _TRANSFERS_PER_TENANT = 32, 4
_MAX_UNREAD = 64  # waiting bodies of one tenant, of which the HTTP server has buffered the beginning


def parsed_bytes(raw: bytes | bytearray) -> int:
    """An estimate of what a body takes once it is parsed, validated and templated."""
    return _COPIES * len(raw) + object_bytes(raw)


class BodyMemory:
    """A request takes from these pools in the order below, so no two requests can wait for each other."""

    def __init__(self, num_bytes: int, max_wait_s: float) -> None:
        # Uploads and downloads hold one piece of their file at a time, so they are only counted.
        self.transfers = SharedPool(
            _TRANSFERS, max_per_tenant=_TRANSFERS_PER_TENANT, max_waiting=_MAX_UNREAD, max_wait_s=max_wait_s
        )
        self.raw = SharedPool(num_bytes // 8, max_waiting=_MAX_UNREAD, max_wait_s=max_wait_s)
        self.parsed = SharedPool(
            num_bytes * 6 // 8, max_waiting=MAX_WAITING_PER_TENANT, max_wait_s=max_wait_s
        )
        self.histories = SharedPool(num_bytes // 4, max_waiting=MAX_WAITING_PER_TENANT, max_wait_s=max_wait_s)
        self.fetched = SharedPool(
            num_bytes // 2, max_waiting=MAX_WAITING_PER_TENANT, max_wait_s=max_wait_s
        )  # pictures
        # A response's size is known only once it is built, so this bounds how far it can overdraw its pool.
        self.builds: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_BUILDS_PER_TENANT)
        )
        self.responses = SharedPool(num_bytes // 8)  # never refuses, since the answer has been paid for
