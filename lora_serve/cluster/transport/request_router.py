"""Makes Serve send a call to the replica that the ingress chose. The only user of its alpha router API."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class TargetRouter(RequestRouter):
    """The first argument of every call is the id of its replica."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        target = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            target = next(iter(pending_request.args), None)
        # If the target is gone, another replica says so at once. Choosing none would hang the call.
        return [
            [r for r in candidate_replicas if r.replica_id.unique_id == target]
            or candidate_replicas
        ]
