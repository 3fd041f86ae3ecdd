"""One shard of the model: its layers, its slice of the weights, and its view of adapters."""
