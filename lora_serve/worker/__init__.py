"""One shard of a replica. It runs step plans, and holds adapters in its pool."""
