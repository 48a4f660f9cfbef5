"""Ask Ray Serve which models' replicas could not start, and why."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping

from ray import serve

from serve_app.accounting.background import in_background
from serve_app.cluster.embedded.ray_internals import REPLICA_FAILED
from serve_app.cluster.start_errors import start_failure

logger = logging.getLogger(__name__)

_VALID_S = 3.0
_WAIT_S = 1.0  # after which the last answer is used, since the controller may be down


class FailedStarts:
    """Callers share one question to Serve's controller, and its answer for a few seconds."""

    def __init__(self) -> None:
        """Call this in a replica."""
        self.models: Mapping[str, str] = {}  # each deployment's
        self._application = serve.get_replica_context().app_name
        self._reasons: dict[str, str] = {}
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = -math.inf

    async def __call__(self) -> Mapping[str, str]:
        if self._asking is None or (self._asking.done() and time.monotonic() > self._asked_at + _VALID_S):
            self._asking, self._asked_at = in_background(self._ask()), time.monotonic()
        if not self._asking.done() and (left_s := self._asked_at + _WAIT_S - time.monotonic()) > 0:
            await asyncio.wait([self._asking], timeout=left_s)
        return self._reasons

    async def _ask(self) -> None:
        try:
            deployments = (await asyncio.to_thread(serve.status)).applications[self._application].deployments
        except Exception as error:  # Ray raises many types while its controller restarts
            logger.debug("Serve's controller did not answer: %r", error)
            return
        self._reasons = {
            self.models[name]: start_failure(state.message)
            for name, state in deployments.items()
            if name in self.models
            and (state.status == "DEPLOY_FAILED" or REPLICA_FAILED in state.message)
            and not state.replica_states.get("RUNNING")
        }
