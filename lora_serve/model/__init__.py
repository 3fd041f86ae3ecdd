"""One shard of the model: the decoder, its slice of the weights, and the sampler."""
