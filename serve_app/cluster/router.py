"""`Placement` as a Ray Serve request router. Ray pickles this module by value, so keep it small."""

from functools import partial
from typing import Any

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from serve_app.cluster.dispatch import current_dispatch
from serve_app.cluster.embedded.ray_internals import RoutingHooks
from serve_app.cluster.placement import Candidate, Placement


class PrefixRouter(RoutingHooks, FIFOMixin, RequestRouter):  # type: ignore[misc]
    """Routes by a call's `prefix_keys` argument and each replica's `record_routing_stats`."""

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

    def on_waiting(self) -> None:
        current_dispatch().waiting()

    def on_sending(self, replica: RunningReplica) -> None:
        # A replica that is marked unavailable must answer a probe before it gets another call.
        current_dispatch().sent(partial(self.on_replica_actor_unavailable, replica.replica_id))

    def _candidate(self, replica: RunningReplica) -> Candidate:
        stats = replica.routing_stats
        # Prefer Ray's count, which is exact as of this ingress's last call, until it expires.
        requests = self.replica_queue_len_cache.get(replica.replica_id)
        return Candidate(
            replica.replica_id.unique_id,
            stats.get("requests", 0) if requests is None else requests,
            stats.get("slots", 1),
        )
