"""What a worker needs for a GPU: CUDA graphs, copies on a side stream, and checks at start-up."""
