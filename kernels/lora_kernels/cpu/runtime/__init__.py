"""How the CPU kernels are compiled, cut into parts, launched and recorded."""
