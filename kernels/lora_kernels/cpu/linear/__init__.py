"""Base linears and experts: how their weights are laid out, and their products."""
