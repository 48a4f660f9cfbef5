"""`Placement` as a Ray Serve request router. Ray pickles this module by value, so keep it small."""

import contextlib
from typing import Any

from ray.exceptions import RayError
from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica

from serve_app.accounting.background import in_background
from serve_app.cluster.dispatch import current_dispatch
from serve_app.cluster.embedded.ray_internals import RoutingHooks
from serve_app.cluster.placement import Candidate, Placement


class PrefixRouter(RoutingHooks, FIFOMixin, RequestRouter):  # type: ignore[misc]
    """Routes by a call's `prefix_keys`, `edition` or `to_replica`, and each replica's routing stats."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement = Placement()
        self._distrusted: set[str] = set()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        hints, flex = {}, False
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True
            hints = pending_request.kwargs
            flex = any(getattr(request, "flex", False) for request in pending_request.args[:1])
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if hints.get("to_replica") in by_name:
            return [[by_name[hints["to_replica"]]]]
        answering, wanted = self.answering(), hints.get("edition")
        others = {
            name for name, each in by_name.items() if each.routing_stats.get("edition", wanted) != wanted
        }
        fitting = [candidate for candidate in answering if candidate.replica not in others] or answering
        ranked = self._placement.rank(hints.get("prefix_keys", ()), fitting, flex=flex)
        # The others come last, so that Ray's own probes still find out which of them have died.
        return [[by_name[name]] for name in (*ranked, *self._distrusted) if name in by_name]

    def answering(self) -> list[Candidate]:
        candidates = map(self._candidate, self.curr_replicas.values())
        return [candidate for candidate in candidates if candidate.replica not in self._distrusted]

    def distrust(self, replica: str) -> None:
        for replica_id, running in self.curr_replicas.items():
            if replica_id.unique_id == replica and replica not in self._distrusted:
                self._distrusted.add(replica)
                self.on_replica_actor_unavailable(replica_id)
                in_background(self._trust_once_it_answers(running))

    async def _trust_once_it_answers(self, replica: RunningReplica) -> None:
        """Probe without a deadline. Ray's probes wait a second, which a busy replica may never meet."""
        try:
            with contextlib.suppress(RayError):
                requests = await replica.get_queue_len(deadline_s=float("inf"))
                self.on_new_queue_len_info(replica.replica_id, requests)
        finally:
            self._distrusted.discard(replica.replica_id.unique_id)

    def on_request_routed(self, pending_request: PendingRequest, replica_id: Any, result: Any) -> None:
        current_dispatch().accepted = True
        self._placement.remember(pending_request.kwargs.get("prefix_keys", ()), replica_id.unique_id)

    def on_waiting(self) -> None:
        current_dispatch().replica = None

    def on_sending(self, replica: RunningReplica) -> None:
        dispatch = current_dispatch()
        dispatch.router, dispatch.replica = self, replica.replica_id.unique_id

    def on_probe_failed(self, replica: RunningReplica) -> None:
        self.distrust(replica.replica_id.unique_id)  # or every call would wait for a probe of its own

    def _candidate(self, replica: RunningReplica) -> Candidate:
        stats = replica.routing_stats
        # Prefer Ray's count, which is exact as of this ingress's last call, until it expires.
        requests = self.replica_queue_len_cache.get(replica.replica_id)
        return Candidate(
            replica.replica_id.unique_id,
            stats.get("requests", 0) if requests is None else requests,
            stats.get("slots", 1),
            stats.get("queued", 0),
            stats.get("flex", 0),
            stats.get("conversations", {}),
        )
