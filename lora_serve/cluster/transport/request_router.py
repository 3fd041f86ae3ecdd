"""Makes Serve send a call to the replica that the ingress chose.

This is the only user of Serve's request router API, which is in alpha.
"""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from lora_serve.cluster.ray_compat import pause_between_routing_attempts


class TargetRouter(RequestRouter):
    """Routes a call by its first argument, which is the id of a replica."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        target = None
        if pending_request:
            pause_between_routing_attempts(pending_request)
            target = next(iter(pending_request.args), None)
        chosen = [
            replica for replica in candidate_replicas if replica.replica_id.unique_id == target
        ]
        # If the target is gone, another replica says so at once. Choosing none would hang the call.
        return [chosen or candidate_replicas]
