"""What the CPU kernels are written in: raw pointers, vectors, and two matrix products."""
