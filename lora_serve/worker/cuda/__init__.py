"""What a shard does only on a GPU: CUDA graphs, copies on a side stream, and a check of its own kernels."""
