"""LoRAX's protocol."""
