"""From hidden states and logits to sampled and drafted tokens, without leaving the device."""
