"""A worker: it owns one shard of the model and its pool, and runs the plans that it is sent."""
