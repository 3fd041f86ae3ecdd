"""Single kernels, timed and checked outside the engine."""
