"""The kernels that read adapters: LoRA, gains and biases, and whole replaced matrices."""
