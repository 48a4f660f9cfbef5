"""`Placement` as a Ray Serve request router. Ray ships this module by value, so it holds little."""

from functools import partial
from typing import Any

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from serve_app.cluster.dispatch import current_dispatch
from serve_app.cluster.placement import Candidate, Placement


class PrefixRouter(FIFOMixin, RequestRouter):  # type: ignore[misc]
    """Calls pass their `prefix_keys` by keyword; replicas give `record_routing_stats`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement = Placement()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        keys = ()
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True
            keys = pending_request.kwargs.get("prefix_keys", ())
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        ranked = self._placement.rank(keys, [self._candidate(replica) for replica in candidate_replicas])
        return [[by_name[name]] for name in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: Any, result: Any) -> None:
        self._placement.remember(pending_request.kwargs.get("prefix_keys", ()), replica_id.unique_id)

    async def _choose_replica_for_request(self, *args: Any, **kwargs: Any) -> RunningReplica:
        """Ray sends the call as soon as this returns. Its public hook waits for the replica's answer."""
        dispatch = current_dispatch()
        dispatch.waiting()
        replica = await super()._choose_replica_for_request(*args, **kwargs)
        # A replica that is marked unavailable must answer a probe before it gets another call.
        dispatch.sent(partial(self.on_replica_actor_unavailable, replica.replica_id))
        return replica

    def _candidate(self, replica: RunningReplica) -> Candidate:
        stats = replica.routing_stats
        # Ray's count is exact as of this ingress's last call; it expires, and the replica's report stands in.
        requests = self.replica_queue_len_cache.get(replica.replica_id)
        return Candidate(
            replica.replica_id.unique_id,
            stats.get("requests", 0) if requests is None else requests,
            stats.get("slots", 1),
        )
