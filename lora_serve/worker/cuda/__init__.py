"""What a worker does only on a GPU: CUDA graphs, copies on a side stream, and a self-check."""
