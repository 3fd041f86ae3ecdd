"""The layers. Each applies every token's own adapter."""
